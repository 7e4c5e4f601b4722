"""What the patch does in PyTorch's dispatcher besides overriding the operators that it covers."""

import functools
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch

from ... import _C, _patching
from .. import hooks


@hooks.on_import("torch")
def _guard_backward_lookups(module: ModuleType, just_imported: bool) -> Iterator[None]:
    _C.guard_backward_lookups(True)
    yield
    _C.guard_backward_lookups(False)


@hooks.on_import("torch._native.registry")
def _stay_above_native_overrides(registry: ModuleType, just_imported: bool) -> Iterator[None]:
    """Lifts the patch while ``torch.backends.python_native`` registers PyTorch's own overrides.

    The kernel that was registered last wins, and theirs and ours each keep the one they displaced.
    Every change of theirs goes through this one function.
    """
    stock = registry._register_overrides_from_graph

    @functools.wraps(stock)
    def register_below_patch(*args: Any, **kwargs: Any) -> Any:
        with _patching._lock:
            _C.guard_backward_lookups(False)
            torch.ops.detops._configure_patch(False, False, False)
            try:
                return stock(*args, **kwargs)
            finally:
                _patching._apply()
                _C.guard_backward_lookups(hooks.are_enabled())

    with hooks.replaced(registry, "_register_overrides_from_graph", register_below_patch):
        yield
