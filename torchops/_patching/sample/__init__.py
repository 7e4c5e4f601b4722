"""Leads grid_sample and roi_align to their overrides where they would be decomposed."""

from ..inductor.kept_whole import keep_whole
from . import vision  # noqa: F401  (registers its hook)

# Inductor's own forward pass rounds positions otherwise, so at a tie it would read another pixel
# than the one that the backward pass follows.
keep_whole("grid_sampler_2d")
