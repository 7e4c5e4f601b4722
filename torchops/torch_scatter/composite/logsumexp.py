"""The logsumexp of each slot."""

import math

import torch
from torch import Tensor

from .._shared import (
    gather_from,
    slot_count,
    store_scattered,
)
from ..utils import broadcast
from ._steps import _narrowed, _peaks, _shifts, _widened


def scatter_logsumexp(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    eps: float = 1e-12,
) -> Tensor:
    """``log(sum(exp(updates)))`` of each slot, with the values of ``out`` as further terms.

    A slot that gets nothing is 0, and one that gets only ``-inf`` is ``-inf``. With ``out``, both
    keep their value.
    """
    op = "scatter_logsumexp"
    size = slot_count(op, src, index, dim, out, dim_size)
    if out is not None and out.dtype != src.dtype:
        raise RuntimeError(f"{op}(): out must have the dtype of src")
    peaks = _widened(_peaks(op, src, index, dim, size, 0.0 if out is None else -math.inf))
    empty = peaks == -math.inf
    shifts = _shifts(peaks if out is None else torch.maximum(peaks, out.detach()))
    powers = (src - gather_from(op, shifts, index, dim, src)).exp()
    if out is None:
        start = powers.new_zeros(shifts.shape)  # Autocast may have widened the powers.
    else:
        start = (out - shifts).masked_fill(empty, 0).exp()
    totals = torch.ops.detops._scatter(
        start, dim, broadcast(index, src, dim), powers, "sum", True, op
    )
    if out is None:
        # A finite peak adds 1 to its total, so the others are the peaks 0 (no term) and -inf.
        return _narrowed((totals + eps).masked_fill(totals == 0, 1).log() + peaks, src)
    result = (totals + eps).masked_fill(empty, 1).log() + shifts
    return store_scattered(op, out, torch.where(empty, out, result.to(out.dtype)), index, size)
