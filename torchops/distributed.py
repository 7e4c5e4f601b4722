"""Exact sums across the ranks of ``torch.distributed``: the same bits for any world size.

Every function is a collective. If the ranks' arguments disagree, or one rank's are bad, all raise.
"""

import math
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import torch
import torch.distributed as dist
from torch.autograd import forward_ad

from ._agreement import Agreement
from ._compat.compiler import never_compiled
from ._errors import raise_pending_errors
from ._exact_sum import ExactSum, wrapped_dim, wrapped_dims
from ._exchange import Exchange, all_reduce_in_place, start_mean
from ._fixed_point import FLOAT_TYPES, FixedPoint, no_specials

__all__ = [
    "ReduceScatter",
    "all_reduce",
    "all_reduce_hook",
    "argreduce",
    "reduce_axis",
    "scatter_add",
]

Group: TypeAlias = "dist.ProcessGroup | None"
# DDP compares a hook's annotation with this class, which a torch without collectives lacks.
if TYPE_CHECKING or dist.is_available():
    from torch.distributed import GradBucket
else:
    GradBucket = Any

_SIGNED = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@never_compiled
def scatter_add(
    self: torch.Tensor, dim: int, index: torch.Tensor, src: torch.Tensor, group: Group = None
) -> torch.Tensor:
    """``torchops.scatter_add`` of all ranks' ``index`` and ``src``, concatenated along ``dim``.

    ``self`` is the same on every rank, and counts once.
    """
    with Agreement("scatter_add", group, self) as ranks:
        _refuse_tangents("scatter_add", self, src)
        dim = wrapped_dim("scatter_add", dim, self.dim())
        ranks.call = f"self of shape {list(self.shape)}, dim {dim}"
        ranks.shard = _shard_shape("index", index, dim) if index.numel() else ""
        if self.dtype in FLOAT_TYPES:
            partial = ExactSum(self.shape, self.dtype, self.device).scatter_add(dim, index, src)
            _announce(ranks, partial)
        else:
            local = torch.ops.detops.scatter_add(torch.zeros_like(self), dim, index, src)
            if local.is_cuda:
                raise_pending_errors()
    if self.dtype not in FLOAT_TYPES:
        return (_integer_total(ranks, local) + self.long()).to(self.dtype)
    result = _total(ranks, partial).rounded(self.shape, self.dtype, onto=self)
    return _with_gradient(
        result, lambda: torch.ops.detops.scatter_add(self, dim, index, src), self, src
    )


@never_compiled
def reduce_axis(
    x: torch.Tensor,
    dim: int | Sequence[int],
    reduce: str = "sum",
    group: Group = None,
    *,
    keepdim: bool = False,
) -> torch.Tensor:
    """The sum or the mean of all ranks' ``x``, concatenated along (the first of) ``dim``."""
    with Agreement("reduce_axis", group, x) as ranks:
        if reduce not in ("sum", "mean"):
            raise ValueError(f"reduce_axis(): reduce must be 'sum' or 'mean', got {reduce!r}")
        _refuse_tangents("reduce_axis", x)
        dims = wrapped_dims("reduce_axis", dim, x.dim())
        ranks.call = f"dims {dims}, {reduce}, keepdim={keepdim}"
        ranks.shard = _shard_shape("x", x, dims[0] if dims else 0)
        ranks.count = math.prod(x.size(each) for each in dims)
        if x.dtype in FLOAT_TYPES:
            kept = [size for each, size in enumerate(x.shape) if each not in dims]
            partial = ExactSum(kept, x.dtype, x.device).add(x, dims)
            _announce(ranks, partial)
        else:
            local = torch.ops.detops.reduce_axis(x, dims, reduce, keepdim)
    if x.dtype not in FLOAT_TYPES:
        return _integer_total(ranks, local).to(local.dtype)
    divisor = sum(ranks.counts) if reduce == "mean" else 1
    shape = [1 if each in dims else size for each, size in enumerate(x.shape)] if keepdim else kept

    def own_share() -> torch.Tensor:
        own = torch.ops.detops.reduce_axis(x, dims, "sum", keepdim)
        if divisor <= 1:
            return own
        return torch.ops.detops._rescale(own, torch.tensor(divisor, device=x.device), 1.0)

    result = _total(ranks, partial).rounded(torch.Size(shape), x.dtype, divisor)
    return _with_gradient(result, own_share, x)


@never_compiled
def argreduce(
    x: torch.Tensor, dim: int, reduce: str = "max", group: Group = None, *, keepdim: bool = False
) -> tuple[torch.Tensor, torch.Tensor]:
    """``torchops.argreduce`` of all ranks' ``x``, concatenated along ``dim`` in rank order.

    The indices count through the whole concatenation. Autograd does not track the values.
    """
    with Agreement("argreduce", group, x) as ranks:
        dim = wrapped_dim("argreduce", dim, x.dim())
        ranks.call = f"dim {dim}, {reduce}, keepdim={keepdim}"
        ranks.shard = _shard_shape("x", x, dim)
        shard = x.detach()
        ranks.count = x.size(dim) if x.dim() else 1
        if ranks.count == 0:  # stands in with a result that is left out below
            shard = x.new_zeros(*x.shape[:dim], 1, *x.shape[dim + 1 :])
        values, indices = torch.ops.detops.argreduce(shard, dim, reduce, keepdim)
    holders = [rank for rank, count in enumerate(ranks.counts) if count > 0]
    if not holders:
        raise IndexError(f"{ranks.op}(): dim {dim} is empty on every rank")
    # As integers, values of any type can travel with their indices.
    bits = _SIGNED[x.element_size()]
    own = torch.stack([values.view(bits).long(), indices + sum(ranks.counts[: ranks.rank])])
    values, indices = ranks.gather(own)[holders].unbind(1)
    values, winners = torch.ops.detops.argreduce(values.to(bits).view(x.dtype), 0, reduce)
    return values, indices.gather(0, winners.unsqueeze(0)).squeeze(0)


@never_compiled
def all_reduce(tensor: torch.Tensor, group: Group = None) -> torch.Tensor:
    """Overwrite and return ``tensor``: the exact sum of all ranks' tensors, rounded once."""
    _agree_on_terms("all_reduce", tensor, group)
    all_reduce_in_place(tensor, group, "sum")
    return tensor


_hooked_groups = weakref.WeakSet[Any]()


@never_compiled
def all_reduce_hook(group: Group, bucket: GradBucket) -> torch.futures.Future[torch.Tensor]:
    """A DDP communication hook: the exact mean of the ranks' gradients, rounded once.

    Use it as ``model.register_comm_hook(group, all_reduce_hook)``, with the model's group or None.
    """
    group = group or dist.group.WORLD
    # DDP's Python reducer passes (gradient, parameter), and does not look at the future.
    is_pair = isinstance(bucket, tuple)
    gradients = bucket[0] if isinstance(bucket, tuple) else bucket.buffer()
    if group in _hooked_groups:
        _check_terms("all_reduce_hook", gradients)
    else:
        _agree_on_terms("all_reduce_hook", gradients, group)
        _hooked_groups.add(group)
    if not is_pair and gradients.numel() > 0:
        return start_mean(gradients, group)
    all_reduce_in_place(gradients, group, "mean")
    done = torch.futures.Future[torch.Tensor]()
    done.set_result(gradients)
    return done


class ReduceScatter:
    """FSDP2's reduce-scatter, exact and rounded once.

    Use it as ``module.set_custom_reduce_scatter(ReduceScatter())`` on each ``fully_shard`` module.
    """

    def allocate(
        self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device
    ) -> torch.Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(
        self,
        output_tensor: torch.Tensor,
        input_tensor: torch.Tensor,
        group: Group,
        op: Any,
        async_op: bool = False,
    ) -> None:
        if async_op or not (op == dist.ReduceOp.SUM or op == dist.ReduceOp.AVG):
            raise NotImplementedError(
                "ReduceScatter takes only a synchronous SUM or AVG. With a gradient divide factor, "
                "call set_force_sum_reduction_for_comms(True) as well."
            )
        exchange = Exchange(
            input_tensor.view(-1), group, "sum" if op == dist.ReduceOp.SUM else "mean"
        )
        exchange.send()
        output_tensor.copy_(exchange.own_sums().view_as(output_tensor))


def _refuse_tangents(op: str, *tensors: torch.Tensor) -> None:
    if any(forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors):
        raise NotImplementedError(f"{op}(): forward-mode derivatives are not supported")


def _shard_shape(name: str, shard: torch.Tensor, dim: int) -> str:
    sizes = ("*" if each == dim else str(size) for each, size in enumerate(shard.shape))
    return f"with {name} of shape [{', '.join(sizes)}]"


def _digit_bits(ranks: Agreement) -> int:
    """The widest digit of which an int64 holds one from each rank."""
    return 63 - (ranks.world_size - 1).bit_length()


def _announce(ranks: Agreement, partial: ExactSum) -> None:
    ranks.low_bit, ranks.high_bit = partial._low_bit, partial._bound.bit_length()
    ranks.has_specials = partial._sums.specials is not None


def _total(ranks: Agreement, partial: ExactSum) -> FixedPoint:
    sums = partial._sums.repacked(ranks.low_bit, ranks.high_bit, _digit_bits(ranks))
    if ranks.has_specials and sums.specials is None:
        sums = sums._replace(specials=no_specials(sums.digits.size(1), partial.device))
    if sums.digits.numel() > 0:
        dist.all_reduce(sums.digits, group=ranks.group)
    if sums.specials is not None:
        dist.all_reduce(sums.specials, dist.ReduceOp.MAX, ranks.group)
    return sums


def _integer_total(ranks: Agreement, local: torch.Tensor) -> torch.Tensor:
    """Every backend adds int64, and narrowing that wraps as the narrow sum would."""
    total = local.to(torch.int64, copy=True, memory_format=torch.contiguous_format)
    if total.numel() > 0:
        dist.all_reduce(total, group=ranks.group)
    return total


def _check_terms(op: str, tensor: torch.Tensor) -> None:
    if tensor.layout != torch.strided:
        raise NotImplementedError(f"{op}(): not implemented for layout {tensor.layout}")
    if any(
        size > 1 and step == 0 for size, step in zip(tensor.shape, tensor.stride(), strict=True)
    ):
        raise RuntimeError(f"{op}(): cannot write to an expanded tensor; clone it first")
    if tensor.is_floating_point() and tensor.dtype not in FLOAT_TYPES:
        raise NotImplementedError(f"{op}(): not implemented for dtype {tensor.dtype}")


def _agree_on_terms(op: str, tensor: torch.Tensor, group: Group) -> None:
    with Agreement(op, group, tensor) as ranks:
        ranks.call = f"shape {list(tensor.shape)}"
        _check_terms(op, tensor)


class _StandIn(torch.autograd.Function):
    """Has the value of all ranks' result, and the gradient of this rank's share of it."""

    @staticmethod
    def forward(
        ctx: Any, own_share: torch.Tensor, boxed_result: list[torch.Tensor]
    ) -> torch.Tensor:
        return boxed_result[0].detach()  # A tensor argument would come back as a view.

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        return grad, None


def _with_gradient(
    result: torch.Tensor, own_share: Callable[[], torch.Tensor], *inputs: torch.Tensor
) -> torch.Tensor:
    if not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs)):
        return result
    return _StandIn.apply(own_share(), [result])
