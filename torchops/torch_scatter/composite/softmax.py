"""The softmax within each slot."""

from torch import Tensor

from .._shared import (
    gather_from,
    scatter_into,
    slot_count,
)
from ._steps import _narrowed, _peaks, _shifts, _widened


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
