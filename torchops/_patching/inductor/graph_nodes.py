"""What the passes over Inductor's graphs share."""

from typing import Any

import torch
from torch.fx import Node

from ... import _C

aten = torch.ops.aten

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def value_of(node: Any) -> Any:
    return node.meta.get("val") if isinstance(node, Node) else None


def written_as(node: Node) -> Any:
    """The operator that decomposed into the node. Passes copy its overload, but not the packet."""
    return getattr(node.meta.get("original_aten") or node.target, "overloadpacket", None)


def is_served(value: torch.Tensor) -> bool:
    """Whether the patch serves every call on such a tensor, so that the call may bypass ATen."""
    return value.dtype in _FLOATS and (value.is_cpu or (value.is_cuda and _C.with_cuda))


def zero_rows(node: Any) -> Any:
    """The length of its first dim, if the node makes a tensor of positive zeros."""
    is_zeros = node.target is aten.full.default and repr(node.args[1]) in ("0", "0.0")
    return node.args[0][0] if is_zeros and node.args[0] else None


def insert(op: Any, first: Node, *rest: Any) -> Node:
    """Inserts a call of an ATen operator, with the example value that Inductor needs."""
    node = first.graph.call_function(op, (first, *rest))
    node.meta["val"] = op(*torch.fx.map_arg(node.args, value_of))
    return node


def first_column(node: Node) -> Node:
    """Inserts ``node[:, 0, ..., 0]``, a view that costs nothing at run time."""
    while value_of(node).dim() > 1:
        node = insert(aten.select.int, node, 1, 0)
    return node


def replace(node: Node, op: Any, arguments: tuple[Any, ...]) -> None:
    """Inserts a call, whose result is contiguous, and gives it the node's users."""
    call = node.graph.call_function(op, arguments)
    call.meta["val"] = node.meta["val"]
    node.replace_all_uses_with(call)
    node.graph.erase_node(node)
