"""What Inductor's generated code calls in place of ``torch.ops``, which is slow to parse."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ... import _C


def _direct(name: str) -> Callable[..., Any]:
    quick, general = getattr(_C, name), getattr(torch.ops.detops, name).default

    def call(*args: Any) -> Any:
        result = quick(*args)
        return general(*args) if result is NotImplemented else result

    return call


def _reduction(name: str) -> Callable[..., Any]:
    def call(
        x: torch.Tensor,
        dims: Sequence[int] | None = None,
        keepdim: bool = False,
        *,
        dtype: torch.dtype | None = None,
    ) -> Any:
        return _served_reduction(x, dims or (), name, keepdim, dtype)

    return call


# Each has the name and the arguments of its operator.
_gather_add = _direct("_gather_add")
_scatter_onto_zeros = _direct("_scatter_onto_zeros")
_served_reduction = _direct("_served_reduction")
sum = _reduction("sum")
mean = _reduction("mean")
