"""Spares a scatter into zeros the launch that would fill them, and the reading of them."""

from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from .graph_nodes import first_column, is_served, replace, value_of, zero_rows

aten = torch.ops.aten

SCATTER_ONTO_ZEROS = torch.ops.detops._scatter_onto_zeros.default

_SIDE = "partitioner_tag"
_ROW_SCATTERS = (aten.index_add.default, aten.scatter_add.default, aten.scatter_reduce.two)


def keep_zeros_in_backward(joint_graph: Graph) -> None:
    """Keeps the partitioner from saving the forward pass's zeros for a backward scatter.

    It merges equal nodes, and cannot recompute what a call needs in memory. So the backward pass's
    zeros are spelled differently.
    """
    for node in joint_graph.nodes:
        if node.target not in (*_ROW_SCATTERS, aten.index_put.default):
            continue
        if node.meta.get(_SIDE) == "is_backward" and zero_rows(node.args[0]) is not None:
            with joint_graph.inserting_before(node):
                zeros = joint_graph.node_copy(node.args[0])
            zeros.update_kwarg("pin_memory", None)
            zeros.meta[_SIDE] = "is_backward"
            node.update_arg(0, zeros)


def _moves_whole_rows(scatter: Node) -> bool:
    target, _, index, src = (value_of(argument) for argument in scatter.args[:4])
    if src.dim() == 0 or index.device != src.device or src.dtype != target.dtype:
        return False
    if scatter.args[1] not in (0, -target.dim()):
        return False
    if not statically_known_true(sym_eq(tuple(src.shape[1:]), tuple(target.shape[1:]))):
        return False
    if scatter.target is aten.index_add.default:
        return bool(index.dim() == 1 and scatter.kwargs.get("alpha", 1) == 1)
    return statically_known_true(sym_eq(tuple(index.shape), tuple(src.shape))) and all(
        statically_known_true(size == 1)
        or (statically_known_true(stride == 0) and statically_known_true(size > 0))
        for size, stride in zip(index.shape[1:], index.stride()[1:], strict=True)
    )


def drop_zero_targets(graph: Graph) -> None:
    for node in list(graph.nodes):
        if node.target not in _ROW_SCATTERS:
            continue
        args: Any = node.args
        rows, result = zero_rows(args[0]), value_of(node)
        # The CPU has no launch to save, and through ATen it keeps PyTorch's errors.
        if rows is None or not (result.is_cuda and is_served(result) and _moves_whole_rows(node)):
            continue
        name = node.target.overloadpacket.__name__
        reduce = args[4] if node.target is aten.scatter_reduce.two else "sum"
        include_self = node.kwargs.get("include_self", True)
        with graph.inserting_before(node):
            index = first_column(args[2])
            replace(node, SCATTER_ONTO_ZEROS, (rows, index, args[3], name, reduce, include_self))
