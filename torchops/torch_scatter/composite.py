"""Functions made of scatters and elementwise steps.

The sums are exact, so no result depends on the order of the updates. ``exp`` and ``log`` are
PyTorch's, whose last bits differ between the CPU and the GPU.
"""

import math

import torch
from torch import Tensor

from ._shared import (
    count_updates,
    gather_from,
    resized,
    scatter_into,
    slot_count,
    store_scattered,
)
from .utils import broadcast


def _widened(src: Tensor) -> Tensor:
    """Sums of powers or squares soon pass float16's 65504, though the results stay small."""
    return src.float() if src.dtype == torch.float16 else src


def _narrowed(result: Tensor, src: Tensor) -> Tensor:
    """Undoes `_widened`, except under CUDA autocast, where `exp` gives float32 anyway."""
    autocast = src.is_cuda and torch.is_autocast_enabled()
    return result.half() if src.dtype == torch.float16 and not autocast else result


def _peaks(
    op: str, src: Tensor, index: Tensor, dim: int, size: int, empty: float = -math.inf
) -> Tensor:
    """Each slot's maximum, or `empty`. It cancels out of the results, so it needs no gradient."""
    if not src.is_floating_point():
        raise ValueError(f"{op}(): src must have a floating-point dtype")
    start = src.new_full(resized(src, dim, size), empty)
    expanded, takes_part = broadcast(index, src, dim), empty == -math.inf
    return torch.ops.detops._scatter(start, dim, expanded, src.detach(), "amax", takes_part, op)


def _shifts(peaks: Tensor) -> Tensor:
    """What to subtract before `exp`. Subtracting an infinity would make NaN."""
    return peaks.masked_fill(peaks.isinf(), 0)


def scatter_softmax(
    src: Tensor, index: Tensor, dim: int = -1, dim_size: int | None = None
) -> Tensor:
    """The softmax of each slot's updates, in the shape of ``src``."""
    op = "scatter_softmax"
    size = slot_count(op, src, index, dim, None, dim_size)
    peaks = _peaks(op, src, index, dim, size)
    powers = (_widened(src) - gather_from(op, peaks, index, dim, src)).exp()
    totals = scatter_into(op, "sum", powers, index, dim, None, size)
    return _narrowed(powers / gather_from(op, totals, index, dim, src), src)


def scatter_log_softmax(
    src: Tensor, index: Tensor, dim: int = -1, eps: float = 1e-12, dim_size: int | None = None
) -> Tensor:
    """The logarithm of ``scatter_softmax``; ``eps`` is added to each slot's sum."""
    op = "scatter_log_softmax"
    size = slot_count(op, src, index, dim, None, dim_size)
    shifts = _shifts(_peaks(op, src, index, dim, size))
    scores = _widened(src) - gather_from(op, shifts, index, dim, src)
    totals = scatter_into(op, "sum", scores.exp(), index, dim, None, size)
    return _narrowed(scores - gather_from(op, (totals + eps).log(), index, dim, src), src)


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
