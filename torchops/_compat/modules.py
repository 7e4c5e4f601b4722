"""Lets an object that is not a module follow the module that holds it."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

Held = TypeVar("Held")
Conversion = Callable[[Tensor], Tensor]


def move_with_holders(kind: type[Held], moved: Callable[[Held, Conversion], Held]) -> None:
    """Make a module's ``to``, ``cuda`` and the like replace its attributes of this ``kind``.

    PyTorch moves only children, parameters and buffers, and has no hook for anything else.
    """
    convert_tensors = torch.nn.Module._apply

    @functools.wraps(convert_tensors)
    def convert(self: torch.nn.Module, fn: Conversion, *args: Any, **kwargs: Any) -> Any:
        result = convert_tensors(self, fn, *args, **kwargs)
        for name, value in list(vars(self).items()):
            if issubclass(type(value), kind):  # `isinstance` would look through a dead proxy.
                vars(self)[name] = moved(value, fn)
        return result

    torch.nn.Module._apply = convert  # type: ignore[method-assign]
