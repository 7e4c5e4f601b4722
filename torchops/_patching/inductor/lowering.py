"""Keeps Inductor from generating its own scatters and sums, which would bypass the overrides.

A post-grad pass marks the nodes whose result depends on an order. They are lowered to calls of
their ATen operator, which the dispatcher then hands to torchops; the most common go there directly.
"""

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch._inductor import config, custom_graph_pass, ir, lowering
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.fx_passes import reinplace
from torch._inductor.fx_utils import get_node_storage
from torch._inductor.virtualized import V
from torch.fx import Graph, Node

from ..hooks import extended, replaced
from . import (
    direct,
    gather_fusion,
    graph_nodes,
    kept_whole,
    positions,
    reused_indices,
    statistics,
    workarounds,
    zero_targets,
)

aten = torch.ops.aten

_MARK = "torchops_exact"
_DISTINCT = "torchops_distinct_slots"

# Each scatter with its in-place form, which saves a copy of the target where it is not used again.
_SCATTERS = {
    aten.scatter.src: aten.scatter_.src,
    aten.scatter.reduce: aten.scatter_.reduce,
    aten.scatter.value_reduce: aten.scatter_.value_reduce,
    aten.scatter_add.default: aten.scatter_add_.default,
    aten.scatter_reduce.two: aten.scatter_reduce_.two,
    aten.index_add.default: aten.index_add_.default,
    aten.index_reduce.default: aten.index_reduce_.default,
    aten.index_put.default: aten.index_put_.default,
    aten._unsafe_masked_index_put_accumulate.default: None,
}
_REDUCTIONS = {
    aten.sum.default,
    aten.sum.dim_IntList,
    aten.mean.default,
    aten.mean.dim,
    aten.max.dim,
    aten.min.dim,
    aten.var.correction,
    aten.var_mean.correction,
    aten.cumsum.default,
}
_WRITTEN_AS_REDUCTIONS = {
    aten.sum,
    aten.nansum,
    aten.mean,
    aten.max,
    aten.min,
    aten.var,
    aten.var_mean,
    aten.cumsum,
}
# Their decompositions round twice, or hide that the index selects whole rows.
_KEPT_WHOLE = {
    aten.index_add.default,
    aten.index_reduce.default,
    aten.embedding_dense_backward.default,
    *statistics.OPERATORS,
    *kept_whole.operators(),
}
_OWN_OPERATORS = {gather_fusion.GATHER_ADD, zero_targets.SCATTER_ONTO_ZEROS}
_SOURCES = tuple(sorted(map(str, Path(__file__).parent.glob("*.py"))))


def _has_mask(index_put: Node) -> bool:
    indices: Any = index_put.args[1]
    return any(i is not None and i.meta["val"].dtype in (torch.bool, torch.uint8) for i in indices)


def _depends_on_order(node: Node) -> bool:
    if _DISTINCT in node.meta:
        return False
    if node.target in _REDUCTIONS:
        # Those inside softmax, layer norms and losses stay fused. Integer sums are exact anyway.
        value = node.meta["val"]
        dtype = (value[0] if isinstance(value, tuple | list) else value).dtype
        return graph_nodes.written_as(node) in _WRITTEN_AS_REDUCTIONS and (
            dtype.is_floating_point or dtype.is_complex
        )
    if node.target in (aten.index_put.default, aten._unsafe_index_put.default):
        args: Any = node.args
        # Inductor turns a mask into `where` or leaves it to ATen, and both are right.
        sets_one_value = args[2].meta["val"].dim() == 0 and not (
            any(args[3:]) or node.kwargs.get("accumulate")
        )
        return not (sets_one_value or _has_mask(node))
    return node.target in _SCATTERS or node.target in _KEPT_WHOLE


def _mark_joint(graph: Graph) -> None:
    for node in graph.nodes:
        if positions.sets_distinct_slots(node):
            node.meta[_DISTINCT] = True
    reused_indices.mark_joint_graph(graph, _depends_on_order)
    zero_targets.prepare_joint_graph(graph)


def _mark(graph: Graph) -> None:
    for node in graph.nodes:
        if node.op == "call_function" and _depends_on_order(node):
            node.meta[_MARK] = True
            if node.target is aten._unsafe_index_put.default:
                node.target = aten.index_put.default
    gather_fusion.fuse_gathers(graph)
    zero_targets.drop_zero_targets(graph)
    reused_indices.clamp_marked(graph)


_PASSES = {
    "joint_custom_pre_pass": workarounds.hide_randperm_from_patterns,
    "joint_custom_post_pass": _mark_joint,
    "post_grad_custom_post_pass": _mark,
}


class _Pass(CustomGraphPass):
    """Runs after the user's passes, so that it also sees the nodes they add."""

    def __init__(self, users: list[Any], ours: Callable[[Graph], None]) -> None:
        self.users, self.ours = users, ours

    def __call__(self, graph: Graph) -> None:
        for each in (*self.users, self.ours):
            each(graph)

    def uuid(self) -> Any:
        theirs = [p.uuid() if isinstance(p, CustomGraphPass) else None for p in self.users]
        # A pass without a uuid turns Inductor's caches off, as it does without the patch.
        return (get_hash_for_files(_SOURCES), *kept_whole.names(), *theirs) if all(theirs) else None


def _as_list(passes: Any) -> list[Any]:
    return list(passes) if isinstance(passes, list | tuple) else [passes] if passes else []


def _after(users: list[Any], ours: Callable[[Graph], None]) -> Any:
    # Newer versions take a list, in which each of the user's passes is called in its own way.
    takes_a_list = hasattr(custom_graph_pass, "get_custom_graph_passes")
    return [*users, _Pass([], ours)] if takes_a_list else _Pass(users, ours)


class _DirectCall(ir.FallbackKernel):
    """A call of the function in `direct` that has its operator's name."""

    def codegen(self, wrapper: Any) -> None:
        op: Any = self.op_overload
        # Partitions and branches are functions in the module of the outermost graph.
        root = wrapper
        while hasattr(root, "parent_wrapper"):
            root = root.parent_wrapper
        root.add_import_once(f"import {direct.__name__} as torchops_direct")
        self.python_kernel_name = f"torchops_direct.{op.overloadpacket.__name__}"
        super().codegen(wrapper)


def _has_direct_call(op: Any, node: Node) -> bool:
    if V.graph.cpp_wrapper or V.graph.fx_wrapper:
        return False
    return op in _OWN_OPERATORS or (
        op.overloadpacket in (aten.sum, aten.mean)
        and all(graph_nodes.is_served(graph_nodes.value_of(n)) for n in (node, node.args[0]))
    )


def _call_directly(op: Any, *args: Any, **kwargs: Any) -> Any:
    result: Any = _DirectCall.create(op, *args, **kwargs)
    # Our results are new and contiguous; where Inductor expects that, no run need assert it.
    result.skip_size_stride_alignment_checks = result.get_layout().is_contiguous()
    return ir.TensorBox.create(result)


def _call_aten(op: Any, first: Any, *args: Any, **kwargs: Any) -> Any:
    call = lowering.fallback_handler(op, add_to_fallback_set=False)
    if op._schema.is_mutable:
        target = ir.TensorBox(ir.ExternKernel.realize_input(first))
        V.graph.mark_buffer_mutated(target.get_name())
        call(target, *args, **kwargs)
        return target
    if op in _SCATTERS:
        # For other layouts of `self`, PyTorch's fake and real kernels differ on the output's.
        first = ir.ExternKernel.require_contiguous(first)
    return call(first, *args, **kwargs)


def _in_any_order() -> contextlib.AbstractContextManager[Any]:
    """Hides the deterministic mode, in which Inductor leaves every scatter to ATen."""
    enabled, thread = torch.are_deterministic_algorithms_enabled, threading.get_ident()
    return replaced(
        torch,
        "are_deterministic_algorithms_enabled",
        lambda: threading.get_ident() != thread and enabled(),
    )


def _lowering_for(op: Any) -> Callable[..., Any]:
    stock = lowering.lowerings.get(op)

    def lower(*args: Any, **kwargs: Any) -> Any:
        node = V.graph.current_node
        if stock is not None and not (node.target is op and _MARK in node.meta):
            with _in_any_order() if _DISTINCT in node.meta else contextlib.nullcontext():
                return stock(*args, **kwargs)
        if node.target == op and _has_direct_call(op, node):
            return _call_directly(op, *args, **kwargs)
        return _call_aten(op, *args, **kwargs)

    return lower


def _in_place_rule(op: Any, form: Any) -> reinplace.InplaceableOp:
    stock = reinplace.inplaceable_ops.get(op)

    def allowed(node: Node) -> bool:
        target: Any = node.args[0]
        if workarounds.may_read_own_writes(node, called=_MARK):
            return False
        if _MARK not in node.meta:
            # Writing an intermediate under a mask, Inductor swaps its buffer for a new one, and an
            # earlier scatter in place would follow it there and run too late.
            swaps = op is aten.index_put.default and _has_mask(node) and target.op != "placeholder"
            return stock is not None and not swaps and stock.extra_check(node)
        # ATen refuses to write a tensor that overlaps itself or another argument.
        others: list[Node] = []
        torch.fx.map_arg((node.args[1:], node.kwargs), others.append)
        return torch._prims_common.is_non_overlapping_and_dense_or_false(
            target.meta["val"]
        ) and all(get_node_storage(other) != get_node_storage(target) for other in others)

    return reinplace.InplaceableOp(form, 0, allowed)


def _with_exact_lowerings(inner_compile: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(inner_compile)
    def compile_graph(*args: Any, **kwargs: Any) -> Any:
        in_place = {op: form for op, form in _SCATTERS.items() if form is not None}
        ops = {*_SCATTERS, *in_place.values(), *_REDUCTIONS, *_KEPT_WHOLE, *_OWN_OPERATORS}
        rules = {op: _in_place_rule(op, form) for op, form in in_place.items()}
        with (
            extended(lowering.lowerings, {op: _lowering_for(op) for op in ops}),
            extended(reinplace.inplaceable_ops, rules),
        ):
            return inner_compile(*args, **kwargs)

    return compile_graph


def compile_exactly(compile_fx: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call Inductor's ``compile_fx`` so that both graphs, forward and backward, use torchops."""
    if any(isinstance(p, _Pass) for p in _as_list(config.post_grad_custom_post_pass)):
        return compile_fx(*args, **kwargs)  # compile_fx calls itself again under our settings.
    call = inspect.signature(compile_fx).bind(*args, **kwargs)
    call.apply_defaults()
    given = call.arguments
    settings = given["config_patches"] or {}
    passes = {
        name: _after(_as_list(settings.get(name, getattr(config, name))), ours)
        for name, ours in _PASSES.items()
    }
    given["config_patches"] = {"deterministic": True, **settings, **passes}
    given["inner_compile"] = _with_exact_lowerings(given["inner_compile"])
    table = given["decompositions"]
    if table is None:
        with config.patch(settings):
            table = select_decomp_table()
    given["decompositions"] = {op: rule for op, rule in table.items() if op not in _KEPT_WHOLE}
    given["decompositions"] |= statistics.rules_for_other_norms(table)
    return compile_fx(*call.args, **call.kwargs)
