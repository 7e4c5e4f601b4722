"""Shows torch.compile's work to the recorder. Compiled code calls no operators, and has no public
hook; the public callbacks for compilations are dropped by every reset of the compiler."""

import contextlib
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from .. import _C
from .._patching.hooks import HookSet, replaced

hooks = HookSet("the recorder")


@hooks.on_import("torch._inductor.output_code")
def _record_regions(module: ModuleType, just_imported: bool) -> Iterator[None]:
    stock = module.CompiledFxGraph.__call__

    def call(graph: Any, inputs: list[Any]) -> Any:
        written = list(graph.mutated_input_idxs)
        return _C.record_region(inputs, written, lambda: stock(graph, inputs))

    with replaced(module.CompiledFxGraph, "__call__", call):
        yield


@hooks.on_import("torch._dynamo.callback")
def _skip_compilations(module: ModuleType, just_imported: bool) -> Iterator[None]:
    """What the compiler runs depends on its caches, which the first run fills."""
    stock = module.CompilationCallbackHandler.install_callbacks

    @contextlib.contextmanager
    def compiling(*args: Any, **kwargs: Any) -> Iterator[None]:
        _C.pause_recording(True)
        try:
            with stock(*args, **kwargs):
                yield
        finally:
            _C.pause_recording(False)

    with replaced(module.CompilationCallbackHandler, "install_callbacks", compiling):
        yield
