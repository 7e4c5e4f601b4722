"""The standard deviation of each slot."""

import torch
from torch import Tensor

from .._shared import (
    count_updates,
    gather_from,
    scatter_into,
    slot_count,
)
from ._steps import _widened


def scatter_std(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    unbiased: bool = True,
) -> Tensor:
    """The standard deviation of each slot, as a new tensor. ``out`` collects the squares."""
    op = "scatter_std"
    size = slot_count(op, src, index, dim, out, dim_size)
    if not src.is_floating_point():
        src = src * 1.0
    terms = _widened(src) if out is None else src
    means = scatter_into(op, "mean", terms, index, dim, None, size)
    deviations = terms - gather_from(op, means, index, dim, src)
    squares = scatter_into(op, "sum", deviations * deviations, index, dim, out, size)
    counts = count_updates(op, src, index, dim, size)
    if unbiased:
        counts = (counts - 1).clamp_min(1)
    # A 16-bit type cannot hold a large count. The 1e-6 is torch_scatter's.
    divisors = counts.to(torch.promote_types(src.dtype, torch.float32)) + 1e-6
    variances = squares / divisors
    # The square root has no derivative at zero. As in torch.std, the gradient there is zero.
    constant = variances == 0
    return variances.masked_fill(constant, 1).sqrt().masked_fill(constant, 0).to(src.dtype)
