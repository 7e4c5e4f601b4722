"""embedding_bag, segment_reduce and sparse tensors under the patch, against exact arithmetic."""

import contextlib
import itertools

import pytest
import torch
import torch.nn.functional as F
from exact import FLOATS, assert_same_bytes, exact_sum, make_data, tensor_of

import torchops

pytestmark = pytest.mark.filterwarnings("ignore:.*(beta|invariant)")

LAYOUTS = [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc]


@pytest.fixture
def patch():
    with torchops.patch(strict=True) as handle:
        yield handle


def exact_groups(terms, keys, groups, mean=False):
    """Row g is the exact sum or mean of the rows of `terms` whose key is g."""
    members = [terms[keys == group].T.tolist() for group in range(groups)]
    sums = [[exact_sum(c, terms.dtype, max(len(c), 1) if mean else 1) for c in m] for m in members]
    return tensor_of(sums, terms.dtype)


def exact_dots(a, b):
    return tensor_of([exact_sum(row, a.dtype) for row in (a * b).tolist()], a.dtype)


def small_integers(*shape, dtype=torch.float32):
    """PyTorch's own sums of these are exact, so it can be the reference."""
    return torch.randint(-4, 5, shape).to(dtype)


def with_gradients(function, *inputs):
    inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    result = function(*inputs)
    seed = (torch.arange(result.numel()) % 3 * 12).view(result.shape).to(result)
    return [t.to_dense() + 0 for t in (result, *torch.autograd.grad(result, inputs, seed))]


def assert_like_pytorch(function, *inputs):
    expected = with_gradients(function, *inputs)
    with torchops.patch(strict=True) as patch:
        for ours, stock in zip(with_gradients(function, *inputs), expected, strict=True):
            assert_same_bytes(ours, stock)
    assert patch.served


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("padding_idx", [None, 2])
@pytest.mark.parametrize("mode", ["sum", "weighted", "mean"])
def test_embedding_bag_is_exact(patch, device, dtype, padding_idx, mode):
    table, grad = make_data((6, 3), dtype, "cancelling"), make_data((4, 3), dtype, "cancelling")
    indices, offsets = torch.randint(6, (50,)), torch.tensor([0, 20, 20, 21])
    bag = torch.bucketize(torch.arange(50), offsets, right=True) - 1
    scale = torch.rand(50).to(dtype) / 16 if mode == "weighted" else torch.ones(50, dtype=dtype)
    kept = indices != (-1 if padding_idx is None else padding_idx)

    leaves = [t.detach().to(device).requires_grad_() for t in (table, scale)]
    result = F.embedding_bag(
        indices.to(device),
        leaves[0],
        offsets.to(device),
        mode="mean" if mode == "mean" else "sum",
        per_sample_weights=leaves[1] if mode == "weighted" else None,
        padding_idx=padding_idx,
    )
    result.backward(grad.to(device))

    terms = (table[indices] * scale[:, None])[kept]
    assert_same_bytes(result, exact_groups(terms, bag[kept], 4, mode == "mean"))
    if mode == "mean":
        sizes = torch.tensor([max((bag[kept] == b).sum(), 1) for b in range(4)])
        rows = zip(grad.tolist(), sizes.tolist(), strict=True)
        grad = tensor_of([[exact_sum([g], dtype, size) for g in row] for row, size in rows], dtype)
    terms = (grad[bag] * scale[:, None])[kept]
    assert_same_bytes(leaves[0].grad, exact_groups(terms, indices[kept], 6))
    if mode == "weighted":
        assert_same_bytes(leaves[1].grad, exact_dots(grad[bag], table[indices]).where(kept, 0))


@pytest.mark.parametrize("index_type", [torch.int32, torch.int64])
@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.unsanitized("initcheck", reason="PyTorch reads unwritten memory here")
def test_embedding_bag_settings(device, index_type, mode):
    table = (12 * torch.randperm(15).view(5, 3) - 60).float().to(device)
    indices = torch.tensor([1, 4, 1, 0, 0, 3, 0], dtype=index_type, device=device)
    offsets = torch.tensor([0, 2, 2, 3, 5, 7], dtype=index_type, device=device)
    for last, padding_idx, sparse in itertools.product([False, True], [None, 0], [False, True]):
        settings = {"include_last_offset": last, "padding_idx": padding_idx, "mode": mode}
        settings["sparse"] = sparse and mode != "max"
        assert_like_pytorch(lambda t, s=settings: F.embedding_bag(indices, t, offsets, **s), table)
    assert_like_pytorch(lambda t: F.embedding_bag(indices[:0], t, offsets[:1], mode=mode), table)


def test_embedding_bag_scales_each_row_by_its_own_frequency(patch, device):
    table = torch.zeros(4, 1, device=device, requires_grad=True)
    indices = torch.tensor([[2, 2, 2], [0, 3, 3]], device=device)
    F.embedding_bag(indices, table, mode="sum", scale_grad_by_freq=True).sum().backward()
    assert table.grad.tolist() == [[1], [0], [1], [1]]


def test_the_last_bag_runs_to_the_end(patch, device):
    table = torch.ones(3, 1, device=device, requires_grad=True)
    indices, offsets = torch.arange(3, device=device), torch.tensor([0, 1, 2], device=device)
    bags = F.embedding_bag(indices, table, offsets, mode="sum", include_last_offset=True)
    bags.sum().backward()
    assert (bags.tolist(), table.grad.tolist()) == ([[1], [2]], [[1]] * 3)


@pytest.mark.parametrize("mode", ["mean", "max"])
@pytest.mark.parametrize("padding_idx", [None, 0])
@pytest.mark.parametrize(
    ("indices", "offsets"),
    [([0, 3], [0, 1]), ([-1, 0], [0]), ([0, 1], [1]), ([0, 1], [0, 2, 1]), ([0, 1], [0, 9])],
)
def test_embedding_bag_refuses_bad_indices_and_offsets(
    patch, device, indices, offsets, padding_idx, mode
):
    indices, offsets = torch.tensor(indices, device=device), torch.tensor(offsets, device=device)
    with pytest.raises(RuntimeError if device == "cpu" else IndexError, match=r"(?i)index|offset"):
        F.embedding_bag(
            indices, torch.ones(3, 2, device=device), offsets, mode=mode, padding_idx=padding_idx
        )
        torchops.raise_pending_errors()
    if device == "cuda":  # One of the call's later kernels may have met the same fault.
        with contextlib.suppress(IndexError):
            torchops.raise_pending_errors()


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("reduce", ["sum", "mean"])
def test_segment_reduce_is_exact(patch, device, dtype, reduce):
    data, lengths = make_data((40, 2), dtype, "cancelling"), torch.tensor([25, 1, 14])
    expected = exact_groups(data, torch.repeat_interleave(lengths), 3, reduce == "mean")
    result = torch.segment_reduce(data.to(device), reduce, lengths=lengths.to(device))
    assert_same_bytes(result, expected)


@pytest.mark.parametrize("initial", [None, 0, 2])
@pytest.mark.parametrize("reduce", ["sum", "mean", "prod", "max", "min"])
def test_segment_reduce_settings(device, reduce, initial):
    data = (1 + torch.randperm(36).view(2, 6, 3)).float().to(device)
    offsets = torch.tensor([[0, 2, 2, 6], [1, 2, 4, 5]], device=device)
    for axis, values, bounds in [(1, data, offsets), (0, data[1], offsets[1].int())]:
        settings = {"offsets": bounds, "axis": axis, "initial": initial}
        expected = torch.segment_reduce(values, reduce, **settings)
        with torchops.patch(strict=True):
            result = torch.segment_reduce(values, reduce, **settings)
        torch.testing.assert_close(result, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", FLOATS)
def test_coalesce(patch, device, dtype):
    indices, values = torch.randint(3, (2, 90)), make_data((90, 2), dtype, "cancelling")
    keys = 3 * indices[0] + indices[1]
    result = torch.sparse_coo_tensor(indices, values, (3, 3, 2), device=device).coalesce()
    assert result.is_coalesced()
    assert_same_bytes(3 * result.indices()[0] + result.indices()[1], keys.unique())
    assert_same_bytes(result.values(), exact_groups(values, keys, 9)[keys.unique()])


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_sparse_products_are_exact(patch, device, dtype, layout):
    matrix = (torch.rand(20, 30) / 16 * (torch.rand(20, 30) < 0.5)).to(dtype)
    dense, grad = make_data((30, 3), dtype, "cancelling"), make_data((20, 3), dtype, "cancelling")
    rows, columns = matrix.nonzero().T
    values = matrix[rows, columns][:, None]
    expected = exact_groups(values * dense[columns], rows, 20)

    sparse, leaf = matrix.to(device).to_sparse(layout=layout), dense.to(device).requires_grad_()
    result = torch.sparse.mm(sparse, leaf)
    assert_same_bytes(result, expected)
    result.backward(grad.to(device))
    assert_same_bytes(leaf.grad, exact_groups(values * grad[rows], columns, 30))
    dense = leaf.detach()
    assert_same_bytes(torch.mm(sparse, dense, out=dense.new_empty(0)), expected)
    assert_same_bytes(dense.T @ sparse.t(), expected.T)
    assert_same_bytes(sparse @ dense[:, 0], expected[:, 0])


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
@pytest.mark.parametrize("layout", LAYOUTS[:2])
@pytest.mark.unsanitized("initcheck", reason="PyTorch reads unwritten memory here")
def test_sparse_addmm(device, layout, dtype):
    phase = 1 + 2j if dtype.is_complex else 1
    shapes = (4, 3), (4, 5), (5, 3)
    start, matrix, dense = (phase * small_integers(*s, dtype=dtype).to(device) for s in shapes)
    sparse = matrix.to_sparse(layout=layout)
    expected = torch.addmm(start[0], matrix, dense.conj(), beta=2, alpha=-3)
    with torchops.patch(strict=True):
        assert torch.addmm(start[0], sparse, dense.conj(), beta=2, alpha=-3).equal(expected)
        assert torch.addmm(start * torch.nan, sparse, dense, beta=0).equal(matrix @ dense)
        assert start.clone().addmm_(sparse, dense).equal(start + matrix @ dense)
    if not dtype.is_complex:
        assert_like_pytorch(torch.sparse.addmm, start, sparse, dense)


def test_sparse_addmm_casts_its_factors_and_keeps_the_shape_of_self(patch, device):
    start, matrix, dense = (torch.ones(s, device=device).long() for s in [(1, 2), (4, 3), (3, 2)])
    result = torch.addmm(start, matrix.to_sparse(), dense, beta=2.5, alpha=3.0)
    assert_same_bytes(result, torch.full((4, 2), 11))
    with pytest.raises(RuntimeError, match="in place"):
        start.addmm_(matrix.to_sparse(), dense)
    assert start.tolist() == [[1, 1]]


@pytest.mark.parametrize("reduce", ["sum", "mean", "amax", "amin"])
def test_sparse_mm_with_a_reduction(reduce):
    matrix = torch.tensor([[1.0, 0, -2], [0, 0, 0], [0, 4, 2]]).to_sparse_csr()
    dense = torch.tensor([[3.0, -5], [7, 11], [-13, 17]])
    assert_like_pytorch(lambda a, b: torch.sparse.mm(a, b, reduce), matrix, dense)


@pytest.mark.parametrize("rows", [7, 3_000_000])
@pytest.mark.parametrize("entries", [40, 2**19 + 1])
def test_a_coo_product_has_the_bits_of_index_add(patch, device, rows, entries):
    """On both sides of the limits for counting the rows, and for visiting only those that occur."""
    row, column = (torch.randint(size, (entries,), device=device) for size in (rows, 9))
    values, dense = torch.randn(entries, device=device), torch.randn(9, 2, device=device)
    matrix = torch.sparse_coo_tensor(torch.stack([row, column]), values, (rows, 9))
    expected = dense.new_zeros(rows, 2).index_add(0, row, values[:, None] * dense[column])
    assert_same_bytes(matrix @ dense, expected)


@pytest.mark.unsanitized("initcheck", reason="PyTorch reads unwritten memory here")
def test_other_sparse_products_go_to_pytorch(device):
    sparse = torch.eye(3, device=device).to_sparse_csr()
    with torchops.patch() as patch:
        assert (sparse @ sparse).to_dense().equal(sparse.to_dense())
    assert list(patch.passed) == ["sparse_mm (not one sparse and one dense factor)"]


def test_a_sparse_matrix_with_a_bad_column_is_refused(patch, device):
    parts = [0, 1], [5], [1.0]
    matrix = torch.sparse_csr_tensor(*parts, (1, 2), device=device, check_invariants=False)
    with pytest.raises(IndexError, match="index 5"):
        matrix @ torch.ones(2, 2, device=device)
        torchops.raise_pending_errors()
