"""Keeps a bad index that torchops has recorded away from the asserts in Inductor's CUDA kernels.

A lookup that follows one of our scatters with the same index and size, as its derivative does, need
not check the index again: the scatter reports it. Such a lookup gets a clamped index, which
Inductor fuses into it, so the context lives until the error is raised.
"""

import operator
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from .graph_nodes import insert, value_of

aten = torch.ops.aten

_REUSED = "torchops_reused_index"
_DEFERRED_DEVICES = ("cuda",)  # elsewhere the scatter raises at once

# (self, dim, index, ...), without negative indices
_ALONG_DIM = {
    aten.gather,
    aten.scatter,
    aten.scatter_add,
    aten.scatter_reduce,
    aten.index_add,
    aten.index_reduce,
}
# (self, indices, ...), where negative ones count from the end
_BY_INDICES = {aten.index, aten.index_put}
_SAME_VALUES = {
    aten.alias,
    aten.clone,
    aten.expand,
    aten.permute,
    aten.reshape,
    aten.squeeze,
    aten.unsqueeze,
    aten.view,
}


def _packet(node: Node) -> Any:
    return getattr(node.target, "overloadpacket", None)


def _indices_by_dim(node: Node) -> dict[int, Node]:
    args: Any = node.args
    if _packet(node) in _ALONG_DIM:
        indices = {args[1]: args[2]}
    elif _packet(node) in _BY_INDICES:
        indices = {dim: index for dim, index in enumerate(args[1]) if index is not None}
    else:
        return {}
    table = value_of(args[0])
    has_mask = any(value_of(index).itemsize == 1 for index in indices.values())
    is_deferred = table is not None and table.device.type in _DEFERRED_DEVICES
    return indices if is_deferred and table.dim() > 0 and not has_mask else {}


def _is_whole_slice(node: Any) -> bool:
    return _packet(node) is aten.slice and statically_known_true(
        value_of(node).numel() == value_of(node.args[0]).numel()
    )


def _origin(index: Any) -> Any:
    while _packet(index) in _SAME_VALUES or _is_whole_slice(index):
        index = index.args[0]
    return index


def mark_joint_graph(graph: Graph, is_ours: Callable[[Node], bool]) -> None:
    """Only the joint graph shows that an input of the backward graph was a scatter's index."""
    checked: dict[Node, list[tuple[Any, bool]]] = defaultdict(list)
    for node in graph.nodes:
        wraps = _packet(node) in _BY_INDICES
        uses = [
            (_origin(index), value_of(node.args[0]).shape[dim])
            for dim, index in _indices_by_dim(node).items()
        ]
        if uses and is_ours(node):
            for index, size in uses:
                checked[index].append((size, wraps))
        elif uses and all(
            any(
                statically_known_true(size == limit) and (wraps or not allowed_negative)
                for limit, allowed_negative in checked[index]
            )
            for index, size in uses
        ):
            node.meta[_REUSED] = True


def _scalar(table: Node, op: Any, *args: Any) -> Any:
    """``op(*args)`` for sizes, as a number if they are numbers and else as a node."""
    value = op(*torch.fx.map_arg(args, value_of))
    if isinstance(value, int):
        return value
    node = table.graph.call_function(op, args)
    node.meta["val"] = value
    return node


def _clamped(index: Node, table: Node, dim: int, wraps: bool) -> Node:
    size = _scalar(table, aten.sym_size.int, table, dim % value_of(table).dim())
    lowest = _scalar(table, operator.neg, size) if wraps else 0
    highest = _scalar(table, operator.sub, size, 1)
    return insert(aten.clamp_max.default, insert(aten.clamp_min.default, index, lowest), highest)


def clamp_marked(graph: Graph) -> None:
    for node in graph.nodes:
        if _REUSED not in node.meta or not (indices := _indices_by_dim(node)):
            continue
        wraps = _packet(node) in _BY_INDICES
        with graph.inserting_before(node):
            safe = {d: _clamped(index, node.args[0], d, wraps) for d, index in indices.items()}
        if wraps:
            node.update_arg(1, [safe.get(dim) for dim in range(len(node.args[1]))])
        else:
            node.update_arg(2, *safe.values())
