"""Reductions along dims."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from torch.compiler import is_compiling

from . import _C

__all__ = ["argreduce", "reduce_axis"]

Reduce = Literal[
    "sum", "nansum", "mean", "prod", "amax", "amin", "any", "all", "var", "std", "norm", "logsumexp"
]


class Extremes(NamedTuple):
    """What ``argreduce`` returns."""

    values: torch.Tensor
    indices: torch.Tensor


def reduce_axis(
    input: torch.Tensor,
    dim: int | Sequence[int],
    reduce: Reduce = "sum",
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    correction: float = 1,
) -> torch.Tensor:
    """Reduce ``input`` over one dim, several, or all of them (``[]``).

    Sums, means, variances, standard deviations and Euclidean norms are exact and rounded once, and
    no result depends on the batch, the layout or the device. Shapes, types and gradients are those
    of ``torch.sum`` and its kin. With ``dtype``, each term of a sum, product or statistic is cast
    to it. ``"var"`` and ``"std"`` divide by the number of terms less ``correction``.
    """
    result = (
        NotImplemented
        if is_compiling()
        else _C.reduce_axis(input, dim, reduce, keepdim, dtype, correction)
    )
    if result is NotImplemented:
        dims = list(dim) if isinstance(dim, Sequence) else [dim]
        return torch.ops.detops.reduce_axis.default(
            input, dims, reduce, keepdim, dtype=dtype, correction=correction
        )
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
