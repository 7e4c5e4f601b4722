"""Scatters whose sums are exact and whose results do not depend on the order of work."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from ._direct_calls import direct_call

__all__ = ["det_scatter", "index_add", "index_put", "index_reduce", "scatter_add"]


def _boxed_det_scatter(*arguments: Any) -> Tensor:
    return torch.ops.detops.det_scatter.default(*arguments[:-1], include_self=arguments[-1])


_scatter_add = direct_call("scatter_add")
_det_scatter = direct_call("det_scatter", _boxed_det_scatter)
_index_add = direct_call("_index_add")
_index_reduce = direct_call("_index_reduce")
_index_put = direct_call("_index_put")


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
    # A tensor and NumPy's scalars both have item().
    factor = alpha.item() if hasattr(alpha, "item") else alpha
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
    # The backward pass and torch.compile expect one device.
    device = input.device
    indices = [i if i is None or i.device == device else i.to(device) for i in indices]
    if values.dim() == 0 and values.device != device:
        # Under a lone mask the value is cast, and fill_ refuses one that would overflow.
        is_cast = values.is_cpu and not accumulate and _is_lone_mask(indices)
        dtype = input.dtype if is_cast else values.dtype
        values = input.new_empty((), dtype=dtype).fill_(
            values if values.is_cpu else values.to(device)
        )
    if torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
        return _traceable_index_put(input, indices, values, accumulate)
    return _index_put(input, indices, values, accumulate)


def _is_lone_mask(indices: Sequence[Tensor | None]) -> bool:
    dtypes = [index.dtype for index in indices if index is not None]
    return dtypes in ([torch.bool], [torch.uint8])


def _traceable_index_put(
    input: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool
) -> Tensor:
    """``torch.jit.trace`` cannot record a list of optional tensors."""
    places = [place for place, index in enumerate(indices) if index is not None]
    tensors = [indices[place] for place in places]
    result: Tensor = torch.ops.detops._index_put_at(input, places, tensors, values, accumulate)
    return result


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
