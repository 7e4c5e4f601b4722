"""The max or min of weighted messages, for which there is no fused kernel.

The messages are made a slice at a time, and again in the backward pass. No sum is split: slices of
channels give the features' gradient, and slices of edges that of the weights.
"""

from typing import Any

import torch
from torch import Tensor

from ..._reduce import reduce_axis

# Slices smaller than this, or than the features, would save no memory worth their launches.
SLICE_ELEMENTS = 1 << 24
# Fewer would use only part of each memory transaction.
MIN_SLICE_CHANNELS = 8

_reduce = torch.ops.detops._group_reduce.default


def _channels_per_slice(x: Tensor, weights: Tensor) -> int:
    affordable = max(SLICE_ELEMENTS, x.numel()) // weights.numel()
    return max(affordable // MIN_SLICE_CHANNELS, 1) * MIN_SLICE_CHANNELS


def _per_edge(rows: Tensor, groups: list[Tensor]) -> Tensor:
    return _reduce(rows, [], groups, None, "sum")


class WeightedExtreme(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weights: Tensor,
        targets: list[Tensor],
        sources: list[Tensor],
        reduce: str,
    ) -> Tensor:
        extremes = [
            _reduce(_per_edge(part, sources) * weights.unsqueeze(-1), targets, [], None, reduce)
            for part in x.split(_channels_per_slice(x, weights), -1)
        ]
        out = torch.cat(extremes, -1)
        ctx.save_for_backward(x, weights, out)
        ctx.sides = targets, sources
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weights, out), (targets, sources) = ctx.saved_tensors, ctx.sides
        channels = _channels_per_slice(x, weights)
        shares, parts = [], []
        slices = (tensor.split(channels, -1) for tensor in (x.detach(), out.detach(), grad))
        for part, extreme, upstream in zip(*slices, strict=True):
            messages = _per_edge(part, sources) * weights.detach().unsqueeze(-1)
            wins = messages == _per_edge(extreme, targets)
            del messages
            # PyTorch counts the zero that the result starts from among the ties.
            ties = _reduce(wins.to(targets[0].dtype), targets, [], None, "sum") + (extreme == 0)
            shares.append(upstream / ties.to(upstream.dtype))
            if ctx.needs_input_grad[0]:
                passed = wins * _per_edge(shares[-1], targets)
                parts.append(_reduce(passed, sources, [], weights, "sum", x.dtype))
        of_weights = None
        if ctx.needs_input_grad[1]:
            of_weights = _weight_gradient(x, weights, out, torch.cat(shares, -1), targets, sources)
        return torch.cat(parts, -1) if parts else None, of_weights, None, None, None


def _weight_gradient(
    x: Tensor,
    weights: Tensor,
    out: Tensor,
    shares: Tensor,
    targets: list[Tensor],
    sources: list[Tensor],
) -> Tensor:
    step = max(max(SLICE_ELEMENTS, x.numel()) // x[0].numel(), 1)
    # A bad index has been reported and has made `out` NaN, but index_select would assert.
    ends = targets[1].clamp(0, len(out) - 1), sources[1].clamp(0, len(x) - 1)
    sums = []
    for weight, target, source in zip(*(t.split(step) for t in (weights, *ends)), strict=True):
        sent = x.index_select(0, source)
        wins = sent * weight.unsqueeze(-1) == out.index_select(0, target)
        sums.append(reduce_axis(wins * shares.index_select(0, target) * sent, -1))
    return torch.cat(sums)
