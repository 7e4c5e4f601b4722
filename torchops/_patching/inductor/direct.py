"""What Inductor's generated code calls in place of ``torch.ops``, which is slow to parse."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..._direct_calls import direct_call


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
_gather_add = direct_call("_gather_add", traceable=False)
_scatter_onto_zeros = direct_call("_scatter_onto_zeros", traceable=False)
_served_reduction = direct_call("_served_reduction", traceable=False)
sum = _reduction("sum")
mean = _reduction("mean")
