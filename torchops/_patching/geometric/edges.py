"""Message passing on grouped edges. Each step rounds where PyTorch Geometric's own does."""

import sys
from typing import Any

import torch
from torch import Tensor

from ..._grouping import softmax_in_groups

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


def check_weights(x: Tensor, reduce: str, *, has_shape: bool) -> None:
    if reduce not in ("sum", "mean"):
        raise Unfusable("an extreme of weighted messages")
    if not has_shape:
        raise Unfusable(f"weights that do not match {x.dim()}-D features")


def check_extreme(x: Tensor) -> None:
    has_torch_scatter = sys.modules["torch_geometric.typing"].WITH_TORCH_SCATTER
    if has_torch_scatter and x.is_cuda and x.requires_grad and torch.is_grad_enabled():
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
        is_saved = (is_extreme and x.requires_grad) if weights is None else weights.requires_grad
        if is_shared and is_saved and torch.is_grad_enabled():
            x = x.clone()  # The layer saves a copy too, so `h += conv(h, edges)` may overwrite x.
        if is_extreme:
            return _reduce(x, self.targets, self.sources, None, reduce, None, True)
        if weights is not None and x.size(-1) == 1:
            # Autograd takes no sum over one channel, and so keeps a gradient's negative zero.
            messages = self.at_sources(x) * weights.unsqueeze(-1)
            out = _reduce(messages, self.targets, [], None, "sum")
        else:
            out = _reduce(x, self.targets, self.sources, weights, "sum")
        if reduce == "sum":
            return out
        counts = self.targets[0].diff().clamp_min_(1).to(out.dtype)
        return out / counts.view(-1, *[1] * (out.dim() - 1))
