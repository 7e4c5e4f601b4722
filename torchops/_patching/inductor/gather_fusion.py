"""Fuses message passing, ``out[index] += weights[:, None] * table[rows]``, into one operator.

Inductor never stores the messages when it generates the scatter itself. A call of torchops would
need them all in memory, which for a large graph costs more than the sum.
"""

from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from .graph_nodes import first_column, is_served, replace, value_of, written_as, zero_rows

aten = torch.ops.aten

GATHER_ADD = torch.ops.detops._gather_add.default

# Grouping moves about this much for each update, so narrower rows save nothing.
MIN_ROW_BYTES = 64


class _RowIndex(NamedTuple):
    node: Node  # one value for each row of the messages
    wraps: bool  # whether negative values count from the end


def _is_column(node: Any, matrix: torch.Tensor) -> bool:
    value = value_of(node)
    return isinstance(value, torch.Tensor) and statically_known_true(
        sym_eq(tuple(value.shape), (matrix.shape[0], 1))
    )


def _row_index(node: Node, messages: torch.Tensor) -> _RowIndex | None:
    """The index of a gather or scatter, if it selects whole rows of a matrix."""
    args: Any = node.args
    index: Any
    table = value_of(args[0])
    if table.dim() != 2 or not statically_known_true(table.shape[1] == messages.shape[1]):
        return None
    if node.target in (aten.index.Tensor, aten.index_put.default):
        index = args[1][0] if len(args[1]) == 1 else None
        wraps = written_as(node) is not aten.index_select
    elif args[1] in (0, -2):
        index, wraps = args[2], False
    else:
        return None
    value = value_of(index)
    if value is None or value.is_floating_point() or value.itemsize < 4:
        return None
    if value.device != table.device or not statically_known_true(
        sym_eq(tuple(value.shape), tuple(messages.shape)[: value.dim()])
    ):
        return None
    if node.target in (aten.gather.default, aten.scatter_add.default):
        expands = index.target is aten.expand.default and _is_column(index.args[0], messages)
        return _RowIndex(index.args[0], wraps) if expands else None
    return _RowIndex(index, wraps) if value.dim() == 1 else None


def _messages_of(node: Node) -> Any:
    if node.target in (aten.scatter_add.default, aten.index_add.default):
        return node.args[3] if node.kwargs.get("alpha", 1) == 1 else None
    accumulates = node.target is aten.index_put.default and node.args[3:] == (True,)
    return node.args[2] if accumulates else None


def _has_wide_rows(messages: torch.Tensor) -> bool:
    width: Any = messages.shape[1]
    hint = width if isinstance(width, int) else width.node.hint  # None if it depends on data
    return hint is None or hint * messages.itemsize >= MIN_ROW_BYTES


def _fused_arguments(scatter: Node) -> tuple[Any, ...] | None:
    node = _messages_of(scatter)
    messages = value_of(node)
    if messages is None or messages.dim() != 2 or not is_served(messages):
        return None
    if len(node.users) > 1 or not _has_wide_rows(messages):
        return None
    target: Any = scatter.args[0]
    if any(user.target is aten.copy_.default for user in target.users):
        return None  # An input that is updated in place may be far larger than the messages.
    gather, weights = node, None
    if node.target is aten.expand.default:  # index_add's gradient expands to the same shape
        gather = node.args[0]
        if not statically_known_true(sym_eq(tuple(value_of(gather).shape), tuple(messages.shape))):
            return None
    elif node.target is aten.mul.Tensor:
        gather, weights = node.args[::-1] if _is_column(node.args[0], messages) else node.args
        if not _is_column(weights, messages) or value_of(weights).dtype != messages.dtype:
            return None
    if getattr(gather, "target", None) not in (aten.index.Tensor, aten.gather.default):
        return None
    index, rows = _row_index(scatter, messages), _row_index(gather, messages)
    if index is None or rows is None or value_of(gather).dtype != messages.dtype:
        return None
    zeros = zero_rows(target)
    return (
        *((target, 0) if zeros is None else (None, zeros)),
        first_column(index.node),
        index.wraps,
        gather.args[0],
        first_column(rows.node),
        rows.wraps,
        weights and first_column(weights),
    )


def fuse_gathers(graph: Graph) -> None:
    for node in list(graph.nodes):
        with graph.inserting_before(node):
            if (arguments := _fused_arguments(node)) is not None:
                messages = _messages_of(node)
                replace(node, GATHER_ADD, arguments)
                graph.erase_node(messages)
