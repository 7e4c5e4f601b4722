"""The behaviour that csrc/ops/compat expects of PyTorch. Each test begins with its file's name.

A changed signature stops the build; these catch a change of meaning.
"""

import warnings

import pytest
import torch
from torch.autograd import forward_ad

import torchops
from torchops import _C

detops = torch.ops.detops


@pytest.fixture
def scatter(device):
    """(self, dim, index, src), whose scatter_add is [2, 4]."""
    index, src = torch.tensor([1, 0, 1], device=device), torch.tensor([1.0, 2, 3], device=device)
    return torch.zeros(2, device=device), 0, index, src


def test_autograd_node_runs_backward_and_frees_what_it_saved(scatter):
    src = scatter[3].requires_grad_()
    result = torchops.scatter_add(*scatter)
    result.backward(src.new_tensor([5, 7]))
    assert src.grad.tolist() == [7, 5, 7]
    with pytest.raises(RuntimeError, match="second time"):
        result.sum().backward()


def test_autograd_tangents_are_at_level_zero(scatter):
    *first, src = scatter
    with forward_ad.dual_level():
        result = torchops.scatter_add(*first, forward_ad.make_dual(src, 2 * src))
        assert forward_ad.unpack_dual(result).tangent.tolist() == [4, 8]


def test_autograd_sees_and_guards_a_write_in_place(scatter):
    target = scatter[0]
    detops.scatter_add_(*scatter)
    assert target._version == 1
    target.requires_grad_()
    with pytest.raises(RuntimeError, match="leaf Variable"):
        detops.scatter_add_(*scatter)


def test_autograd_node_is_traced_by_compiled_autograd(scatter):
    src = scatter[3].requires_grad_()
    result = torchops.scatter_add(*scatter)
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        result.backward(src.new_tensor([5, 7]))
    assert src.grad.tolist() == [7, 5, 7]


def test_vmap_unwraps_the_innermost_level(scatter):
    *first, src = scatter
    batch = src.view(3, 1, 1) * src.new_tensor([[1, 2], [3, 4]])
    inner = torch.vmap(lambda terms: torchops.scatter_add(*first, terms), in_dims=1)
    assert torch.vmap(inner, in_dims=1)(batch).tolist() == [[[2, 4], [4, 8]], [[6, 12], [8, 16]]]


def test_functionalize_writes_through_a_view(scatter):
    def write_row(table, index, src):
        table = table.clone()
        detops.scatter_add_(table[1], 0, index, src)
        return table

    result = torch.func.functionalize(write_row)(scatter[0].repeat(2, 1), *scatter[2:])
    assert result.tolist() == [[0, 0], [2, 4]]


def test_empty_gives_an_ordinary_tensor(scatter):
    result, ordinary = torchops.scatter_add(*scatter), torch.empty_like(scatter[0])
    assert torch._C._dispatch_keys(result) == torch._C._dispatch_keys(ordinary)
    assert (result.device, result.untyped_storage().resizable()) == (ordinary.device, True)


def test_generator_key_tells_a_fresh_generator_from_a_used_one(device):
    generator = torch.Generator(device).manual_seed(7)
    first, second = (torchops.randperm(99, generator=generator, device=device) for _ in range(2))
    assert first.tolist() == torchops.Permutation(99, 7)[:].tolist() != second.tolist()


def test_python_call_declines_subclasses_and_function_modes(scatter, device):
    class Subclass(torch.Tensor):
        pass

    assert _C.scatter_add(*scatter).tolist() == [2, 4]
    assert _C.scatter_add(scatter[0].as_subclass(Subclass), *scatter[1:]) is NotImplemented
    with torch.device(device):
        assert _C.scatter_add(*scatter) is NotImplemented


def test_python_call_reads_generators_dtypes_and_devices(device):
    drawn = _C.randperm(
        9, torch.Generator(device).manual_seed(7), torch.int16, torch.device(device)
    )
    assert (drawn.dtype, drawn.device.type) == (torch.int16, device)
    assert drawn.tolist() == torchops.Permutation(9, 7)[:].tolist()


def test_interpose_is_silent_and_keeps_the_displaced_kernel(device):
    sparse = torch.eye(2, device=device).to_sparse()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        with torchops.patch() as patch:
            assert sparse.sum(0).to_dense().tolist() == [1, 1]
    assert patch.passed == {f"sum (Sparse{device.upper()} tensor)": 1}


def test_structured_checks_raise_pytorchs_own_error(scatter):
    def message():
        with pytest.raises(RuntimeError) as error:
            torch.scatter_add(*scatter[:3], scatter[3].double())
        return str(error.value)

    stock = message()
    with torchops.patch():
        assert message() == stock


def test_out_tensor_is_resized_with_pytorchs_warning(scatter):
    out = scatter[0].new_empty(5)
    with torchops.patch() as patch, pytest.warns(UserWarning, match="was resized"):
        torch.scatter_add(*scatter, out=out)
    assert (out.tolist(), patch.served) == ([2, 4], {"scatter_add": 1})
