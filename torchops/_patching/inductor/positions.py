"""What is known of an index that ``sort`` or ``topk`` made, such as a router's choice of experts.

A backward graph only sees such an index as an input, so these look at the joint graph.
"""

import operator
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from .graph_nodes import value_of

aten = torch.ops.aten

# For each operator, the place of `dim` among its arguments; sort.stable takes it by keyword.
_DIM_PLACES = {aten.sort.default: 1, aten.sort.stable: 1, aten.topk.default: 2}


def _ranking_of(index: Any) -> Any:
    """The sort or topk whose positions the node holds."""
    is_second = getattr(index, "target", None) is operator.getitem and index.args[1] == 1
    return index.args[0] if is_second and index.args[0].target in _DIM_PLACES else None


def is_never_negative(index: Any) -> bool:
    if index.target in (aten.div.Tensor_mode, aten.floor_divide.default):
        dividend, divisor = index.args
        return isinstance(divisor, int) and divisor > 0 and is_never_negative(dividend)
    return _ranking_of(index) is not None


def sets_distinct_slots(node: Node) -> bool:
    """Whether it is a scatter that sets each slot at most once, with no index out of range."""
    args: Any = node.args
    if node.target is aten.scatter.src:
        dim, index, src = args[1:]
    elif node.target is aten.index_put.default and len(args[1]) == 1:
        if any(args[3:]) or node.kwargs.get("accumulate") or value_of(node).dim() != 1:
            return False
        dim, index, src = 0, args[1][0], args[2]
    else:
        return False
    if (ranking := _ranking_of(index)) is None:
        return False
    ranked, result = value_of(ranking.args[0]), value_of(node)
    ranked_dim = (*ranking.args[_DIM_PLACES[ranking.target] :], ranking.kwargs.get("dim", -1))[0]
    return bool(
        ranked.dim() == result.dim() > 0
        and ranked.device == result.device
        and (dim - ranked_dim) % ranked.dim() == 0
        and statically_known_true(sym_eq(tuple(ranked.shape), tuple(result.shape)))
        # Fused, a source might reach its other users without being rounded first.
        and (len(src.users) == 1 or not (result.is_floating_point() or result.is_complex()))
    )
