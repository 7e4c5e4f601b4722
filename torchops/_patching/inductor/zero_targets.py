"""Spares a scatter into zeros the launch that would fill them, and the reading of them."""

from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from .graph_nodes import first_column, insert, is_served, replace, value_of, zero_rows
from .positions import is_never_negative

aten = torch.ops.aten

SCATTER_ONTO_ZEROS = torch.ops.detops._scatter_onto_zeros.default

_NEVER_NEGATIVE = "torchops_never_negative"
_SIDE = "partitioner_tag"
_ROW_SCATTERS = (aten.index_add.default, aten.scatter_add.default, aten.scatter_reduce.two)


class _Scatter(NamedTuple):
    keys: Node
    src: Node
    reduce: str = "sum"
    include_self: bool = True


def _keep_zeros_in_backward(scatter: Node) -> None:
    """Keeps the partitioner from saving the forward pass's zeros for a backward scatter.

    It merges equal nodes, and cannot recompute what a call needs in memory. So the backward pass's
    zeros are spelled differently.
    """
    shared: Any = scatter.args[0]
    with scatter.graph.inserting_before(scatter):
        zeros = scatter.graph.node_copy(shared)
    zeros.update_kwarg("pin_memory", None)
    zeros.meta[_SIDE] = "is_backward"
    scatter.update_arg(0, zeros)


def prepare_joint_graph(graph: Graph) -> None:
    """Does what needs both passes in one graph, before the partitioner parts them."""
    for node in graph.nodes:
        if (scatter := _as_scatter(node)) is None or zero_rows(node.args[0]) is None:
            continue
        if is_never_negative(scatter.keys):
            node.meta[_NEVER_NEGATIVE] = True
        if node.meta.get(_SIDE) == "is_backward":
            _keep_zeros_in_backward(node)


def _as_scatter(node: Node) -> _Scatter | None:
    """The node's arguments, if it reduces along dim 0 and has one index."""
    args: Any = node.args
    if node.target is aten.index_put.default:
        accumulates = len(args[1]) == 1 and args[3:] == (True,)
        return _Scatter(args[1][0], args[2]) if accumulates and args[1][0] else None
    if node.target not in _ROW_SCATTERS or node.kwargs.get("alpha", 1) != 1:
        return None
    if args[1] not in (0, -value_of(node).dim()):
        return None
    reduce = args[4] if node.target is aten.scatter_reduce.two else "sum"
    return _Scatter(args[2], args[3], reduce, bool(node.kwargs.get("include_self", True)))


def _moves_whole_rows(node: Node, scatter: _Scatter) -> bool:
    target, index, src = value_of(node), value_of(scatter.keys), value_of(scatter.src)
    if index.dtype not in (torch.int32, torch.int64) or index.device != src.device:
        return False
    if src.dim() == 0 or src.dtype != target.dtype or src.device != target.device:
        return False
    is_per_element = node.target in (aten.scatter_add.default, aten.scatter_reduce.two)
    shapes = (*index.shape, *target.shape[1:])
    wanted = (*(src.shape if is_per_element else src.shape[:1]), *src.shape[1:])
    return (
        src.dim() == target.dim()
        and statically_known_true(sym_eq(shapes, wanted))
        and all(
            statically_known_true(size == 1)
            or (statically_known_true(stride == 0) and statically_known_true(size > 0))
            for size, stride in zip(index.shape[1:], index.stride()[1:], strict=True)
        )
    )


def _wrapped(index: Node, rows: Any) -> Node:
    """Inserts the index with negative values counted from the end. Bad ones stay as they are."""
    shifted = insert(aten.add.Tensor, index, rows)
    signs = insert(aten.lt.Scalar, index, 0), insert(aten.ge.Scalar, shifted, 0)
    return insert(aten.where.self, insert(aten.bitwise_and.Tensor, *signs), shifted, index)


def drop_zero_targets(graph: Graph) -> None:
    for node in list(graph.nodes):
        if (scatter := _as_scatter(node)) is None or (rows := zero_rows(node.args[0])) is None:
            continue
        result = value_of(node)
        # Only on CUDA: the CPU has no launch to save, and going through ATen keeps its errors.
        if not (result.is_cuda and is_served(result) and _moves_whole_rows(node, scatter)):
            continue
        with graph.inserting_before(node):
            index = first_column(scatter.keys)
            if node.target is aten.index_put.default and _NEVER_NEGATIVE not in node.meta:
                index = _wrapped(index, rows)
            name = node.target.overloadpacket.__name__
            arguments = rows, index, scatter.src, name, scatter.reduce, scatter.include_self
            replace(node, SCATTER_ONTO_ZEROS, arguments)
