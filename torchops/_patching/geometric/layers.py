"""Recognizes what a layer's ``propagate`` or ``edge_updater`` computes, and runs it fused.

Every check comes before the first step that has an effect, such as drawing random numbers. The
steps keep the layer's order, in reverse of which gradients are added to a shared input.
"""

import math
import threading
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.modules import module as torch_module

from ..._compat.runtime import is_func_or_forward_mode_active
from . import edges as steps
from .edges import Edges, Unfusable

Arguments = dict[str, Any]

_LIBRARY = "torch_geometric."
_REDUCTIONS = {
    "SumAggregation.forward": "sum",
    "MeanAggregation.forward": "mean",
    "MaxAggregation.forward": "amax",
    "MinAggregation.forward": "amin",
}
# These pass on features that they have just computed, which nobody can overwrite.
_PROJECTING_FORWARDS = {
    f"{name}.forward" for name in ("GCNConv", "GATConv", "GATv2Conv", "TransformerConv")
}

# The attention that an edge_updater has just returned, and its Edges, for the propagate that
# follows. Nothing else is kept between calls, so a changed index never meets an old grouping.
_latest = threading.local()


def is_library_method(function: Any) -> bool:
    """Whether this is a ``propagate`` or ``edge_updater`` of the base class, or a generated one."""
    names = getattr(function, "__globals__", {})
    module = names.get("__name__", "")
    is_generated = "CollectArgs" in names and module.endswith(f"_{function.__name__}")
    return is_generated or module == f"{_LIBRARY}nn.conv.message_passing"


def _module_of(function: Any) -> str:
    """Where a function or method was written, which ``functools.wraps`` does not disguise."""
    return getattr(function, "__globals__", {}).get("__name__", "")


def _library_name(function: Any) -> str:
    """Such as ``"GCNConv.message"``; empty for what PyTorch Geometric did not write."""
    return function.__qualname__ if _module_of(function).startswith(_LIBRARY) else ""


def _has_hooks(layer: Any) -> bool:
    aggregation = layer.aggr_module
    return bool(
        layer._propagate_forward_pre_hooks
        or layer._propagate_forward_hooks
        or layer._message_forward_pre_hooks
        or layer._message_forward_hooks
        or layer._aggregate_forward_pre_hooks
        or layer._aggregate_forward_hooks
        or layer._edge_update_forward_pre_hooks
        or layer._edge_update_forward_hooks
        or aggregation._forward_pre_hooks
        or aggregation._forward_hooks
        or aggregation._backward_pre_hooks
        or aggregation._backward_hooks
        or torch_module._has_any_global_hook()
    )


def _check_call(layer: Any, edge_index: Any) -> str:
    """Check what every fused call needs, and return the name of the layer's reduction."""
    if _library_name(layer.aggregate) != "MessagePassing.aggregate":
        raise Unfusable("its own aggregate")
    reduce = _REDUCTIONS.get(_library_name(getattr(layer.aggr_module, "forward", None)))
    if reduce is None:
        raise Unfusable(type(layer.aggr_module).__name__)
    if layer._explain:
        raise Unfusable("explain")
    if layer._decomposed_layers != 1:
        raise Unfusable("decomposed_layers")
    if _has_hooks(layer):
        raise Unfusable("hooks")
    if torch.jit.is_tracing() or torch._C._len_torch_dispatch_stack():
        raise Unfusable("tracing or a dispatch mode")
    if is_func_or_forward_mode_active():
        raise Unfusable("torch.func or forward mode")
    if type(edge_index) is not Tensor:
        raise Unfusable(f"edges of type {type(edge_index).__name__}")
    if edge_index.layout != torch.strided:
        raise Unfusable("a sparse adjacency")
    if edge_index.dtype not in (torch.int64, torch.int32) or edge_index.shape[:-1] != (2,):
        raise Unfusable("edges that are not two rows of int64 or int32")
    if not (edge_index.is_cuda or edge_index.is_cpu):
        raise Unfusable(f"{edge_index.device.type} tensors")
    if edge_index.size(1) < 2:  # Autograd takes no sum over one edge, which shows in -0.
        raise Unfusable("fewer than two edges")
    return reduce


def _check_softmax(method: Any) -> None:
    if _module_of(method.__globals__.get("softmax")) != f"{_LIBRARY}utils._softmax":
        raise Unfusable("a replaced softmax")


def _pair(features: Any) -> tuple[Any, Any]:
    """The features of the sources and, if given, of the targets."""
    if not isinstance(features, (tuple, list)):
        return features, None
    if len(features) != 2:
        raise Unfusable("features that are not a pair")
    return features[0], features[1]


def _count_nodes(
    layer: Any, edge_index: Tensor, size: Any, sources: Any, targets: Any
) -> tuple[int, int]:
    """Check the features of both ends, and return how many nodes each has."""
    counts: list[int] = []
    for given, x in zip(_pair(size), (sources, targets), strict=True):
        if x is not None or not counts:
            steps.check_floats(edge_index, x)
            if layer.node_dim not in (0, -x.dim()):
                raise Unfusable("nodes that are not the first dim")
        count = given if x is None else x.size(0)
        if given not in (None, count) or not isinstance(count, int | None):
            raise Unfusable("a size that does not match the features")
        counts.append(counts[0] if count is None else count)
    # Here the generated methods and the base class disagree on which features are whose.
    if layer.flow != "source_to_target" and (
        counts[0] != counts[1] or (targets is not None and targets is not sources)
    ):
        raise Unfusable("two sets of nodes with target_to_source")
    return counts[0], counts[1]


def _group(layer: Any, edge_index: Tensor, sizes: tuple[int, int]) -> Edges:
    return Edges(edge_index, sizes, is_reversed=layer.flow != "source_to_target")


def _is_shared(layer: Any) -> bool:
    return _library_name(layer.forward) not in _PROJECTING_FORWARDS


def _send_features(layer: Any, edge_index: Tensor, given: Arguments, reduce: str) -> Tensor:
    x, targets = _pair(given.get("x"))
    sizes = _count_nodes(layer, edge_index, given.get("size"), x, targets)
    steps.check_extreme(reduce, x)
    return _group(layer, edge_index, sizes).aggregate(x, None, reduce, is_shared=True)


def _send_weighted(layer: Any, edge_index: Tensor, given: Arguments, reduce: str) -> Tensor:
    weights = given.get("edge_weight")
    if weights is None:
        return _send_features(layer, edge_index, given, reduce)
    x, targets = _pair(given.get("x"))
    sizes = _count_nodes(layer, edge_index, given.get("size"), x, targets)
    steps.check_floats(edge_index, weights)
    if x.dim() != 2 or weights.numel() != edge_index.size(1):
        raise Unfusable("weights that do not match the features")
    steps.check_extreme(reduce, x, weights)
    steps.check_product(x, weights)
    if weights.dim() != 1:
        weights = weights.view(-1)
    return _group(layer, edge_index, sizes).aggregate(x, weights, reduce, _is_shared(layer))


def _send_attended(layer: Any, edge_index: Tensor, given: Arguments, reduce: str) -> Tensor:
    latest, edges = vars(_latest).pop("attention", (None, None))
    (x, targets), alpha = _pair(given.get("x")), given.get("alpha")
    sizes = _count_nodes(layer, edge_index, given.get("size"), x, targets)
    steps.check_floats(edge_index, alpha)
    assert alpha is not None
    if x.dim() != 3 or alpha.shape != (edge_index.size(1), x.size(1)):
        raise Unfusable("attention that does not match the features")
    steps.check_extreme(reduce, x, alpha)
    steps.check_product(x, alpha)
    if latest is not alpha:
        edges = _group(layer, edge_index, sizes)
    return edges.aggregate(x, alpha, reduce, _is_shared(layer))


def _send_values(layer: Any, edge_index: Tensor, given: Arguments, reduce: str) -> Tensor:
    """TransformerConv, which finds its attention inside ``message``."""
    if layer.lin_edge is not None or given.get("edge_attr") is not None:
        raise Unfusable("edge features")
    _check_softmax(layer.message)
    query, key, value = given["query"], given["key"], given["value"]
    steps.check_floats(edge_index, query, value)
    sizes = _count_nodes(layer, edge_index, given.get("size"), key, query)
    if not (
        value.dim() == key.dim() == 3
        and value.shape[:2] == key.shape[:2] == (sizes[0], layer.heads)
        and query.shape[1:] == key.shape[1:]
    ):
        raise Unfusable("queries, keys and values that do not match")
    steps.check_extreme(reduce, query, key, value)
    if not query.dtype == key.dtype == value.dtype:
        raise Unfusable("queries, keys and values of several dtypes")
    edges, is_shared = _group(layer, edge_index, sizes), _is_shared(layer)
    if is_shared:
        query, key = query.clone(), key.clone()
    scores = torch.ops.detops._group_dot.default(
        query, key, edges.targets, edges.sources, 1, steps.sum_dtype(key)
    )
    alpha = layer._alpha = edges.softmax(scores / math.sqrt(layer.out_channels))
    alpha = F.dropout(alpha, layer.dropout, layer.training)
    return edges.aggregate(value, alpha, reduce, is_shared)


_MESSAGES: dict[str, Callable[[Any, Tensor, Arguments, str], Tensor]] = {
    "MessagePassing.message": _send_features,
    "SAGEConv.message": _send_features,
    "GINConv.message": _send_features,
    "GCNConv.message": _send_weighted,
    "GraphConv.message": _send_weighted,
    "GATConv.message": _send_attended,
    "GATv2Conv.message": _send_attended,
    "TransformerConv.message": _send_values,
}


def propagate(layer: Any, edge_index: Any, given: Arguments) -> Any:
    send = _MESSAGES.get(_library_name(layer.message))
    if send is None:
        raise Unfusable("its own message")
    reduce = _check_call(layer, edge_index)
    if _library_name(layer.update) == "MessagePassing.update":
        return send(layer, edge_index, given, reduce)
    names = layer.inspector.get_param_names("update")
    if any(n not in given or n in layer.special_args or n.endswith(("_i", "_j")) for n in names):
        raise Unfusable("an update that takes more than propagate's arguments")
    return layer.update(send(layer, edge_index, given, reduce), **{n: given[n] for n in names})


def _score_gat(layer: Any, edge_index: Tensor, given: Arguments) -> tuple[Tensor, Edges]:
    alpha: Any = given.get("alpha")
    sources, targets = _pair(alpha) if isinstance(alpha, (tuple, list)) else (alpha, alpha)
    sizes = _count_nodes(layer, edge_index, given.get("size"), sources, targets)
    edges = _group(layer, edge_index, sizes)
    scores = edges.at_sources(sources)
    if targets is not None:
        scores = scores + edges.at_targets(targets)
    features = given.get("edge_attr")
    if features is not None and layer.lin_edge is not None:
        features = layer.lin_edge(features.view(-1, 1) if features.dim() == 1 else features)
        features = features.view(-1, layer.heads, layer.out_channels)
        scores = scores + (features * layer.att_edge).sum(-1)
    return F.leaky_relu(scores, layer.negative_slope), edges


def _score_gatv2(layer: Any, edge_index: Tensor, given: Arguments) -> tuple[Tensor, Edges]:
    if given.get("edge_attr") is not None:
        raise Unfusable("edge features")
    (sources, targets), attention = _pair(given.get("x")), layer.att
    steps.check_floats(edge_index, targets, attention)
    sizes = _count_nodes(layer, edge_index, given.get("size"), sources, targets)
    if not attention.shape == (1, *sources.shape[1:]) == (1, *targets.shape[1:]):
        raise Unfusable("features that do not match the attention")
    steps.check_product(sources, attention)
    if sources.dtype != targets.dtype or attention.element_size() < sources.element_size():
        raise Unfusable("features and attention of several dtypes")
    edges = _group(layer, edge_index, sizes)
    if _is_shared(layer):
        sources, targets = sources.clone(), targets.clone()
    scores = torch.ops.detops._group_score.default(
        targets,
        sources,
        attention.squeeze(0),
        edges.targets,
        edges.sources,
        layer.negative_slope,
        steps.sum_dtype(attention),
    )
    return scores, edges


_EDGE_UPDATES = {"GATConv.edge_update": _score_gat, "GATv2Conv.edge_update": _score_gatv2}


def update_edges(layer: Any, edge_index: Any, given: Arguments) -> Tensor:
    score = _EDGE_UPDATES.get(_library_name(layer.edge_update))
    if score is None:
        raise Unfusable("its own edge_update")
    _check_call(layer, edge_index)
    _check_softmax(layer.edge_update)
    scores, edges = score(layer, edge_index, given)
    alpha = F.dropout(edges.softmax(scores), layer.dropout, layer.training)
    goes_straight_on = (
        not _is_shared(layer)
        and is_library_method(layer.propagate)
        and _MESSAGES.get(_library_name(layer.message)) is _send_attended
    )
    if goes_straight_on:
        _latest.attention = alpha, edges
    return alpha
