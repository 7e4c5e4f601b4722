"""The forms of the thin wrappers that ``torch.jit.script`` compiles in their place.

TorchScript has no keyword-only defaults, and cannot call the wrappers' shortcuts.
"""

from typing import Any

import torch
from torch import Tensor

from .. import _randperm, _reduce, _scan, _scatter
from .._reduce import Extremes


def _scripts(module: Any) -> Any:
    def register(form: Any) -> Any:
        getattr(module, form.__name__).__prepare_scriptable__ = lambda: form
        return form

    return register


def _into(out: Tensor | None, result: Tensor) -> Tensor:
    return result if out is None else out.resize_(result.shape).copy_(result)


@_scripts(_scatter)
def scatter_add(input: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    return torch.ops.detops.scatter_add(input, dim, index, src)


@_scripts(_scatter)
def det_scatter(
    input: Tensor,
    dim: int,
    index: Tensor,
    src: Tensor,
    reduce: str = "sum",
    include_self: bool = True,
) -> Tensor:
    return torch.ops.detops.det_scatter(input, dim, index, src, reduce, include_self=include_self)


@_scripts(_scatter)
def index_add(
    input: Tensor,
    dim: int,
    index: Tensor,
    source: Tensor,
    alpha: int | float = 1,
    out: Tensor | None = None,
) -> Tensor:
    if isinstance(alpha, int):
        return _into(out, torch.ops.detops._index_add(input, dim, index, source, alpha))
    return _into(out, torch.ops.detops._index_add(input, dim, index, source, alpha))


@_scripts(_scatter)
def index_reduce(
    input: Tensor,
    dim: int,
    index: Tensor,
    source: Tensor,
    reduce: str,
    include_self: bool = True,
    out: Tensor | None = None,
) -> Tensor:
    result = torch.ops.detops._index_reduce(input, dim, index, source, reduce, include_self)
    return _into(out, result)


@_scripts(_scatter)
def index_put(
    input: Tensor,
    indices: list[Tensor] | list[Tensor | None],
    values: Tensor,
    accumulate: bool = False,
) -> Tensor:
    if torch.jit.isinstance(indices, list[Tensor]):
        places = list(range(len(indices)))
        return torch.ops.detops._index_put_at(input, places, indices, values, accumulate)
    return torch.ops.detops._index_put(input, indices, values, accumulate)


@_scripts(_reduce)
def reduce_axis(
    input: Tensor,
    dim: int | list[int],
    reduce: str = "sum",
    keepdim: bool = False,
    dtype: torch.dtype | None = None,
    correction: int | float = 1,
) -> Tensor:
    dims = [dim] if isinstance(dim, int) else dim
    lost = float(correction) if isinstance(correction, int) else correction
    return torch.ops.detops.reduce_axis(input, dims, reduce, keepdim, dtype=dtype, correction=lost)


@_scripts(_reduce)
def argreduce(input: Tensor, dim: int, reduce: str = "max", keepdim: bool = False) -> Extremes:
    values, indices = torch.ops.detops.argreduce(input, dim, reduce, keepdim)
    return Extremes(values, indices)


@_scripts(_scan)
def cumsum(input: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    return torch.ops.detops.cumsum(input, dim, dtype=dtype)


@_scripts(_randperm)
def randperm(
    n: int, dtype: torch.dtype | None = None, device: torch.device | None = None
) -> Tensor:
    return torch.ops.detops.randperm(n, dtype=dtype, device=device)
