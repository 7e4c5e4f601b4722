"""Leads the image operators to their overrides where PyTorch would decompose them or raise."""

from . import compiled, deterministic_mode  # noqa: F401  (they register their hooks)
