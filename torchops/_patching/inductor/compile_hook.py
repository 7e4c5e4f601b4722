"""Puts torchops in front of Inductor's entry point, without importing Inductor (seconds).

Setting Inductor's configuration once would not do: the user's ``options`` override it, and Dynamo
puts ``deterministic`` back after every frame.
"""

import functools
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

_ENTRY_MODULE = "torch._inductor.compile_fx"


def _wrap_entry_point(module: Any) -> None:
    stock = module.compile_fx

    @functools.wraps(stock)
    def compile_fx(*args: Any, **kwargs: Any) -> Any:
        if _WrapOnImport not in sys.meta_path:  # Someone kept this wrapper past unpatch().
            return stock(*args, **kwargs)
        from . import lowering

        return lowering.compile_exactly(stock, *args, **kwargs)

    module.compile_fx = compile_fx
    _wrapped.append((module, compile_fx, stock))


_wrapped: list[tuple[Any, Any, Any]] = []


class _WrappingLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _wrap_entry_point(module)


class _WrapOnImport:
    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target) if name == _ENTRY_MODULE else None
        if spec is not None and spec.origin is not None:
            spec.loader = _WrappingLoader(name, spec.origin)
        return spec


def set_enabled(enabled: bool) -> None:
    if enabled == (_WrapOnImport in sys.meta_path):
        return
    if enabled:
        sys.meta_path.insert(0, _WrapOnImport)
        if _ENTRY_MODULE in sys.modules:
            _wrap_entry_point(sys.modules[_ENTRY_MODULE])
    else:
        sys.meta_path.remove(_WrapOnImport)
        while _wrapped:
            module, wrapper, stock = _wrapped.pop()
            if module.compile_fx is wrapper:
                module.compile_fx = stock
    # Compiled code holds the kernels of the time it was compiled. No Inductor, no such code.
    if _ENTRY_MODULE in sys.modules:
        sys.modules["torch._dynamo"].reset()
