"""Reductions along the last dim of ``index``, whose other dims are the leading ones of ``src``.

They are scatters, so the index need not be sorted. ``out`` and ``dim_size`` are as there.
"""

import torch
from torch import Tensor

from ._shared import (
    check_dims,
    resized,
    scatter_average,
    scatter_extreme,
    scatter_into,
    store_scattered,
)
from .utils import _aligned


def segment_sum_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> Tensor:
    """The exact sum of each segment, rounded once."""
    return scatter_into("segment_sum_coo", "sum", src, index, index.dim() - 1, out, dim_size)


def segment_add_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> Tensor:
    """Another name for ``segment_sum_coo``."""
    return segment_sum_coo(src, index, out, dim_size)


def segment_mean_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> Tensor:
    """The mean of each segment; 0 for an empty one. An integer mean rounds toward zero."""
    return scatter_average("segment_mean_coo", "trunc", src, index, index.dim() - 1, out, dim_size)


def segment_min_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> tuple[Tensor, Tensor]:
    """Each segment's first minimum and its position, as in ``scatter_min``."""
    return scatter_extreme("segment_min_coo", False, src, index, index.dim() - 1, out, dim_size)


def segment_max_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> tuple[Tensor, Tensor]:
    """Each segment's first maximum and its position, as in ``scatter_max``."""
    return scatter_extreme("segment_max_coo", True, src, index, index.dim() - 1, out, dim_size)


def segment_coo(
    src: Tensor,
    index: Tensor,
    out: Tensor | None = None,
    dim_size: int | None = None,
    reduce: str = "sum",
) -> Tensor:
    """Reduce by ``"sum"`` (or ``"add"``), ``"mean"``, ``"min"`` or ``"max"``."""
    if reduce in ("sum", "add"):
        return segment_sum_coo(src, index, out, dim_size)
    if reduce == "mean":
        return segment_mean_coo(src, index, out, dim_size)
    if reduce == "min":
        return segment_min_coo(src, index, out, dim_size)[0]
    if reduce == "max":
        return segment_max_coo(src, index, out, dim_size)[0]
    raise ValueError(f"segment_coo(): reduce must be sum, add, mean, min or max, got '{reduce}'")


def gather_coo(src: Tensor, index: Tensor, out: Tensor | None = None) -> Tensor:
    """Each segment's value of ``src``, once for each of its updates."""
    op = "gather_coo"
    if index.dim() == 0:
        raise RuntimeError(f"{op}(): index must have at least one dim")
    dim = index.dim() - 1
    check_dims(op, src, index, dim)
    expanded = _aligned(index, src.dim(), dim).expand(resized(src, dim, index.size(dim)))
    result = torch.ops.detops._take(src, dim, expanded, op)
    return result if out is None else store_scattered(op, out, result, index, src.size(dim))
