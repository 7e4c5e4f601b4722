"""Make unchanged PyTorch code use torchops."""

import importlib
import pkgutil
import sys
import threading
from collections import Counter
from types import ModuleType
from typing import NamedTuple

import torch

from . import deterministic as _deterministic
from . import geometric, hooks, inductor, resample, sample  # noqa: F401  (named for bundling tools)

__all__ = ["Patch", "patch", "unpatch"]

# Each folder here integrates one library, and registers its hooks when it is imported.
for _module in pkgutil.iter_modules(__path__, f"{__name__}."):
    if _module.ispkg:
        importlib.import_module(_module.name)


class _Counts(NamedTuple):
    served: Counter[str]
    passed: Counter[str]
    fused: Counter[str]
    unfused: Counter[str]


def _current_counts() -> _Counts:
    served, passed = torch.ops.detops._patch_counts()
    return _Counts(*map(Counter, (served, passed, geometric.fused_calls, geometric.unfused_calls)))


class Patch:
    """One call of :func:`patch`. Leaving its ``with`` block undoes it."""

    def __init__(
        self,
        strict: bool,
        randperm: bool,
        torch_scatter: bool,
        deterministic: bool = False,
        fuse: bool = True,
    ) -> None:
        self._strict, self._randperm, self._torch_scatter = strict, randperm, torch_scatter
        self._deterministic, self._fuse = deterministic, fuse
        self._first = _current_counts()
        self._last: _Counts | None = None

    @property
    def served(self) -> dict[str, int]:
        """Calls that torchops ran while this patch was in force, by ATen operator."""
        return dict((self._last or _current_counts()).served - self._first.served)

    @property
    def passed(self) -> dict[str, int]:
        """Calls of covered operators that went to PyTorch, by ``"operator (reason)"``."""
        return dict((self._last or _current_counts()).passed - self._first.passed)

    @property
    def fused(self) -> dict[str, int]:
        """Calls of PyTorch Geometric's layers that ran fused, by layer."""
        return dict((self._last or _current_counts()).fused - self._first.fused)

    @property
    def unfused(self) -> dict[str, int]:
        """Calls of its layers that ran their own code, by ``"layer (reason)"``."""
        return dict((self._last or _current_counts()).unfused - self._first.unfused)

    def __enter__(self) -> "Patch":
        return self

    def __exit__(self, *exception: object) -> None:
        with _lock:
            if self in _active:
                _active.remove(self)
                self._last = _current_counts()
                _apply()


_lock = threading.RLock()
_active: list[Patch] = []
_displaced_modules: dict[str, ModuleType | None] = {}


def patch(
    strict: bool = False,
    randperm: bool = False,
    *,
    torch_scatter: bool = False,
    deterministic: bool = False,
    fuse: bool = True,
) -> Patch:
    """Run PyTorch's scatters and reductions on torchops, in every thread, until undone.

    Undo it with :func:`unpatch`, or use the result in a ``with`` statement. Patches nest, and an
    option holds while any patch in force asks for it. Patch and unpatch only while no other
    thread is inside PyTorch.

    Args:
        strict: Raise ``RuntimeError`` instead of passing a call on to PyTorch.
        randperm: Replace ``torch.randperm`` too, which changes seeded sequences.
        torch_scatter: Make ``import torch_scatter`` give :mod:`torchops.torch_scatter`.
        deterministic: Also turn on PyTorch's deterministic mode, for convolutions and attention,
            without its fill of new memory, and keep cuDNN's benchmarking off.
        fuse: Run PyTorch Geometric's common layers without a tensor of edges × features, which
            changes no bit of an output or a first gradient. Any patch in force can turn it off.
    """
    with _lock:
        handle = Patch(
            bool(strict), bool(randperm), bool(torch_scatter), bool(deterministic), bool(fuse)
        )
        _active.append(handle)
        try:
            _apply()
        except BaseException:
            handle.__exit__()
            raise
        return handle


def unpatch() -> None:
    """Undo the latest :func:`patch` still in force, if there is one."""
    with _lock:
        if _active:
            _active[-1].__exit__()


def _apply() -> None:
    torch.ops.detops._configure_patch(
        bool(_active), any(p._strict for p in _active), any(p._randperm for p in _active)
    )
    geometric.set_enabled(all(p._fuse for p in _active))
    hooks.set_enabled(bool(_active))
    _deterministic.set_enabled(any(p._deterministic for p in _active))
    _alias_torch_scatter(any(p._torch_scatter for p in _active))


def _alias_torch_scatter(enabled: bool) -> None:
    if enabled and not _displaced_modules:
        ours = importlib.import_module("torchops.torch_scatter").__name__
        for name, module in list(sys.modules.items()):
            if name == ours or name.startswith(f"{ours}."):
                alias = name.removeprefix("torchops.")
                _displaced_modules[alias] = sys.modules.get(alias)
                sys.modules[alias] = module
    while not enabled and _displaced_modules:
        alias, displaced = _displaced_modules.popitem()
        if displaced is None:
            sys.modules.pop(alias, None)
        else:
            sys.modules[alias] = displaced
