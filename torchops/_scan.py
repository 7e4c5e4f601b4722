"""Running sums."""

import torch

from ._direct_calls import direct_call

__all__ = ["cumsum"]


def _boxed_cumsum(input: torch.Tensor, dim: int, dtype: torch.dtype | None) -> torch.Tensor:
    return torch.ops.detops.cumsum.default(input, dim, dtype=dtype)


_cumsum = direct_call("cumsum", _boxed_cumsum)


def cumsum(input: torch.Tensor, dim: int, *, dtype: torch.dtype | None = None) -> torch.Tensor:
    """Return the running sums along ``dim``, each exact and rounded once.

    Shapes, types and gradients are those of ``torch.cumsum``. With ``dtype``, each term is cast to
    it first.
    """
    return _cumsum(input, dim, dtype)
