"""Reductions along dims."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from torch.compiler import is_compiling

from . import _C

__all__ = ["argreduce", "reduce_axis"]


class Extremes(NamedTuple):
    """What ``argreduce`` returns."""

    values: torch.Tensor
    indices: torch.Tensor


def reduce_axis(
    input: torch.Tensor,
    dim: int | Sequence[int],
    reduce: Literal["sum", "nansum", "mean", "prod", "amax", "amin", "any", "all"] = "sum",
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> torch.Tensor:
    """Reduce ``input`` over one dim, several, or all of them (``[]``).

    Sums and means are exact and rounded once, so a result does not depend on the batch, the
    layout or the device. Shapes, types and gradients are those of ``torch.sum`` and its kin.
    With ``dtype``, each term of a sum, mean or product is cast to it as it is read.
    """
    result = (
        NotImplemented if is_compiling() else _C.reduce_axis(input, dim, reduce, keepdim, dtype)
    )
    if result is NotImplemented:
        dims = list(dim) if isinstance(dim, Sequence) else [dim]
        return torch.ops.detops.reduce_axis.default(input, dims, reduce, keepdim, dtype=dtype)
    return result


def argreduce(
    input: torch.Tensor,
    dim: int,
    reduce: Literal["max", "min"] = "max",
    keepdim: bool = False,
) -> Extremes:
    """Return the largest or smallest elements along ``dim`` and their int64 indices.

    The first NaN wins, or else the first of the equal extremes; it alone takes the gradient.
    """
    result = NotImplemented if is_compiling() else _C.argreduce(input, dim, reduce, keepdim)
    if result is NotImplemented:
        return Extremes(*torch.ops.detops.argreduce.default(input, dim, reduce, keepdim))
    return tuple.__new__(Extremes, result)  # Extremes(...) is slow for a small call.
