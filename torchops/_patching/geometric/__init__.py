"""Fuses PyTorch Geometric's message passing, so that no tensor has a row for each edge.

``methods`` diverts ``propagate`` and ``edge_updater``, ``layers`` recognizes what a call computes,
and ``edges`` and ``extremes`` compute it with the bits of the unfused layer.
"""

import contextlib
from collections.abc import Iterator
from types import ModuleType

from ..._compat.optional import optional_feature
from .. import hooks
from . import methods
from .methods import fused_calls, unfused_calls

__all__ = ["fused_calls", "set_enabled", "unfused_calls"]

_is_wanted = True
_package: ModuleType | None = None  # while a patch is in force
_undo = contextlib.ExitStack()


def set_enabled(enabled: bool) -> None:
    """Whether to fuse while a patch is in force."""
    global _is_wanted
    if enabled != _is_wanted:
        _is_wanted = enabled
        _divert_or_restore()


def _divert_or_restore() -> None:
    _undo.close()
    if _is_wanted and _package is not None:
        with optional_feature("fusing PyTorch Geometric's layers"):
            _undo.enter_context(methods.diverted(_package))


@hooks.on_import("torch_geometric")
def _fuse_layers(package: ModuleType, just_imported: bool) -> Iterator[None]:
    global _package
    _package = package
    _divert_or_restore()
    yield
    _package = None
    _divert_or_restore()
