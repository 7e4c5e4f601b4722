"""Message passing on grouped edges. Each step rounds where PyTorch Geometric's own does."""

import sys
from typing import Any

import torch
from torch import Tensor

from ..._grouping import softmax_in_groups
from .extremes import WeightedExtreme

_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_group_edges = torch.ops.detops._group_edges.default
_reduce = torch.ops.detops._group_reduce.default


class Unfusable(Exception):
    """Says why a call runs unfused. It is raised before the call has had any effect."""


def check_floats(edge_index: Tensor, *tensors: Any) -> None:
    for tensor in tensors:
        if type(tensor) not in (Tensor, torch.nn.Parameter):
            raise Unfusable(f"features of type {type(tensor).__name__}")
        if tensor.dtype not in _FLOATS or tensor.layout != torch.strided or tensor.is_nested:
            raise Unfusable("features that are not dense floating-point numbers")
        if tensor.device != edge_index.device:
            raise Unfusable("features on another device than the edges")
        if tensor.dim() == 0 or tensor.numel() == 0:
            raise Unfusable("no features")


def check_product(a: Tensor, b: Tensor) -> None:
    if a.dtype != b.dtype and a.element_size() + b.element_size() != 6:
        raise Unfusable(f"{a.dtype} times {b.dtype}")


def check_extreme(reduce: str, *factors: Tensor) -> None:
    """For messages that are computed from `factors`."""
    if reduce in ("sum", "mean") or not sys.modules["torch_geometric.typing"].WITH_TORCH_SCATTER:
        return
    if factors[0].is_cuda and torch.is_grad_enabled() and any(x.requires_grad for x in factors):
        raise Unfusable("torch_scatter's rule for ties")


def sum_dtype(terms: Tensor) -> torch.dtype | None:
    """The ``dtype`` that autocast gives to a sum of these terms."""
    is_widened = terms.is_cuda and terms.element_size() == 2 and torch.is_autocast_enabled("cuda")
    return torch.float32 if is_widened else None


class Edges:
    """The edges of one call, grouped by source and by target."""

    def __init__(self, edge_index: Tensor, sizes: tuple[int, int], is_reversed: bool) -> None:
        try:
            self.sources, self.targets = _group_edges(edge_index, *sizes)
        except IndexError:
            if edge_index.is_cuda:  # an earlier call's error, which must not be lost
                raise
            raise Unfusable("an index out of range") from None  # The layer has its own message.
        if is_reversed:
            self.sources, self.targets = self.targets, self.sources

    def at_sources(self, x: Tensor) -> Tensor:
        return _reduce(x, [], self.sources, None, "sum")

    def at_targets(self, x: Tensor) -> Tensor:
        return _reduce(x, [], self.targets, None, "sum")

    def softmax(self, scores: Tensor) -> Tensor:
        # PyTorch Geometric adds 1e-16 to each total, which changes none: they are at least 1.
        return softmax_in_groups(scores, self.targets)

    def aggregate(self, x: Tensor, weights: Tensor | None, reduce: str, is_shared: bool) -> Tensor:
        """Reduce ``weights * x[source]`` by target. Only the caller holds ``x``, unless shared."""
        is_extreme = reduce in ("amax", "amin")
        is_learned = weights is not None and weights.requires_grad
        if (
            is_shared
            and (is_learned or (is_extreme and x.requires_grad))
            and torch.is_grad_enabled()
        ):
            x = x.clone()  # The layer saves a copy too, so `h += conv(h, edges)` may overwrite x.
        sources = self.sources
        if weights is not None and x.size(-1) == 1:
            # Autograd takes no sum over one channel, and so keeps a gradient's negative zero.
            x, sources, weights = self.at_sources(x) * weights.unsqueeze(-1), [], None
        if is_extreme and weights is not None:
            return WeightedExtreme.apply(x, weights, self.targets, sources, reduce)
        if is_extreme:  # with PyTorch's rule for ties at zero
            return _reduce(x, self.targets, sources, None, reduce, None, True)
        out = _reduce(x, self.targets, sources, weights, "sum")
        if reduce == "sum":
            return out
        counts = self.targets[0].diff().clamp_min_(1).to(out.dtype)
        return out / counts.view(-1, *[1] * (out.dim() - 1))
