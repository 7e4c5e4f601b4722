"""Runs our operators on DTensors, with the bits that one process gives on the whole tensors.

Shards stay where they are along dims that a call treats one by one. Along the dim of a sum, ranks
merge exact partial sums. Anything else is gathered first.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from .. import distributed
from .._compat.dtensor import call_handlers, is_traced, local_tensor
from .._compat.runtime import overloads_of
from .._exact_sum import wrapped_dims
from .._patching import hooks

aten, detops = torch.ops.aten, torch.ops.detops


def _mapped(value: Any, function: Callable[[Any], Any]) -> Any:
    """An operator's arguments or results, with ``function`` applied to each tensor."""
    if isinstance(value, list | tuple):
        items = [_mapped(each, function) for each in value]
        return items if isinstance(value, list) else tuple(items)
    return function(value) if isinstance(value, Tensor) else value


def _given(args: Any, position: int, default: Any) -> Any:
    return args[position] if position < len(args) else default


def _shards(placement: Placement, dims: Sequence[int]) -> bool:
    return type(placement) is Shard and placement.dim in dims


def _wrap(
    local: Tensor, mesh: Any, placements: Sequence[Placement], shape: Sequence[int]
) -> DTensor:
    stride = torch.empty(shape, device="meta").stride()
    return DTensor.from_local(local, mesh, placements, shape=torch.Size(shape), stride=stride)


def _settled(x: DTensor) -> DTensor:
    """With the ranks' partial sums added exactly, in one step for all mesh dims."""
    mesh, local, placements = x.device_mesh, local_tensor(x), list(x.placements)
    pending = [axis for axis, p in enumerate(placements) if p in (Partial("sum"), Partial("avg"))]
    if not pending or not (local.is_floating_point() or local.is_complex()):
        return x
    is_mean = {placements[axis] == Partial("avg") for axis in pending}
    if len(is_mean) > 1:
        return x
    terms = local.unsqueeze(0)
    for axis in pending:
        terms = local_tensor(
            DTensor.from_local(terms, *_only(mesh, axis)).redistribute(
                placements=[Replicate()] * mesh.ndim
            )
        )
        placements[axis] = Replicate()
    total = detops.reduce_axis(terms, [0], "mean" if is_mean.pop() else "sum")
    return _wrap(total, mesh, placements, x.shape)


def _only(mesh: Any, axis: int) -> tuple[Any, list[Placement]]:
    return mesh, [Shard(0) if each == axis else Replicate() for each in range(mesh.ndim)]


def _local(x: Any, placements: Sequence[Placement]) -> Any:
    """This rank's part of ``x`` under ``placements``. A plain tensor counts as replicated."""
    if not isinstance(x, DTensor):
        return x
    x = _settled(x)
    if tuple(placements) != x.placements:
        x = x.redistribute(placements=placements)
    return local_tensor(x)


def _dtensors(args: Any) -> list[DTensor]:
    found: list[DTensor] = []
    _mapped(args, lambda value: found.append(value) if isinstance(value, DTensor) else None)
    if any(each.device_mesh != found[0].device_mesh for each in found):
        raise RuntimeError("torchops: the DTensors of one call must share their device mesh")
    return found


def _deliver(op: Any, args: Any, result: DTensor) -> DTensor:
    """For an operator in place, whose result has been computed apart from its target."""
    if not op.name().endswith("_"):
        return result
    if not isinstance(args[0], DTensor):
        raise RuntimeError(f"{op.name()}(): cannot write DTensors into a plain tensor")
    target, mesh = args[0], result.device_mesh
    placements = [Replicate() if p.is_partial() else p for p in target.placements]
    local = local_tensor(target).copy_(_local(result, placements))
    # Of ranks whose parts add up, the first holds the whole.
    if any(
        p == Partial() and mesh.get_local_rank(axis) for axis, p in enumerate(target.placements)
    ):
        local.zero_()
    return target


def _functional(op: Any) -> Any:
    return getattr(detops, op.name().removeprefix("detops::").removesuffix("_")).default


def _on_whole_tensors(op: Any, args: Any, kwargs: Any) -> Any:
    mesh = _dtensors(args)[0].device_mesh
    everywhere = [Replicate()] * mesh.ndim
    results = _functional(op)(*_mapped(args, lambda x: _local(x, everywhere)), **kwargs)
    results = _mapped(results, lambda x: DTensor.from_local(x, mesh, everywhere))
    return _deliver(op, args, results)


def _reduce(
    x: DTensor,
    dim: int | Sequence[int],
    keepdim: bool,
    on_shard: Callable[[Tensor], Any],
    across_ranks: Callable[[Tensor, list[int], Any], Tensor] | None = None,
) -> Any:
    dims = wrapped_dims("reduce_axis", dim, x.dim())
    kept = [each for each in range(x.dim()) if each not in dims]
    placements = [p if _shards(p, kept) else Replicate() for p in x.placements]
    # Of mesh dims that shard the terms, the last has the finest shards. It alone stays.
    cut = [axis for axis, p in enumerate(x.placements) if _shards(p, dims)][-1:]
    if cut and across_ranks and not is_traced(x):
        own: Any = x.placements[cut[0]]
        local = _local(x, [*placements[: cut[0]], own, *placements[cut[0] + 1 :]])
        dims.sort(key=lambda each: each != own.dim)
        results = across_ranks(local, dims, x.device_mesh.get_group(cut[0]))
    else:
        results = on_shard(_local(x, placements))

    shape = [1 if each in dims else size for each, size in enumerate(x.shape)]
    if not keepdim:
        shape = [x.size(each) for each in kept]
        placements = [Shard(kept.index(p.dim)) if isinstance(p, Shard) else p for p in placements]
    return _mapped(results, lambda local: _wrap(local, x.device_mesh, placements, shape))


def _sum_or_other(
    x: DTensor, dim: Any, reduce: str, keepdim: bool, dtype: Any, on_shard: Callable[[Tensor], Any]
) -> Any:
    def across_ranks(local: Tensor, dims: list[int], group: Any) -> Tensor:
        if reduce == "nansum":
            local = local.masked_fill(local.isnan(), 0)
        terms = local if dtype is None else local.to(dtype)
        name = "mean" if reduce == "mean" else "sum"
        total = distributed.reduce_axis(terms, dims, name, group, keepdim=keepdim)
        return total if dtype is None else total.to(dtype)

    is_sum = reduce in ("sum", "nansum", "mean")
    return _reduce(x, dim, keepdim, on_shard, across_ranks if is_sum else None)


def _reduce_axis(op: Any, args: Any, kwargs: Any) -> Any:
    x, dim, reduce, keepdim = args[0], args[1], _given(args, 2, "sum"), _given(args, 3, False)
    return _sum_or_other(
        x, dim, reduce, keepdim, kwargs.get("dtype"), lambda local: op(local, *args[1:], **kwargs)
    )


def _aten_sum(op: Any, args: Any, kwargs: Any) -> Any:
    x, dim, keepdim = args[0], _given(args, 1, None), _given(args, 2, False)
    return _sum_or_other(
        x,
        [] if dim is None else dim,
        op.overloadpacket.__name__,
        keepdim,
        kwargs.get("dtype"),
        lambda local: op(local, *args[1:], **kwargs),
    )


def _argreduce(op: Any, args: Any, kwargs: Any) -> Any:
    keepdim = _given(args, 3, False)
    return _reduce(args[0], args[1], keepdim, lambda local: op(local, *args[1:]))


def _along_dims(op: Any, args: Any, kwargs: Any) -> Any:
    x, dim = args
    others = set(range(x.dim())) - set(wrapped_dims(op.name(), dim, x.dim()))
    placements = [p if _shards(p, list(others)) else Replicate() for p in x.placements]
    local = op(_local(x, placements), dim, **kwargs).contiguous()
    return _wrap(local, x.device_mesh, placements, x.shape)


def _scatter(op: Any, args: Any, kwargs: Any) -> Any:
    target, dim, index, src, *rest = args
    if len(_dtensors(args)) < 3 or index.shape != src.shape or target.dim() != src.dim():
        return _on_whole_tensors(op, args, kwargs)
    along = wrapped_dims(op.name(), dim, src.dim())
    alike = [
        each
        for each in range(src.dim())
        if each not in along and target.size(each) == src.size(each)
    ]
    placements = [p if _shards(p, alike) else Replicate() for p in src.placements]
    cut = [axis for axis, p in enumerate(src.placements) if _shards(p, along)][-1:]
    is_plain_sum = rest[:1] in ([], ["sum"]) and all(rest[1:2]) and kwargs.get("include_self", True)
    local_target = _local(target, placements)
    if cut and is_plain_sum and not is_traced(src):
        cutting = [*placements[: cut[0]], Shard(along[0]), *placements[cut[0] + 1 :]]
        updates = _local(index, cutting), _local(src, cutting)
        group = src.device_mesh.get_group(cut[0])
        local = distributed.scatter_add(local_target, dim, *updates, group)
    else:
        updates = _local(index, placements), _local(src, placements)
        local = _functional(op)(local_target, dim, *updates, *rest, **kwargs)
    return _deliver(op, args, _wrap(local, src.device_mesh, placements, target.shape))


_HANDLERS = {
    "reduce_axis": _reduce_axis,
    "argreduce": _argreduce,
    "cumsum": _along_dims,
    **dict.fromkeys(["scatter_add", "det_scatter", "_scatter"], _scatter),
}


def handling_our_operators() -> contextlib.AbstractContextManager[None]:
    handlers = {
        op: _HANDLERS.get(op.overloadpacket.__name__.removesuffix("_"), _on_whole_tensors)
        for op in overloads_of("detops")
    }
    # The gradient of cumsum flips, which DTensor cannot.
    return hooks.extended(call_handlers(DTensor), handlers | {aten.flip.default: _along_dims})


def handling_sums() -> contextlib.AbstractContextManager[None]:
    sums = [aten.sum.default, aten.sum.dim_IntList, aten.mean.default, aten.mean.dim]
    handlers = dict.fromkeys([*sums, aten.nansum.default], _aten_sum)
    return hooks.extended(call_handlers(DTensor), handlers)
