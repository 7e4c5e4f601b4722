"""Steps that the scatter and segment functions share. `op` names the caller in errors."""

import torch
from torch import Tensor

from .utils import _aligned, broadcast


def check_dims(op: str, src: Tensor, index: Tensor, dim: int) -> None:
    if index.dim() > src.dim():
        raise RuntimeError(f"{op}(): index has {index.dim()} dims, but src only {src.dim()}")
    if dim < -src.dim() or dim >= src.dim():
        raise IndexError(f"{op}(): dim {dim} is out of range for a src of {src.dim()} dims")


def slot_count(
    op: str, src: Tensor, index: Tensor, dim: int, out: Tensor | None, dim_size: int | None
) -> int:
    check_dims(op, src, index, dim)
    if out is not None:
        return out.size(dim)
    if dim_size is not None:
        return dim_size
    # A negative index is left for the kernel to report.
    return 0 if index.numel() == 0 else max(int(index.max()) + 1, 1)


def resized(like: Tensor, dim: int, size: int) -> list[int]:
    shape = list(like.shape)
    shape[dim] = size
    return shape


def scatter_into(
    op: str,
    reduce: str,
    src: Tensor,
    index: Tensor,
    dim: int,
    out: Tensor | None,
    dim_size: int | None,
) -> Tensor:
    """Reduces into `out`, its values included, or into a new tensor."""
    size = slot_count(op, src, index, dim, out, dim_size)
    expanded = broadcast(index, src, dim)
    if out is not None:
        return torch.ops.detops._scatter_(out, dim, expanded, src, reduce, True, op)
    shape = resized(src, dim, size)
    start = src.new_ones(shape) if reduce == "prod" else src.new_zeros(shape)
    # Including zeros in a sum changes nothing, and spares the kernel its counts.
    return torch.ops.detops._scatter(start, dim, expanded, src, reduce, reduce == "sum", op)


def gather_from(op: str, table: Tensor, index: Tensor, dim: int, src: Tensor) -> Tensor:
    """For each element of `src`, the element of `table` at its slot."""
    return torch.ops.detops._take(table, dim, broadcast(index, src, dim), op)


def count_updates(op: str, src: Tensor, index: Tensor, dim: int, size: int) -> Tensor:
    """The updates of each slot, or 1 where there are none, in a shape that broadcasts."""
    index = _aligned(index, src.dim(), dim)
    index = index.expand(resized(index, dim, src.size(dim)))
    ones = torch.ones((), dtype=torch.int64, device=index.device).expand(index.shape)
    return scatter_into(op, "sum", ones, index, dim, None, size).clamp_min(1)


def store(op: str, out: Tensor, result: Tensor, valid: Tensor | None) -> Tensor:
    """Copies `result` to `out`, unless a bad index on CUDA has spoiled it."""
    if out.shape != result.shape or out.dtype != result.dtype or out.device != result.device:
        raise RuntimeError(
            f"{op}(): out must have the dtype and device of src and the shape {list(result.shape)}"
        )
    if valid is None or out.device.type == "cpu":
        return out.copy_(result)
    return out.copy_(torch.where(valid, result, out))


def store_scattered(op: str, out: Tensor, result: Tensor, index: Tensor, size: int) -> Tensor:
    if out.device.type == "cpu":
        return store(op, out, result, None)
    return store(op, out, result, ((index >= 0) & (index < size)).all())


def divide(totals: Tensor, counts: Tensor, integer_rounding: str) -> Tensor:
    if totals.is_floating_point() or totals.is_complex():
        return torch.ops.detops._rescale(totals, counts, 1.0)
    return torch.div(totals.long(), counts, rounding_mode=integer_rounding).to(totals.dtype)


def scatter_average(
    op: str,
    integer_rounding: str,
    src: Tensor,
    index: Tensor,
    dim: int,
    out: Tensor | None,
    dim_size: int | None,
) -> Tensor:
    """The values of `out` join the sum but not the count."""
    if out is None and (src.is_floating_point() or src.is_complex()):
        return scatter_into(op, "mean", src, index, dim, None, dim_size)
    size = slot_count(op, src, index, dim, out, dim_size)
    totals = scatter_into(op, "sum", src, index, dim, None if out is None else out.clone(), size)
    means = divide(totals, count_updates(op, src, index, dim, size), integer_rounding)
    return means if out is None else store_scattered(op, out, means, index, size)


def scatter_extreme(
    op: str,
    largest: bool,
    src: Tensor,
    index: Tensor,
    dim: int,
    out: Tensor | None,
    dim_size: int | None,
) -> tuple[Tensor, Tensor]:
    size = slot_count(op, src, index, dim, out, dim_size)
    start = src.new_zeros(resized(src, dim, size)) if out is None else out
    values, positions = torch.ops.detops._scatter_winners(
        start, dim, broadcast(index, src, dim), src, largest, out is not None, op
    )
    return values if out is None else store_scattered(op, out, values, index, size), positions
