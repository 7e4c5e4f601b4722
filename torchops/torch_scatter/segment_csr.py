"""Reductions over the ranges ``indptr[..., g]:indptr[..., g + 1]``.

They run along the last dim of ``indptr``, whose other dims broadcast to the leading ones of
``src``. Updates outside every range are left out. ``out`` is overwritten.
"""

import torch
from torch import Tensor

from ._shared import divide, resized, store


def _offsets_for(op: str, src: Tensor, indptr: Tensor) -> Tensor:
    """A row of offsets for each of the leading positions of `src`."""
    if indptr.dim() == 0 or indptr.dim() > src.dim():
        raise ValueError(f"{op}(): indptr must have 1 to {src.dim()} dims, got {indptr.dim()}")
    if indptr.device != src.device:
        raise RuntimeError(f"{op}(): src is on {src.device}, but indptr is on {indptr.device}")
    if indptr.size(-1) == 0:
        indptr = indptr.new_zeros(resized(indptr, -1, 1))
    return indptr.expand(list(src.shape[: indptr.dim() - 1]) + [indptr.size(-1)])  # noqa: RUF005


def _grouped(op: str, offsets: Tensor, count: int) -> list[Tensor]:
    """All rows as one grouping. Each gains a group at either end, for the updates left out."""
    return torch.ops.detops._group_offsets(offsets, count, True, op)


def _segments(rows: Tensor, offsets: Tensor) -> Tensor:
    """The results of the caller's segments, from those of all groups."""
    segments = offsets.size(-1) - 1
    rows = rows.view(resized(offsets, -1, segments + 2) + list(rows.shape[1:]))
    return rows.narrow(offsets.dim() - 1, 1, segments).contiguous()


def _with_dims(tensor: Tensor, dims: int) -> Tensor:
    return tensor.view(list(tensor.shape) + [1] * (dims - tensor.dim()))


def _finish(op: str, result: Tensor, out: Tensor | None, groups: list[Tensor]) -> Tensor:
    if out is None:
        return result
    fault = groups[2]
    return store(op, out, result, fault == 0)


def _add_segments(op: str, mean: bool, src: Tensor, indptr: Tensor, out: Tensor | None) -> Tensor:
    offsets = _offsets_for(op, src, indptr)
    dim = offsets.dim() - 1
    groups = _grouped(op, offsets, src.size(dim))
    truncates = mean and not (src.is_floating_point() or src.is_complex())
    reduce = "mean" if mean and not truncates else "sum"
    no_gather: list[Tensor] = []
    rows = torch.ops.detops._group_reduce(src.flatten(0, dim), groups, no_gather, None, reduce)
    result = _segments(rows, offsets)
    if truncates:
        result = divide(result, _with_dims(offsets.diff().clamp_min(1), src.dim()), "trunc")
    return _finish(op, result, out, groups)


def _compare_segments(
    op: str, largest: bool, src: Tensor, indptr: Tensor, out: Tensor | None
) -> tuple[Tensor, Tensor]:
    offsets = _offsets_for(op, src, indptr)
    dim = offsets.dim() - 1
    count = src.size(dim)
    groups = _grouped(op, offsets, count)
    rows = src.flatten(0, dim)
    values, positions = torch.ops.detops._group_winners(rows, groups, largest, op)
    positions = _segments(positions, offsets)
    if dim > 0:  # The positions count through all rows.
        positions = torch.where(positions == rows.size(0), count, positions % max(count, 1))
    return _finish(op, _segments(values, offsets), out, groups), positions


def segment_sum_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    """The exact sum of each segment, rounded once."""
    return _add_segments("segment_sum_csr", False, src, indptr, out)


def segment_add_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    """Another name for ``segment_sum_csr``."""
    return segment_sum_csr(src, indptr, out)


def segment_mean_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    """The mean of each segment; 0 for an empty one. An integer mean rounds toward zero."""
    return _add_segments("segment_mean_csr", True, src, indptr, out)


def segment_min_csr(
    src: Tensor, indptr: Tensor, out: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Each segment's first minimum and its position, as in ``scatter_min``."""
    return _compare_segments("segment_min_csr", False, src, indptr, out)


def segment_max_csr(
    src: Tensor, indptr: Tensor, out: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Each segment's first maximum and its position, as in ``scatter_max``."""
    return _compare_segments("segment_max_csr", True, src, indptr, out)


def segment_csr(
    src: Tensor, indptr: Tensor, out: Tensor | None = None, reduce: str = "sum"
) -> Tensor:
    """Reduce by ``"sum"`` (or ``"add"``), ``"mean"``, ``"min"`` or ``"max"``."""
    if reduce in ("sum", "add", "mean"):
        return _add_segments("segment_csr", reduce == "mean", src, indptr, out)
    if reduce in ("min", "max"):
        return _compare_segments("segment_csr", reduce == "max", src, indptr, out)[0]
    raise ValueError(f"segment_csr(): reduce must be sum, add, mean, min or max, got '{reduce}'")


def gather_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    """Each segment's value of ``src``, once for each of its updates.

    Without ``out`` the length is the last offset, which waits for the GPU. A place outside every
    segment is 0, or keeps its value in ``out``.
    """
    op = "gather_csr"
    offsets = _offsets_for(op, src, indptr)
    dim = offsets.dim() - 1
    if src.size(dim) != offsets.size(-1) - 1:
        raise RuntimeError(
            f"{op}(): src has {src.size(dim)} segments, but indptr has {offsets.size(-1) - 1}"
        )
    if out is not None:
        count = out.size(dim)
    else:
        count = 0 if indptr.numel() == 0 else max(int(indptr.flatten()[-1]), 0)
    groups = _grouped(op, offsets, count)
    margin = src.new_zeros(resized(src, dim, 1))
    rows = torch.cat([margin, src, margin], dim).flatten(0, dim)
    no_groups: list[Tensor] = []
    result = torch.ops.detops._group_reduce(rows, no_groups, groups, None, "sum")
    result = result.view(resized(src, dim, count))
    if out is not None and out.shape == result.shape and out.dtype == result.dtype:
        places = torch.arange(count, device=src.device)
        covered = (places >= offsets[..., :1]) & (places < offsets[..., -1:])
        result = torch.where(_with_dims(covered, src.dim()), result, out)
    return _finish(op, result, out, groups)
