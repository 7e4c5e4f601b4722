"""Scatters whose sums are exact and whose results do not depend on the order of work."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor
from torch.compiler import is_compiling

from . import _C

__all__ = ["det_scatter", "index_add", "index_put", "index_reduce", "scatter_add"]


def _caller(direct: Callable[..., Any], operator: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Call an operator by its direct entry, which saves microseconds, unless that declines."""

    def call(*arguments: Any) -> Tensor:
        result = NotImplemented if is_compiling() else direct(*arguments)
        return operator(*arguments) if result is NotImplemented else result

    return call


def _boxed_det_scatter(*arguments: Any) -> Tensor:
    return torch.ops.detops.det_scatter.default(*arguments[:-1], include_self=arguments[-1])


_scatter_add = _caller(_C.scatter_add, torch.ops.detops.scatter_add.default)
_det_scatter = _caller(_C.det_scatter, _boxed_det_scatter)
_index_add = _caller(_C._index_add, torch.ops.detops._index_add.default)
_index_reduce = _caller(_C._index_reduce, torch.ops.detops._index_reduce.default)
_index_put = _caller(_C._index_put, torch.ops.detops._index_put.default)


def scatter_add(input: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    """``torch.scatter_add``, with each slot's sum exact and rounded once.

    ``torch.ops.detops.scatter_add_`` does the same in place.
    """
    return _scatter_add(input, dim, index, src)


def det_scatter(
    input: Tensor,
    dim: int,
    index: Tensor,
    src: Tensor,
    reduce: Literal["sum", "mean", "prod", "amax", "amin", "set"] = "sum",
    *,
    include_self: bool = True,
) -> Tensor:
    """``torch.scatter_reduce``, with the same bits on every run and device.

    Sums and means are exact and rounded once. With ``"set"`` the last update along ``dim`` wins.
    A slot that gets no update keeps its value, whatever ``include_self`` says.
    ``torch.ops.detops.det_scatter_`` does the same in place.
    """
    return _det_scatter(input, dim, index, src, reduce, include_self)


def index_add(
    input: Tensor,
    dim: int,
    index: Tensor,
    source: Tensor,
    *,
    alpha: complex | Tensor = 1,
    out: Tensor | None = None,
) -> Tensor:
    """``torch.index_add``, with each sum exact and rounded once.

    The terms are ``alpha * source``, with ``alpha`` and each product rounded to the dtype.
    """
    if isinstance(alpha, Tensor) and alpha.requires_grad and torch.is_grad_enabled():
        raise RuntimeError("index_add(): alpha has no gradient; multiply source by it instead")
    factor = alpha.item() if isinstance(alpha, Tensor) else alpha
    result = _index_add(input, dim, index, source, factor)
    return result if out is None else _write_out("index_add", result, out)


def index_reduce(
    input: Tensor,
    dim: int,
    index: Tensor,
    source: Tensor,
    reduce: Literal["prod", "mean", "amax", "amin"],
    *,
    include_self: bool = True,
    out: Tensor | None = None,
) -> Tensor:
    """``torch.index_reduce``, with the results of :func:`det_scatter`."""
    result = _index_reduce(input, dim, index, source, reduce, include_self)
    return result if out is None else _write_out("index_reduce", result, out)


def index_put(
    input: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False
) -> Tensor:
    """``torch.index_put``: a copy of ``input`` with ``values`` set or added at ``indices``.

    Sums are exact and rounded once. Without ``accumulate``, the last of equal indices wins.
    ``None`` stands for a whole dim, as ``:`` does between brackets.
    """
    if isinstance(indices, Tensor):
        raise TypeError("index_put(): indices must be a sequence of tensors, not a tensor")
    if input.is_cuda:  # The backward pass and torch.compile expect one device.
        indices = [_beside(input, index) if index is not None else None for index in indices]
        if values.dim() == 0 and values.is_cpu:
            values = input.new_empty((), dtype=values.dtype).fill_(values)
    return _index_put(input, indices, values, accumulate)


def _beside(input: Tensor, index: Tensor) -> Tensor:
    return index.to(input.device) if index.is_cpu else index


def _write_out(op: str, result: Tensor, out: Tensor) -> Tensor:
    if torch.is_grad_enabled() and (result.requires_grad or out.requires_grad):
        raise RuntimeError(f"{op}(): out= does not support gradients, but an argument needs one")
    if (out.dtype, out.device) != (result.dtype, result.device):
        raise RuntimeError(
            f"{op}(): out is {out.dtype} on {out.device}, "
            f"but the result is {result.dtype} on {result.device}"
        )
    if out.shape != result.shape:
        out.resize_(result.shape)
    return out.copy_(result)
