"""Calls that stock PyTorch runs, or refuses cleanly, and that an override could get wrong."""

import contextlib

import numpy
import pytest
import torch
from exact import assert_same_bytes
from optional_parts import needs_torchscript

import torchops

pytestmark = pytest.mark.filterwarnings("ignore:.*(beta|deprecated)")


@pytest.fixture(autouse=True)
def patched():
    with torchops.patch(strict=True):
        yield


def bools_of(bytes_, device):
    """As from Pillow's mode "1", whose true byte is 255."""
    return torch.as_tensor(bytes_, dtype=torch.uint8, device=device).view(torch.bool)


@pytest.mark.parametrize("updates", [40, 70_000])
@pytest.mark.parametrize("reduce", ["sum", "mean", "prod", "amax", "amin", "set"])
def test_any_nonzero_byte_is_true_in_a_scatter(device, reduce, updates):
    # Pairs of these have a sum, a product or an `and` of zero.
    choices = torch.tensor([0, 1, 2, 16, 128, 255], dtype=torch.uint8)
    start, src = (choices[torch.randint(6, (n,))] for n in (updates // 2, updates))
    index = torch.randint(len(start), (updates,))
    expected = torchops.det_scatter(start != 0, 0, index, src != 0, reduce)
    start, src = bools_of(start, device), bools_of(src, device)
    result = torchops.det_scatter(start, 0, index.to(device), src, reduce)
    assert torch.equal(result.view(torch.uint8).cpu() != 0, expected)


def test_any_nonzero_byte_is_true_in_masks_and_weights(device):
    mask = bools_of([255, 0, 2, 128], device)
    index = torch.tensor([0, 0, 0, 1], device=device)
    x = torch.zeros(4, device=device)
    x[mask] = 5.0
    x[mask] += torch.tensor([1.0, 2.0, 3.0], device=device)
    assert x.tolist() == [6, 0, 7, 8]
    assert torch.bincount(index, mask).tolist() == [2, 1]
    for alpha, expected in [(True, [1, 1]), (False, [0, 0])]:
        result = mask.new_zeros(2).index_add(0, index, mask, alpha=alpha)
        assert result.int().tolist() == expected


def test_true_bytes_tie_for_a_position(device):
    from torchops.torch_scatter import scatter_max, scatter_min

    index = torch.zeros(3, dtype=torch.long, device=device)
    assert scatter_max(bools_of([0, 1, 255], device), index)[1].tolist() == [1]
    assert scatter_min(bools_of([255, 1, 2], device), index)[1].tolist() == [0]


@pytest.mark.parametrize(
    ("dtype", "value"),
    [(torch.int8, 300), (torch.int32, 1e10), (torch.float16, 1e10), (torch.float32, 1j)],
)
def test_a_masked_assignment_refuses_what_the_type_cannot_hold(device, dtype, value):
    x = torch.zeros(3, dtype=dtype, device=device)
    mask = torch.tensor([True, False, True], device=device)
    with pytest.raises(RuntimeError, match="without overflow"):
        x[mask] = torch.tensor(value)
    with pytest.raises(RuntimeError, match="without overflow"):
        torchops.index_put(x, (mask,), torch.tensor(value))
    with pytest.raises(RuntimeError, match=r"without overflow|dtype"):
        x[mask] = torch.tensor(value, device=device)
    assert x.tolist() == [0, 0, 0]
    x[mask] = torch.tensor(100)
    assert x.tolist() == [100, 0, 100]


SCATTERS = {
    "scatter": lambda x, *arguments: x.scatter(*arguments),
    "scatter_": lambda x, *arguments: x.scatter_(*arguments),
    "scatter_add": lambda x, *arguments: x.scatter_add(*arguments),
    "scatter_add_": lambda x, *arguments: x.scatter_add_(*arguments),
    "amax": lambda x, *arguments: x.scatter_reduce(*arguments, "amax"),
    "amax_": lambda x, *arguments: x.scatter_reduce_(*arguments, "amax"),
    "mean": lambda x, *arguments: x.scatter_reduce(*arguments, "mean", include_self=False),
    "prod": lambda x, *arguments: x.scatter_reduce(*arguments, "prod", include_self=False),
    "det_scatter": lambda x, *arguments: torchops.det_scatter(x, *arguments, "amax"),
}


@pytest.mark.parametrize("name", SCATTERS)
@pytest.mark.parametrize(
    ("index", "expected"),
    [([0], [1, 0]), ([], [0, 0]), ([[0], [1]], [[1, 0], [1, 0], [0, 0]]), ([[]], [[0, 0]])],
)
def test_src_beyond_the_index_has_no_gradient(device, name, index, expected):
    index = torch.tensor(index, dtype=torch.long, device=device)
    expected = torch.tensor(expected, dtype=torch.float32, device=device)
    src = torch.ones_like(expected, requires_grad=True)

    def total(src):
        return SCATTERS[name](torch.zeros_like(expected), 0, index, src).sum()

    total(src).backward()
    assert_same_bytes(src.grad, expected)
    assert_same_bytes(torch.func.grad(total)(src.detach()), expected)


@pytest.mark.slow
def test_src_beyond_the_index_has_no_gradient_when_compiled(device):
    def total(index, src):
        return torch.zeros_like(src).scatter_reduce(0, index, src, "amax").sum()

    src = torch.ones(3, device=device, requires_grad=True)
    compiled = torch.compile(total, backend="aot_eager", dynamic=True, fullgraph=True)
    compiled(torch.arange(2, device=device), src).backward()
    assert src.grad.tolist() == [1, 1, 0]


def test_torchscript_assigns_under_a_mask_and_an_index(device):
    script = torch.jit.CompilationUnit("""
def assign(x, mask, index):
    x[mask] = 0.
    x[index] = 7.
    x[index] += 1.
    return x
""")
    x = torch.ones(3, device=device)
    mask, index = torch.tensor([True, False, False], device=device), torch.tensor([2])
    assert script.assign(x, mask, index.to(device)).tolist() == [0, 1, 8]


@pytest.mark.parametrize("flag", [True, False])
def test_a_0d_mask_beside_an_index_is_ignored(device, flag):
    mask, index = torch.tensor(flag, device=device), torch.tensor([1], device=device)
    for indices in [(mask, index), (index, mask)]:
        x = torch.zeros(2, 2, device=device)
        x.index_put_(indices, torch.tensor([1.0, 2.0], device=device))
        assert x.tolist() == [[0, 0], [1, 2]]


@pytest.mark.cuda
@pytest.mark.parametrize("target", ["cpu", "cuda"])
@pytest.mark.parametrize("index_device", ["cpu", "cuda"])
@pytest.mark.parametrize("value_device", ["cpu", "cuda"])
@pytest.mark.parametrize("index", [[0, 2], [True, False, True]])
@pytest.mark.parametrize("accumulate", [False, True])
def test_indices_and_a_0d_value_may_be_on_either_device(
    target, index_device, value_device, index, accumulate
):
    x = torch.zeros(3, device=target)
    indices = (torch.tensor(index, device=index_device),)
    value = torch.tensor(1.0, device=value_device)
    assert torchops.index_put(x, indices, value, accumulate).tolist() == [1, 0, 1]
    assert x.index_put_(indices, value, accumulate).tolist() == [1, 0, 1]


FREED_CALLS = {
    "index_add_": lambda x, i, y: x.index_add_(0, i, y),
    "scatter_": lambda x, i, y: x.scatter_(0, i[:, None].expand_as(y), y),
    "index_put_": lambda x, i, y: x.index_put_((i,), y),
    "put_": lambda x, i, y: x.put_(i, y[:, 0]),
    "sum": lambda x, i, y: (x.sum(0), i.sum(), y.argmax(1)),
    "embedding_bag": lambda x, i, y: torch.embedding_bag(x, i, i[:1], False, 0, False, y[:, 0]),
    "det_scatter": lambda x, i, y: torchops.det_scatter(x, 0, i[:, None].expand_as(y), y),
    "index_add": lambda x, i, y: torchops.index_add(x, 0, i, y, alpha=2),
    "index_put": lambda x, i, y: torchops.index_put(x, (i,), y),
    "reduce_axis": lambda *tensors: [torchops.reduce_axis(t, 0, "sum") for t in tensors],
    "argreduce": lambda *tensors: [torchops.argreduce(t, 0, "max") for t in tensors],
}


@pytest.mark.parametrize("name", FREED_CALLS)
@pytest.mark.parametrize("freed", range(3))
@pytest.mark.parametrize("bytes_left", [0, 8])
def test_freed_storage_is_refused(device, name, freed, bytes_left):
    tensors = [torch.ones(3, 2), torch.zeros(4, dtype=torch.long), torch.ones(4, 2)]
    tensors = [tensor.to(device) for tensor in tensors]
    FREED_CALLS[name](*tensors)
    tensors[freed].untyped_storage().resize_(bytes_left)
    # Making a view of such a tensor may fail first.
    with pytest.raises(RuntimeError, match=r"data is not allocated|out of bounds for storage"):
        FREED_CALLS[name](*tensors)


def test_freed_values_of_a_sparse_matrix_are_refused(device):
    for matrix in (torch.eye(3).to_sparse(), torch.eye(3).to_sparse_csr()):
        matrix = matrix.to(device)
        matrix.values().untyped_storage().resize_(0)
        with pytest.raises(RuntimeError, match=r"data is not allocated|out of bounds for storage"):
            matrix @ torch.ones(3, 2, device=device)


INTERNAL_CALLS = [
    lambda ops, x, i: ops._rescale(x, i, 1.0),
    lambda ops, x, i: ops._rescale(x, x, 1.0),
    lambda ops, x, i: ops._rescale(i, None, 2.0),
    lambda ops, x, i: ops._scatter(x, 0, i, x, "sum", True, "name"),
    lambda ops, x, i: ops._index_put_gradient(x, [i], [9, 9], True),
    lambda ops, x, i: ops._index_put_gradient(x, [i], [-1], True),
    lambda ops, x, i: ops._index_put_gradient(x, [i, i, i], [4], False),
    lambda ops, x, i: ops._index_put_at(x, [0, 1], [i], x, False),
    lambda ops, x, i: ops._index_put_at(x, [-1], [i], x, False),
    lambda ops, x, i: ops._index_put_at(x, [2**40], [i], x, False),
    lambda ops, x, i: ops._scatter_onto_zeros(3, i, x, "index_add", "sum", True),
    lambda ops, x, i: ops._scatter_onto_zeros(-1, i[:3], x, "index_add", "sum", True),
    lambda ops, x, i: ops._gather_add(None, 3, i, False, x, i[:3], False, None),
    lambda ops, x, i: ops._gather_add(None, -1, i, False, x, i, False, None),
    lambda ops, x, i: ops._gather_add(x.T, 3, i, False, x, i, False, None),
    lambda ops, x, i: ops._gather_add(None, 3, i, False, x, i, False, x[0]),
    lambda ops, x, i: ops._scatter_winners(x, 0, i, x, True, True, "name"),
]


@pytest.mark.parametrize("call", INTERNAL_CALLS)
def test_internal_operators_check_their_arguments(device, call):
    x, index = torch.ones(3, 2, device=device), torch.zeros(4, dtype=torch.long, device=device)
    with pytest.raises((RuntimeError, IndexError)) as raised:
        call(torch.ops.detops, x, index)
    assert "INTERNAL ASSERT" not in str(raised.value)
    assert "Declaration" not in str(raised.value), "the test does not match the schema"


@pytest.mark.parametrize("alpha", [numpy.float32(2), numpy.float16(2), numpy.int64(2)])
def test_numpy_scalars_are_numbers(device, alpha):
    x, index = torch.zeros(2, device=device), torch.tensor([1], device=device)
    result = torchops.index_add(x, numpy.int64(0), index, x[:1] + 3, alpha=alpha)
    assert result.tolist() == [0, 6]


@needs_torchscript
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize(
    "function",
    [
        lambda x, i, y: torchops.index_put(x, (None, i), y, accumulate=True),
        lambda x, i, y: torchops.index_put(x, (i, i), y[0]),
        lambda x, i, y: torchops.index_add(x, 1, i, y, alpha=2),
        lambda x, i, y: torchops.index_reduce(x, 1, i, y, "mean"),
        lambda x, i, y: torchops.scatter_add(x, 1, i.expand_as(y), y),
        lambda x, i, y: torchops.det_scatter(x, 1, i.expand_as(y), y, "amax"),
    ],
)
def test_a_trace_follows_new_inputs(device, function):
    def inputs(index):
        tensors = (torch.randn(3, 3), torch.tensor(index), torch.randn(3, 2))
        return tuple(tensor.to(device) for tensor in tensors)

    traced, others = torch.jit.trace(function, inputs([0, 1])), inputs([2, 2])
    assert_same_bytes(traced(*others), function(*others))


@contextlib.contextmanager
def flushing_denormals():
    if not torch.set_flush_denormal(True):
        pytest.skip("this processor cannot flush denormals")
    try:
        yield
    finally:
        torch.set_flush_denormal(False)


def test_sparse_products_keep_subnormals_when_pytorch_flushes_them():
    tiny = torch.full((2, 2), 2.0**-140)
    matrix, ones = tiny.to_sparse_csr(), torch.ones(2, 2)

    def results():
        yield torch.addmm(tiny, matrix, ones, alpha=2, beta=4)
        yield torch.sparse.sampled_addmm(matrix, tiny, ones, beta=0).values()
        dense = ones.clone().requires_grad_()
        largest = torch.sparse.mm(matrix, dense, "amax")
        yield from (largest, *torch.autograd.grad(largest, dense, ones))

    with flushing_denormals():
        found = list(results())
    assert_same_bytes(found[0], tiny * 8)
    for result, expected in zip(found, results(), strict=True):
        assert_same_bytes(result, expected)
