"""Calls operators through their functions in ``_C``, which take less host time than torch.ops."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from . import _C


def direct_call(
    name: str, boxed: Callable[..., Tensor] | None = None, *, traceable: bool = True
) -> Callable[..., Tensor]:
    """``detops::name`` with positional arguments, through torch.ops only where ``_C`` declines.

    Args:
        boxed: Replaces ``torch.ops.detops.name``, for an operator with keyword-only arguments.
        traceable: False saves a check in each call, for code that torch.compile never traces.
    """
    direct, operator = getattr(_C, name), boxed or getattr(torch.ops.detops, name).default

    def call(*arguments: Any) -> Tensor:
        result = NotImplemented if traceable and is_compiling() else direct(*arguments)
        return operator(*arguments) if result is NotImplemented else result

    return call
