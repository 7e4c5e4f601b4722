"""What torchops/_patching/inductor expects of Inductor, checked without compiling anything."""

import dataclasses
import inspect
import pkgutil

import pytest
import torch

import torchops


def inductor(name):
    return pkgutil.resolve_name(f"torch._inductor.{name}")


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("compile_fx:compile_fx", {"inner_compile", "config_patches", "decompositions"}),
        ("lowering:fallback_handler", {"add_to_fallback_set"}),
        ("ir:FallbackKernel.codegen", {"wrapper"}),
        ("ir:FallbackKernel.create", {"kernel"}),
        ("ir:ExternKernel.realize_input", {"x"}),
        ("ir:ExternKernel.require_contiguous", {"x"}),
        ("ir:TensorBox.create", {"data"}),
        ("graph:GraphLowering.__init__", {"cpp_wrapper", "fx_wrapper"}),
        ("graph:GraphLowering.mark_buffer_mutated", {"name"}),
        ("fx_utils:get_node_storage", {"node"}),
        ("custom_graph_pass:get_hash_for_files", {"paths"}),
        ("custom_graph_pass:CustomGraphPass.uuid", {"self"}),
        ("decomposition:select_decomp_table", set()),
    ],
)
def test_a_function_takes_the_arguments_that_we_pass(name, parameters):
    assert parameters <= set(inspect.signature(inductor(name)).parameters)


@pytest.mark.parametrize(
    "name",
    [
        "deterministic",
        "joint_custom_pre_pass",
        "joint_custom_post_pass",
        "post_grad_custom_post_pass",
    ],
)
def test_a_setting_exists(name):
    assert hasattr(inductor("config"), name)


def test_the_tables_that_we_extend_are_keyed_by_overload():
    assert torch.ops.aten.sum.dim_IntList in inductor("lowering:lowerings")
    rule = inductor("fx_passes.reinplace:inplaceable_ops")[torch.ops.aten.index_put.default]
    assert [field.name for field in dataclasses.fields(rule)][2] == "extra_check"


@pytest.mark.parametrize(
    ("module", "text"),
    [
        ("ir", "skip_size_stride_alignment_checks"),
        ("ir", "self.python_kernel_name"),
        ("codegen.wrapper", "self.parent_wrapper"),
        ("codegen.wrapper", "add_import_once"),
        ("lowering", "torch.are_deterministic_algorithms_enabled()"),
    ],
)
def test_inductor_still_reads_what_we_set_or_look_for(module, text):
    found = text in inspect.getsource(inductor(module))
    assert found, f"torch._inductor.{module} no longer has {text}"


def test_the_layout_test_of_the_in_place_rule():
    is_dense = torch._prims_common.is_non_overlapping_and_dense_or_false
    assert is_dense(torch.empty(2, 3).t())
    assert not is_dense(torch.empty(3).expand(2, 3))


def test_torch_compile_looks_up_the_entry_point_that_we_wrap(monkeypatch):
    from torchops._patching.inductor import lowering

    graphs = []

    def compile_exactly(stock, graph, *args, **kwargs):
        graphs.append(graph)
        return graph.forward

    monkeypatch.setattr(lowering, "compile_exactly", compile_exactly)
    with torchops.patch():
        torch.compile(lambda x: x + 1)(torch.ones(2))
    assert len(graphs) == 1
