"""Our operators in terms of PyTorch's that ONNX has. Their sums round at every step.

Each function has the name and the arguments of a ``detops`` operator, without its underscores. A
list of groups is (offsets, the group of each update, ...); only the offsets' length is read.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

Groups = Sequence[Tensor]


def _identity(like: Tensor, reduce: str) -> float:
    if reduce not in ("amax", "amin"):
        return 1 if reduce == "prod" else 0
    if like.is_floating_point():
        return -torch.inf if reduce == "amax" else torch.inf
    return torch.iinfo(like.dtype).min if reduce == "amax" else torch.iinfo(like.dtype).max


def _along(vector: Tensor, dim: int, like: Tensor) -> Tensor:
    sizes = [-1 if each == dim % like.dim() else 1 for each in range(like.dim())]
    return vector.long().view(sizes).expand_as(like)


def _scatter_reduce(start: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str) -> Tensor:
    # The older exporter leaves a branch for 0-d tensors here, which confuses shape inference.
    return start.scatter_reduce(dim, index, src, reduce).reshape(start.shape)


def scatter(
    self: Tensor,
    dim: int,
    index: Tensor,
    src: Tensor,
    reduce: str = "sum",
    include_self: bool = True,
    op: str = "",
) -> Tensor:
    index, src = index.long(), src[tuple(slice(size) for size in index.shape)]
    if reduce == "set":
        return self.scatter(dim, index, src)
    # ONNX always includes the target, and has no mean.
    start = self if include_self else torch.full_like(self, _identity(self, reduce))
    if reduce in ("sum", "mean"):
        total = start.scatter_add(dim, index, src)
    else:
        total = _scatter_reduce(start, dim, index, src, reduce)
    if include_self and reduce != "mean":
        return total
    counts = torch.zeros_like(self, dtype=torch.long).scatter_add(
        dim, index, torch.ones_like(index)
    )
    if reduce == "mean":
        divisor = (counts + int(include_self)).clamp_min(1).to(total.dtype)
        total = total / divisor if total.is_floating_point() else total // divisor
    return torch.where(counts > 0, total, self)


scatter_add = det_scatter = scatter


def scatter_winners(
    self: Tensor, dim: int, index: Tensor, src: Tensor, largest: bool, include_self: bool, op: str
) -> tuple[Tensor, Tensor]:
    values = scatter(self, dim, index, src, "amax" if largest else "amin", include_self)
    index, nowhere = index.long(), src.size(dim)
    wins = src == values.gather(dim, index)
    if include_self:
        wins = wins & (src != self.gather(dim, index))
    places = _along(torch.arange(nowhere, device=src.device), dim, src)
    candidates = torch.where(wins, places, torch.zeros_like(places) + nowhere)
    start = torch.zeros_like(self, dtype=torch.long) + nowhere
    return values, _scatter_reduce(start, dim, index, candidates, "amin")


def take(table: Tensor, dim: int, index: Tensor, op: str) -> Tensor:
    return table.gather(dim, index.long())


def rescale(values: Tensor, counts: Tensor | None, multiplier: float) -> Tensor:
    return values * multiplier if counts is None else values / counts.to(values.dtype)


def index_add(self: Tensor, dim: int, index: Tensor, source: Tensor, alpha: Any = 1) -> Tensor:
    return scatter(self, dim, _along(index, dim, source), source if alpha == 1 else source * alpha)


def index_reduce(
    self: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, include_self: bool = True
) -> Tensor:
    return scatter(self, dim, _along(index, dim, source), source, reduce, include_self)


def index_put(self: Tensor, indices: Any, values: Tensor, accumulate: bool = False) -> Tensor:
    return torch.ops.aten.index_put(self, indices, values, accumulate)


def reduce_axis(
    self: Tensor,
    dim: Sequence[int],
    reduce: str = "sum",
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    correction: float = 1,
) -> Tensor:
    dims = sorted(each % self.dim() for each in dim) or list(range(self.dim()))
    terms = self if dtype is None else self.to(dtype)
    if reduce in ("prod", "any", "all"):  # These take one dim at a time.
        for each in reversed(dims):
            terms = getattr(terms, reduce)(each, keepdim)
        return terms if dtype is None else terms.to(dtype)
    if reduce in ("var", "std"):
        return getattr(terms, reduce)(dims, correction=correction, keepdim=keepdim)
    if reduce == "norm":
        return (terms * terms).sum(dims, keepdim).sqrt()
    if reduce == "nansum":
        terms, reduce = terms.masked_fill(terms.isnan(), 0), "sum"
    result = getattr(terms, reduce)(dims, keepdim)
    return result if dtype is None else result.to(dtype)


def argreduce(self: Tensor, dim: int, reduce: str = "max", keepdim: bool = False) -> Any:
    return tuple(getattr(self, reduce)(dim, keepdim))


def cumsum(self: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Tensor:
    return self.cumsum(dim, dtype=dtype)


def group_index(index: Tensor, size: int) -> list[Tensor]:
    keys = index.int()
    return [keys.new_zeros(size + 1), keys, keys.new_zeros(1), torch.zeros_like(keys)]


def group_offsets(offsets: Tensor, count: int, open_ends: bool, op: str) -> list[Tensor]:
    """An update's group is the number of groups that end at or before it."""
    rows = offsets.reshape(-1, offsets.size(-1)).long()
    ends = rows if open_ends else rows[:, 1:]
    groups = ends.size(1) + int(open_ends)
    marks = rows.new_zeros(rows.size(0), count + 1).scatter_add(1, ends, torch.ones_like(ends))
    firsts = torch.arange(rows.size(0), device=rows.device).unsqueeze(1) * groups
    keys = (marks.cumsum(1)[:, :-1] + firsts).flatten().int()
    return [keys.new_zeros(rows.size(0) * groups + 1), keys, keys.new_zeros(1)]


def _per_update(rows: Tensor, groups: Groups) -> Tensor:
    return rows.index_select(0, groups[1].long()) if groups else rows


def _for_groups(rows: Tensor, groups: Groups) -> Tensor:
    return rows.new_zeros(groups[0].size(0) - 1, *rows.shape[1:])


def group_reduce(
    src: Tensor,
    groups: Groups,
    gather: Groups,
    weights: Tensor | None,
    reduce: str,
    dtype: torch.dtype | None = None,
    zero_ties: bool = False,
) -> Tensor:
    terms = _per_update(src, gather)
    if weights is not None:
        terms = terms * weights.view(*weights.shape, *[1] * (terms.dim() - weights.dim()))
    terms = terms.to(dtype or terms.dtype)
    if not groups:
        return terms
    start = _for_groups(terms, groups) + int(reduce == "prod")
    return scatter(start, 0, _along(groups[1], 0, terms), terms, reduce, reduce in ("sum", "prod"))


def group_winners(src: Tensor, groups: Groups, largest: bool, op: str) -> tuple[Tensor, Tensor]:
    index = _along(groups[1], 0, src)
    return scatter_winners(_for_groups(src, groups), 0, index, src, largest, False, op)


def group_dot(
    own: Tensor,
    other: Tensor,
    groups: Groups,
    gather: Groups,
    head_dims: int = 0,
    dtype: torch.dtype | None = None,
) -> Tensor:
    products = _per_update(own, groups) * _per_update(other, gather)
    return products.reshape(*products.shape[: 1 + max(head_dims, 0)], -1).sum(-1, dtype=dtype)


def group_score(
    own: Tensor,
    other: Tensor,
    attention: Tensor,
    groups: Groups,
    gather: Groups,
    slope: float,
    dtype: torch.dtype | None,
) -> Tensor:
    joined = _per_update(own, groups) + _per_update(other, gather)
    return (torch.nn.functional.leaky_relu(joined, slope) * attention).sum(-1, dtype=dtype)


def index_put_at(
    self: Tensor, places: list[int], tensors: list[Tensor], values: Tensor, accumulate: bool
) -> Tensor:
    """What the older exporter traces. Its own ``index_put`` would not add equal indices."""
    if places != list(range(len(places))):
        by_place = dict(zip(places, tensors, strict=True))
        indices = [by_place.get(place) for place in range(max(places) + 1)]
        return index_put(self, indices, values, accumulate)
    if not accumulate or any(index.dtype == torch.bool for index in tensors):
        return self.index_put(tuple(tensors), values, accumulate)
    keys = tensors[0] % self.size(0)
    for place, index in enumerate(tensors[1:], 1):
        keys = keys * self.size(place) + index % self.size(place)
    row = self.shape[len(places) :]
    terms = values.expand(*keys.shape, *row).reshape(-1, *row)
    return index_add(self.reshape(-1, *row), 0, keys.flatten(), terms).reshape(self.shape)
