"""Every form of every dense operator that the patch covers, against exact arithmetic."""

import re

import pytest
import torch
import torch.nn.functional as F
from exact import FLOATS, assert_same_bytes, exact_sum, make_data, tensor_of

import torchops

pytestmark = pytest.mark.filterwarnings("ignore:.*(beta|deprecated)")

SLOTS, UPDATES = 5, 60


@pytest.fixture
def patch():
    with torchops.patch(strict=True) as handle:
        yield handle


def exact_scatter(start, index, src, mean=False):
    slots = [[first, *src[index == slot].tolist()] for slot, first in enumerate(start.tolist())]
    return tensor_of([exact_sum(s, src.dtype, len(s) if mean else 1) for s in slots], src.dtype)


def forms(name, self, *args, **kwargs):
    """The results of the function, the method, the in-place method and out=."""
    yield getattr(torch, name)(self, *args, **kwargs)
    yield getattr(self, name)(*args, **kwargs)
    target = self.clone()
    assert getattr(target, f"{name}_")(*args, **kwargs) is target
    yield target
    if name not in ("index_put", "put"):
        yield getattr(torch, name)(self, *args, **kwargs, out=self.new_empty(0))


@pytest.mark.parametrize("dtype", FLOATS)
def test_sums_and_means_into_slots(patch, device, dtype):
    start, src = make_data((SLOTS,), dtype), make_data((UPDATES,), dtype, "cancelling")
    index = torch.randint(SLOTS, (UPDATES,))
    sums, means = exact_scatter(start, index, src), exact_scatter(start, index, src, mean=True)
    start, index, src = start.to(device), index.to(device), src.to(device)
    for expected, results in [
        (sums, forms("scatter_add", start, 0, index, src)),
        (sums, forms("scatter", start, 0, index, src, reduce="add")),
        (sums, forms("scatter_reduce", start, 0, index, src, "sum")),
        (means, forms("scatter_reduce", start, 0, index, src, "mean")),
        (sums, forms("index_add", start, 0, index, src)),
        (means, forms("index_reduce", start, 0, index, src, "mean")),
        (sums, forms("index_put", start, (index - SLOTS,), src, accumulate=True)),
        (sums, forms("put", start, index - SLOTS, src, accumulate=True)),
    ]:
        for result in results:
            assert_same_bytes(result, expected)


def test_the_last_update_wins(patch, device):
    start, src = torch.zeros(2, device=device), torch.arange(5000.0, device=device)
    index = torch.zeros(5000, dtype=torch.long, device=device)
    for name, args in [
        ("scatter", (0, index, src)),
        ("index_copy", (0, index, src)),
        ("index_put", ((index,), src)),
        ("put", (index, src)),
    ]:
        assert all(result.tolist() == [4999, 0] for result in forms(name, start, *args))
        assert name in patch.served
    start[index] += src
    assert start.tolist() == [4999, 0]


def test_scatter_of_a_scalar(patch, device):
    start = torch.tensor([2.0**24, 3], device=device)
    index = torch.zeros(2, dtype=torch.long, device=device)
    for reduce, value, expected in [({}, 7, 7), ({"reduce": "add"}, 1, 2**24 + 2)]:
        for result in forms("scatter", start, 0, index, value, **reduce):
            assert result.tolist() == [expected, 3]
    assert start.scatter(0, index + 1, 2, reduce="multiply").tolist() == [2**24, 12]


def test_put_counts_in_logical_order(patch, device):
    x = torch.zeros(2, 3, device=device)
    x.T.put_(torch.tensor([1, -2], device=device), torch.tensor([5.0, 6.0], device=device))
    assert x.tolist() == [[0, 0, 6], [5, 0, 0]]


@pytest.mark.parametrize("dtype", FLOATS)
def test_reductions(patch, device, dtype):
    x = make_data((40, 3), dtype, "cancelling")
    columns, everything = x.T.tolist(), x.flatten().tolist()
    x = x.to(device)
    for reduce, per_column in [(torch.sum, 1), (torch.nansum, 1), (torch.mean, 40)]:
        expected = tensor_of([exact_sum(column, dtype, per_column) for column in columns], dtype)
        assert_same_bytes(reduce(x, 0), expected)
        assert_same_bytes(reduce(x, 0, True, out=x.new_empty(0)), expected[None])
        count = x.numel() if reduce is torch.mean else 1
        assert_same_bytes(reduce(x), tensor_of(exact_sum(everything, dtype, count), dtype))


def test_out_gives_a_sum_its_type(patch, device):
    x = torch.tensor([2.0**24, 1], device=device)
    for reduce in (torch.sum, torch.nansum):
        assert reduce(x, 0, out=x.new_empty((), dtype=torch.float64)).item() == 2**24 + 1


def test_mean_without_a_dim(patch, device):
    assert torch.ones(4, device=device).mean().item() == 1
    assert patch.served == {"mean": 1}


def test_extremes(patch, device):
    x = torch.tensor([[2.0, 9, 9], [9, 1, 1]], device=device)
    assert [t.tolist() for t in x.max(1)] == [[9, 9], [1, 0]]
    out = x.new_empty(0), x.new_empty(0, dtype=torch.long)
    torch.min(x, 1, keepdim=True, out=out)
    assert [t.tolist() for t in out] == [[[2], [1]], [[0], [1]]]
    assert (x.argmax().item(), x.T.argmin(keepdim=True).tolist()) == (1, [[3]])
    assert patch.served == {"max": 1, "min": 1, "argmax": 1, "argmin": 1}


@pytest.mark.parametrize(
    "write",
    [
        lambda x, index, out: torch.sum(x, 0, out=out),
        lambda x, index, out: torch.mean(x, 0, out=out),
        lambda x, index, out: torch.max(x, 0, out=(out, index.clone())),
        lambda x, index, out: torch.histc(x, 3, out=out),
        lambda x, index, out: torch.scatter_add(x[0], 0, index, x[1], out=out),
        lambda x, index, out: torch.index_add(x[0], 0, index, x[1], out=out),
    ],
)
def test_a_strided_out_changes_only_its_own_elements(device, write):
    x, index = torch.arange(6.0, device=device).view(2, 3), torch.tensor([2, 0, 2], device=device)
    expected, larger = torch.full((2, 3, 4), -7.0, device=device)
    write(x, index, contiguous := x.new_empty(3))
    expected[:, 1] = contiguous
    with torchops.patch(strict=True):
        write(x, index, larger[:, 1])
    assert_same_bytes(larger, expected)


@pytest.mark.parametrize(
    "read",
    [
        lambda table, index: table.gather(0, index[:, None]),
        lambda table, index: table.index_select(0, index),
        lambda table, index: table[index],
        lambda table, index: table.take(index),
        lambda table, index: table.repeat_interleave(index.bincount(minlength=SLOTS), dim=0),
        lambda table, index: F.embedding(index, table),
        lambda table, index: F.embedding(index, table, sparse=True),
    ],
)
def test_backward_passes(patch, device, read):
    index = torch.randint(SLOTS, (UPDATES,)).sort().values
    grad = make_data((UPDATES,), torch.float32, "cancelling")
    table = torch.zeros(SLOTS, 1, device=device, requires_grad=True)
    read(table, index.to(device)).flatten().backward(grad.to(device))
    total = table.grad.coalesce().to_dense() if table.grad.is_sparse else table.grad
    assert_same_bytes(total.flatten(), exact_scatter(torch.zeros(SLOTS), index, grad))


def test_embedding_backward_with_padding_and_frequencies(patch, device):
    table = torch.zeros(3, 1, device=device, requires_grad=True)
    index = torch.tensor([[1, 0], [1, 1]], device=device, dtype=torch.int32)
    rows = F.embedding(index, table, padding_idx=0, scale_grad_by_freq=True)
    rows.flatten().backward(torch.tensor([1e8, torch.nan, 3, -1e8], device=device))
    assert table.grad.tolist() == [[0], [1], [0]]


def test_bincount(patch, device):
    index = torch.tensor([1, 1, 1], dtype=torch.uint8, device=device)
    weights = torch.tensor([1e8, 1, -1e8], device=device)
    assert_same_bytes(index.bincount(weights, minlength=3), torch.tensor([0.0, 1, 0]))
    assert_same_bytes(index.bincount(weights.int()), torch.tensor([0.0, 1]).double())
    assert_same_bytes(index.bincount(), torch.tensor([0, 3]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("settings", [(7,), (10, 0, 1), (30, -0.3, 0.6), (1, 2, 3)])
def test_histc_puts_edges_in_the_same_bins(device, dtype, settings):
    x = (torch.arange(-100, 200, dtype=dtype) / 100).to(device)
    for values in (x, x[:1], x[:0]):
        expected = values.histc(*settings)
        with torchops.patch(strict=True):
            assert_same_bytes(values.histc(*settings), expected)


def test_histc_counts_past_the_precision_of_its_type(patch, device):
    x = torch.ones(1000, dtype=torch.bfloat16, device=device)
    x[0] = torch.nan
    assert x.histc(2, 0, 1).tolist() == [0, 1000]  # 999, rounded once


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize(("low", "high"), [(0, 7), (0, 1), (-5, 3), (4, 9)])
def test_histc_of_integers_with_a_bin_for_each(dtype, low, high):
    extremes = torch.tensor([torch.iinfo(dtype).min, torch.iinfo(dtype).max])
    x = torch.cat([torch.randint(-9, 12, (998,)), extremes]).to("cuda", dtype).view(50, 20).T
    for bins in range(high - low, high - low + 3):
        expected = x.histc(bins, low, high)
        with torchops.patch(strict=True):
            assert_same_bytes(x.histc(bins, low, high), expected)


def test_a_scalar_that_overflows_is_refused(patch, device):
    with pytest.raises(RuntimeError, match="overflow"):
        torch.zeros(2, device=device).half().scatter(0, torch.tensor([0], device=device), -1e9)


@pytest.mark.parametrize(
    ("dtype", "holds", "overflows"),
    [
        (torch.uint8, 255, 300),
        (torch.int32, -(2**31), 2**40),
        (torch.int64, 2**62, float("nan")),
        (torch.float16, float("inf"), 1e5),
        (torch.float32, 2.0**127, 1e39),
        (torch.complex64, 1j, 1e39j),
    ],
)
def test_an_alpha_that_overflows_is_refused(patch, device, dtype, holds, overflows):
    x, index = torch.zeros(2, dtype=dtype, device=device), torch.tensor([1], device=device)
    one = x.new_ones(1)
    for add in (x.index_add, x.index_add_):
        with pytest.raises(RuntimeError, match="without overflow"):
            add(0, index, one, alpha=overflows)
        assert add(0, index[:0], one[:0], alpha=overflows).tolist() == [0, 0]  # as in PyTorch
    assert x.index_add(0, index, one, alpha=holds).tolist() == [0, holds]


def test_a_target_of_overlapping_windows_goes_to_pytorch(device):
    x, ones = torch.zeros(6, device=device), torch.ones(4, 3, device=device)
    with torchops.patch() as patch:
        x.unfold(0, 3, 1).scatter_add_(1, torch.arange(3, device=device).expand(4, 3), ones)
        x.unfold(0, 3, 1).put_(torch.tensor([1], device=device), 7 * ones[0, :1])
        assert x.tolist() == [1, 7, 3, 3, 2, 1]
        x.unfold(0, 2, 3).put_(torch.tensor([2], device=device), 9 * ones[0, :1])  # disjoint
    assert x[3] == 9
    assert patch.passed == {f"{op} (target overlaps itself)": 1 for op in ("scatter_add", "put")}


BAD_INDEX = [
    lambda x, i: x.scatter_add_(0, i, torch.ones(2).to(x)),
    lambda x, i: x.scatter_(0, i, 1.0),
    lambda x, i: x.scatter_reduce_(0, i, torch.ones(2).to(x), "amax"),
    lambda x, i: x.index_add_(0, i, torch.ones(2).to(x)),
    lambda x, i: x[:, None].index_add_(0, i, torch.ones(2, 1).to(x)),
    lambda x, i: x.index_reduce_(0, i, torch.ones(2).to(x), "amax"),
    lambda x, i: x.index_copy_(0, i, torch.ones(2).to(x)),
    lambda x, i: x.index_put_((i,), torch.ones(2).to(x), accumulate=True),
    lambda x, i: x.put_(i, torch.ones(2).to(x)),
]


@pytest.mark.parametrize("call", BAD_INDEX)
def test_a_bad_index_on_the_cpu_keeps_the_error_of_pytorch(call):
    x, index = torch.zeros(3), torch.tensor([0, 7])
    with pytest.raises((IndexError, RuntimeError)) as stock:
        call(x.clone(), index)
    start = re.escape(str(stock.value))
    with torchops.patch(), pytest.raises(stock.type, match=f"^{start}.*index 7 at position 1"):
        call(x, index)
    assert not x.any()


@pytest.mark.cuda
@pytest.mark.parametrize("call", BAD_INDEX)
def test_a_bad_index_on_cuda_is_raised_later(patch, call):
    x = torch.zeros(3, device="cuda")
    with pytest.raises(IndexError, match="index 7 at position 1"):
        # A call of several steps may find the error of its first, if the GPU is ahead.
        call(x, torch.tensor([0, 7], device="cuda"))
        torchops.raise_pending_errors()
    assert not x.any()


@pytest.mark.parametrize(
    "call",
    [
        lambda x, i: x.scatter_add(1, i, x),
        lambda x, i: x.scatter_add(0, i, x.double()),
        lambda x, i: x.scatter_add_(0, i, x),
        lambda x, i: x.scatter_reduce(0, i, x, "set"),
        lambda x, i: x.index_add(0, i[:2], x),
        lambda x, i: x.put(i.int(), x),
        lambda x, i: torch.index_copy(x, 0, i, x, out=x.double()),
        lambda x, i: x.byte().scatter(0, i, 300),
        lambda x, i: x.sum((0, 0)),
        lambda x, i: i.mean(),
        lambda x, i: x[:0].max(0),
        lambda x, i: x[:0].argmin(),
        lambda x, i: (i - 1).bincount(x),
        lambda x, i: i.bincount(x[:2]),
        lambda x, i: x.histc(3, 2, 1),
        lambda x, i: (x / i).histc(3),
    ],
)
def test_bad_arguments_keep_the_error_of_pytorch(device, call):
    arguments = torch.ones(3, device=device), torch.arange(3, device=device)
    with pytest.raises((IndexError, RuntimeError)) as stock:
        call(*arguments)
    with torchops.patch(), pytest.raises(stock.type) as ours:
        call(*arguments)
    assert str(ours.value) == str(stock.value)
