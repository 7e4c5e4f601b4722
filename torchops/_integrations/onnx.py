"""Has ``torch.onnx.export`` replace our operators by standard ones.

Its public way takes a table in each call, which a model's user would have to know of.
"""

import contextlib
import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

from torch.overrides import TorchFunctionMode

from .._compat.runtime import overloads_of
from .._patching.hooks import replaced
from . import stock_forms


def _in_place(form: Callable[..., Any]) -> Callable[..., Any]:
    return lambda target, *args, **kwargs: target.copy_(form(target, *args, **kwargs))


@functools.cache
def _forms() -> dict[Any, Callable[..., Any]]:
    names = {op: op.overloadpacket.__name__ for op in overloads_of("detops")}
    return {
        op: _in_place(form) if name.endswith("_") else form
        for op, name in names.items()
        if (form := getattr(stock_forms, name.strip("_"), None))
    }


def in_exporter(decompositions: ModuleType) -> contextlib.AbstractContextManager[None]:
    name = "create_onnx_friendly_decomposition_table"
    stock = getattr(decompositions, name)

    def with_ours(translated: set[Any]) -> dict[Any, Callable[..., Any]]:
        return stock(translated) | {op: f for op, f in _forms().items() if op not in translated}

    return replaced(decompositions, name, with_ours)


class _StockForms(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        form = _forms().get(getattr(func, "default", func), func)
        return form(*args, **(kwargs or {}))


def in_torchscript_exporter(utilities: ModuleType) -> contextlib.AbstractContextManager[None]:
    """For ``dynamo=False``, which traces the model as it runs."""
    name = "_trace_and_get_graph_from_model"
    stock = getattr(utilities, name)

    def trace(*args: Any, **kwargs: Any) -> Any:
        with _StockForms():
            return stock(*args, **kwargs)

    return replaced(utilities, name, trace)
