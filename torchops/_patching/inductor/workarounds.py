"""Steers graphs around faults of Inductor's own passes."""

from typing import Any

import torch
from torch._inductor.fx_passes import reinplace
from torch.fx import Graph, Node

aten = torch.ops.aten


def hide_randperm_from_patterns(graph: Graph) -> None:
    """Spells ``randperm`` as its other overload, which draws the same numbers.

    Inductor's pattern for ``x[randperm(n)[:k]]`` also matches without the slice, and then raises.
    """
    for node in graph.find_nodes(op="call_function", target=aten.randperm.default):
        node.target = aten.randperm.generator
        node.update_kwarg("generator", None)


def _descendants(node: Node) -> set[Node]:
    found, waiting = {node}, [node]
    while waiting:
        new = waiting.pop().users.keys() - found
        found |= new
        waiting += new
    return found


def may_read_own_writes(scatter: Node, called: str) -> bool:
    """Whether the graph's final copy into an input could go wrong if `scatter` wrote it in place.

    Inductor fuses that copy with what computes its source, without seeing that both then use the
    same memory. Only further scatters are safe between the two: those that are calls, which have
    `called` in their metadata, and those whose other arguments do not come from the input.
    """
    target: Any = scatter.args[0]
    copies = [u for u in target.users if u.target is aten.copy_.default and u.args[0] is target]
    if not copies:
        return False
    link: Any = copies[0].args[1]
    tainted = set() if link is scatter else _descendants(scatter)
    while link in tainted and link is not scatter:
        if link.target not in reinplace.inplaceable_ops:
            return True
        others: list[Node] = []
        torch.fx.map_arg((link.args[1:], link.kwargs), others.append)
        if called not in link.meta and not tainted.isdisjoint(others):
            return True
        link = link.args[0]
    return False
