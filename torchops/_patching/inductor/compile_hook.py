"""Puts torchops in front of Inductor's entry point.

Setting Inductor's configuration once would not do: the user's ``options`` override it, and Dynamo
puts ``deterministic`` back after every frame.
"""

import functools
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch

from ..._compat.optional import optional_feature
from .. import hooks


@hooks.on_import("torch._inductor.compile_fx")
def _wrap_entry_point(module: ModuleType, just_imported: bool) -> Iterator[None]:
    stock = module.compile_fx

    @functools.wraps(stock)
    def compile_fx(*args: Any, **kwargs: Any) -> Any:
        compile_graph = stock
        if hooks.are_enabled():
            with optional_feature("the patch under torch.compile"):
                from . import lowering

                compile_graph = functools.partial(lowering.compile_exactly, stock)
        return compile_graph(*args, **kwargs)

    # Compiled code keeps the kernels it was compiled with, so it is dropped at either end. An
    # Inductor that was just imported has compiled nothing, and Dynamo may be waiting for it.
    if not just_imported:
        torch.compiler.reset()
    with hooks.replaced(module, "compile_fx", compile_fx):
        yield
    torch.compiler.reset()
