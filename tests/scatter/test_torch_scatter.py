"""torchops.torch_scatter against one loop over the updates."""

import contextlib
import inspect
import math

import pytest
import torch
from exact import assert_same_bytes, make_data, raises_index_error
from optional_parts import needs_torchscript
from scatter_reference import name_of, reference_scatter, updates_by_element
from torch.autograd import gradcheck, gradgradcheck

import torchops
from torchops import torch_scatter as ts
from torchops.torch_scatter.utils import broadcast

INF, NAN = math.inf, math.nan
NAMES = {"sum": "sum", "add": "sum", "mean": "mean", "mul": "prod"}
SEGMENT_REDUCES = ["sum", "add", "mean", "min", "max"]
# The shape of src, the shape of the index, dim.
LAYOUTS = [
    ((12,), (12,), -1),
    ((12, 5), (12,), 0),
    ((3, 12, 2), (12,), 1),
    ((3, 12, 2), (3, 12), -2),
    ((3, 2, 12), (3, 1, 12), 2),
    ((12, 4), (12, 4), 0),
]


def first_extremes(start, dim, index, src, largest, include_start):
    values, positions = start.clone(), torch.full(start.shape, src.size(dim))
    along = broadcast(torch.arange(src.size(dim)), src, dim).flatten().tolist()
    terms, old = src.flatten().tolist(), start.flatten().tolist()
    for element, updates in updates_by_element(start.shape, dim % src.dim(), index).items():
        rivals = [(old[element], src.size(dim))] * include_start
        rivals += [(terms[update], along[update]) for update in updates]
        sign = 1 if largest else -1
        winner = max(rivals, key=lambda r: (1, 0) if r[0] != r[0] else (0, sign * r[0]))
        values.view(-1)[element], positions.view(-1)[element] = winner
    return values, positions


def expected_results(src, index, dim, size, reduce, out=None):
    """The values, and for min and max the positions."""
    index = broadcast(index, src, dim)
    shape = list(src.shape)
    shape[dim] = size
    start = src.new_full(shape, reduce == "mul") if out is None else out
    if reduce in ("min", "max"):
        return first_extremes(start, dim, index, src, reduce == "max", out is not None)
    return (reference_scatter(start, dim, index, src, NAMES[reduce], out is not None),)


def assert_results(actual, expected):
    actual = actual if isinstance(actual, tuple) else (actual,)
    for left, right in zip(actual, expected, strict=True):
        assert_same_bytes(left, right)


def tied_data(shape, dtype):
    return (torch.randint(-3, 4, shape) * 1.5).to(dtype)


def on(device, *tensors):
    return [tensor.to(device, copy=True) for tensor in tensors]


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.int64], ids=name_of)
@pytest.mark.parametrize("reduce", [*SEGMENT_REDUCES, "mul"])
def test_scatter(device, dtype, reduce):
    function = getattr(ts, f"scatter_{reduce}")
    make = tied_data if reduce in ("min", "max") else make_data
    for shape, index_shape, dim in LAYOUTS:
        src, index = make(shape, dtype), torch.randint(3, index_shape) * 2
        arguments = (*on(device, src, index), dim)
        inferred = expected_results(src, index, dim, index.max().item() + 1, reduce)
        assert_results(function(*arguments), inferred)
        expected = expected_results(src, index, dim, 7, reduce)
        assert_results(function(*arguments, dim_size=7), expected)
        assert_same_bytes(ts.scatter(*arguments, None, 7, reduce), expected[0])
        if reduce != "mean":
            start = make(expected[0].shape, dtype)
            (out,) = on(device, start)
            expected = expected_results(src, index, dim, 7, reduce, start)
            assert_results(function(*arguments, out), expected)
            assert_same_bytes(out, expected[0])


def test_out_joins_the_sum_of_a_mean_but_not_its_count(device):
    src, index = on(device, torch.tensor([1.0, 2, 7]), torch.tensor([0, 0, 2]))
    for function in ts.scatter_mean, ts.segment_mean_coo:
        out = torch.tensor([5.0, 6, 1], device=device)
        assert function(src, index, out=out) is out
        assert out.tolist() == [4, 6, 8]


def test_integer_means_round_as_in_torch_scatter(device):
    src, index, indptr = on(
        device, *map(torch.tensor, ([-1, -2, 1, 2], [0, 0, 2, 2], [0, 2, 2, 4]))
    )
    assert ts.scatter_mean(src, index).tolist() == [-2, 0, 1]
    assert ts.segment_mean_coo(src, index).tolist() == [-1, 0, 1]
    assert ts.segment_mean_csr(src, indptr).tolist() == [-1, 0, 1]
    many = torch.zeros(300, dtype=torch.int64, device=device)  # more than an int8 can count
    assert ts.scatter_mean(many.to(torch.int8), many).tolist() == [0]


@pytest.mark.sanitize
@pytest.mark.parametrize("reduce", SEGMENT_REDUCES)
@pytest.mark.parametrize(
    ("shape", "leading"), [((12,), ()), ((12, 5), ()), ((3, 12, 2), (3,)), ((2, 3, 12), (2, 1))]
)
def test_segments(device, reduce, shape, leading):
    dim = len(leading)
    index = torch.randint(3, (*leading, 12)).sort().values * 2
    indptr = torch.searchsorted(index, torch.arange(7).repeat(*leading, 1))
    src = tied_data(shape, torch.float32) / 7
    expected = expected_results(src, index, dim, 6, reduce)
    table = expected[0].to(device)
    gathered = expected[0].gather(dim, broadcast(index, src, dim))
    src, index, indptr = on(device, src, index, indptr)
    assert_results(getattr(ts, f"segment_{reduce}_coo")(src, index, dim_size=6), expected)
    assert_results(getattr(ts, f"segment_{reduce}_csr")(src, indptr), expected)
    assert_same_bytes(ts.segment_coo(src, index, None, 6, reduce), expected[0])
    out = torch.full_like(table, 9)
    assert ts.segment_csr(src, indptr, out, reduce) is out
    assert_same_bytes(out, expected[0])
    for gather, where in (ts.gather_coo, index), (ts.gather_csr, indptr):
        assert_same_bytes(gather(table, where), gathered)
        out = torch.full_like(src, 9)
        assert gather(table, where, out) is out
        assert_same_bytes(out, gathered)


def test_updates_outside_every_segment_are_left_out(device):
    src = torch.tensor([[NAN, 1, 2, 4, NAN], [1, 2, 8, INF, 3]], device=device, requires_grad=True)
    indptr = torch.tensor([[1, 3, 4], [0, 0, 2]], device=device)
    assert ts.segment_max_csr(src, indptr)[1].tolist() == [[2, 3], [5, 1]]
    sums = ts.segment_csr(src, indptr)
    sums.backward(sums.detach())
    assert sums.tolist() == [[3, 4], [0, 3]]
    assert src.grad.tolist() == [[0, 3, 3, 4, 0], [3, 3, 0, 0, 0]]
    out = ts.gather_csr(sums, indptr, torch.full_like(src, 9))
    assert out.tolist() == [[9, 3, 3, 4, 9], [3, 3, 9, 9, 9]]


def test_extremes_of_negative_infinite_and_missing_values(device):
    for values, slots, size, expected, positions in [
        ([-4, -6], [0, 2], None, [-4, 0, -6], [0, 2, 1]),
        ([], [], 2, [0, 0], [0, 0]),
        ([], [], None, [], []),
        ([-INF, 1, NAN, NAN, -0.0, 0], [0, 1, 1, 1, 2, 2], None, [-INF, NAN, -0.0], [0, 2, 4]),
    ]:
        src = torch.tensor(values, dtype=torch.float32, device=device)
        index = torch.tensor(slots, dtype=torch.int64, device=device)
        assert_results(
            ts.scatter_max(src, index, dim_size=size),
            (torch.tensor(expected).float(), torch.tensor(positions).long()),
        )


@pytest.mark.cuda
@pytest.mark.large
def test_scatter_max_of_more_than_2_to_the_31_elements():
    rows, width = 2**22 + 3, 512
    src = torch.zeros(rows, width, dtype=torch.float16, device="cuda")
    src[-2, -1], src[5, 0] = 3, 2
    values, positions = ts.scatter_max(src, torch.arange(rows, device="cuda") % 2, 0, dim_size=2)
    expected_values = torch.zeros(2, width, dtype=torch.float16)
    expected_positions = torch.arange(2)[:, None].repeat(1, width)
    expected_values[1, -1], expected_positions[1, -1] = 3, rows - 2
    expected_values[1, 0], expected_positions[1, 0] = 2, 5
    assert_results((values, positions), (expected_values, expected_positions))


def test_composites_agree_with_pytorch_on_each_group(device):
    index = torch.tensor([3, 0, 3, 0, 0, 3, 1, 1], device=device)
    src = torch.randn(8, 3, dtype=torch.float64, device=device) * 300
    src[0, 0] = -INF
    softmax, log_softmax = ts.scatter_softmax(src, index, 0), ts.scatter_log_softmax(src, index, 0)
    logsumexp = ts.scatter_logsumexp(src, index, 0)
    stds = [ts.scatter_std(src[:, 1:], index, 0, unbiased=unbiased) for unbiased in (False, True)]
    for slot in (0, 1, 3):
        group = src[index == slot]
        torch.testing.assert_close(softmax[index == slot], group.softmax(0))
        torch.testing.assert_close(log_softmax[index == slot], group.log_softmax(0))
        torch.testing.assert_close(logsumexp[slot], group.logsumexp(0))
        for correction, std in enumerate(stds):
            expected = group[:, 1:].std(0, correction=correction)
            torch.testing.assert_close(std[slot], expected, rtol=1e-6, atol=0)
    assert not logsumexp[2].any() and not stds[1][2].any()


@pytest.mark.parametrize("name", ["softmax", "log_softmax", "logsumexp", "std"])
def test_composites_do_not_depend_on_the_order(device, name):
    function = getattr(ts, f"scatter_{name}")
    # PyTorch's exp may round differently in the tail of a vectorized loop; 512 leaves none.
    src, index = torch.randn(512, device=device), torch.randint(3, (512,), device=device)
    order = torch.randperm(512, device=device)
    expected = function(src, index)
    assert_same_bytes(
        function(src[order], index[order]), expected[order] if "softmax" in name else expected
    )


def test_logsumexp_with_out_and_special_values(device):
    src, index = on(device, torch.tensor([0.0, -INF, INF, NAN]), torch.tensor([0, 2, 3, 4]))
    out = torch.tensor([0.0, 0.1, -5, 1, 1], device=device)
    assert ts.scatter_logsumexp(src, index, out=out) is out
    assert_same_bytes(out[1:4], torch.tensor([0.1, -5, INF]))
    assert out[0].item() == pytest.approx(math.log(2)) and out[4].isnan()
    assert ts.scatter_logsumexp(src.half(), index)[:4].tolist() == [0, 0, -INF, INF]


def test_logsumexp_of_only_minus_infinity_is_minus_infinity(device):
    src = torch.tensor([-INF, -INF, -INF, 0.5], device=device, requires_grad=True)
    result = ts.scatter_logsumexp(src, torch.tensor([0, 0, 2, 2], device=device))
    assert result.tolist() == [-INF, 0, 0.5]
    result.backward(torch.ones_like(result))
    assert src.grad.tolist() == [0, 0, 0, 1]


def test_half_precision_counts_do_not_saturate(device):
    src = torch.tensor([0.5, 0.0], dtype=torch.float16, device=device).repeat(40_000)
    index = torch.zeros(80_000, dtype=torch.int64, device=device)
    assert ts.scatter_mean(src, index).item() == 0.25
    assert ts.scatter_std(src, index).item() == 0.25


def test_half_precision_composites_do_not_overflow_on_the_way(device):
    count = 2**17
    zeros = torch.zeros(count, dtype=torch.float16, device=device)
    index = torch.zeros(count, dtype=torch.int64, device=device)
    log_count = torch.tensor([math.log(count)]).half()
    assert_same_bytes(ts.scatter_softmax(zeros, index), torch.full((count,), 1 / count).half())
    assert_same_bytes(ts.scatter_log_softmax(zeros, index), -log_count.repeat(count))
    assert_same_bytes(ts.scatter_logsumexp(zeros, index), log_count)
    assert_same_bytes(ts.scatter_logsumexp(zeros[1:], index[1:], out=zeros[:1].clone()), log_count)
    spread = torch.tensor([300.0, -300.0], dtype=torch.float16, device=device)
    assert_same_bytes(ts.scatter_std(spread, index[:2], unbiased=False), spread[:1].cpu())


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=name_of)
def test_composites_under_autocast_give_float32(dtype):
    src, index = on("cuda", torch.tensor([1, 2, 4], dtype=dtype), torch.tensor([0, 0, 1]))
    for function in ts.scatter_softmax, ts.scatter_log_softmax, ts.scatter_logsumexp:
        with torch.autocast("cuda", dtype):
            actual = function(src, index)
        assert_same_bytes(actual, function(src.float(), index).cpu())


def test_a_constant_group_has_a_zero_std_gradient(device):
    src = torch.tensor([4.0, 3, 3, 1, 2], device=device, requires_grad=True)
    stds = ts.scatter_std(src, torch.tensor([0, 1, 1, 3, 3], device=device), unbiased=False)
    stds.backward(torch.ones_like(stds))
    assert stds[:3].tolist() == [0, 0, 0]
    assert src.grad.tolist() == pytest.approx([0, 0, 0, -0.5, 0.5], abs=1e-6)


def test_logsumexp_passes_on_the_gradient_of_a_slot_that_it_leaves(device):
    start = torch.tensor([0.0, INF, -INF], device=device, requires_grad=True)
    src, index = on(device, torch.zeros(1), torch.tensor([0]))
    ts.scatter_logsumexp(src, index, out=start.clone()).backward(torch.ones_like(start))
    assert start.grad.tolist() == [0.5, 1, 1]


def call_with(name, src, index, indptr, out=None):
    """Any function of the module, on 2-D data with four slots along dim 0."""
    function = getattr(ts, name)
    parameters = inspect.signature(function).parameters
    options = {"dim": 0, "dim_size": 4, "out": out}
    options = {key: value for key, value in options.items() if key in parameters}
    src = src[:4] if name.startswith("gather") else src
    where = indptr if "indptr" in parameters else index

    def call(src, function=function):
        result = function(src, where, **options)
        return result[0] if isinstance(result, tuple) else result

    return call, src


def small_case(device):
    src = torch.randn(6, 2, dtype=torch.float64, device=device, requires_grad=True)
    return src, *on(device, torch.tensor([0, 0, 2, 2, 3, 3]), torch.tensor([0, 2, 2, 4, 6]))


@pytest.mark.parametrize("name", ts.__all__)
def test_derivatives(device, name):
    call, src = call_with(name, *small_case(device))
    assert gradcheck(call, (src,), check_forward_ad=True, fast_mode=True)
    assert gradgradcheck(call, (src,), fast_mode=True)


@pytest.mark.parametrize("name", ["sum", "mean", "mul", "max", "logsumexp"])
def test_derivatives_reach_out(device, name):
    src, index, _ = small_case(device)
    start = torch.randn(4, 2, dtype=torch.float64, device=device, requires_grad=True)

    def into(src, start):
        out = start.clone()
        getattr(ts, f"scatter_{name}")(src, index, 0, out)
        return out

    assert gradcheck(into, (src, start), check_forward_ad=True, fast_mode=True)


def test_the_first_of_equal_maxima_takes_the_gradient(device):
    src = torch.tensor([6.0, 6.0], device=device, requires_grad=True)
    ts.scatter(src, torch.tensor([0, 0], device=device), reduce="max").backward()
    assert src.grad.tolist() == [1, 0]


@needs_torchscript
@pytest.mark.filterwarnings("ignore:.*torch.jit.script.*")
@pytest.mark.parametrize("name", ts.__all__)
def test_torchscript(name):
    call, src = call_with(name, *small_case("cpu"))
    assert_same_bytes(call(src, torch.jit.script(getattr(ts, name))), call(src))


def run_without_waits(src, index, indptr):
    results = [
        ts.scatter(src, index, 0, dim_size=4, reduce="mul"),
        ts.scatter_max(src, index, 0, torch.ones_like(src[:4]))[0],
        ts.scatter_logsumexp(src, index, 0, dim_size=4),
        ts.scatter_softmax(src, index, 0, dim_size=4),
        ts.segment_csr(src, indptr, reduce="mean"),
        ts.segment_min_csr(src, indptr)[0],
        ts.gather_csr(src[:4], indptr, torch.ones_like(src)),
    ]
    return torch.cat(results)


@pytest.mark.slow
def test_compiles_as_one_graph(device):
    src, *indices = small_case(device)
    compiled = torch.compile(run_without_waits, backend="aot_eager", fullgraph=True, dynamic=True)
    actual, expected = compiled(src, *indices), run_without_waits(src, *indices)
    assert_same_bytes(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), src) for y in (actual, expected)))


@pytest.mark.cuda
@pytest.mark.unsanitized("initcheck", reason="it judges a graph's copies before its kernels run")
def test_cuda_graph():
    src, *indices = small_case("cuda")
    src = src.detach()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = run_without_waits(src, *indices)
    src.normal_()
    graph.replay()
    assert_same_bytes(captured, run_without_waits(src, *indices))


@pytest.mark.sanitize
@pytest.mark.parametrize("name", ts.__all__)
def test_a_bad_index_or_offset_is_reported_and_leaves_out_unchanged(device, name):
    src, index, indptr = small_case(device)
    index[-1], indptr[2] = 4, 1
    message = "offset 1 at position 2" if name.endswith("csr") else r"index 4 at .* \[0, 4\)"
    for out in None, torch.ones(6 if name.startswith("gather") else 4, 2).to(src):
        call, data = call_with(name, src.detach(), index, indptr, out)
        with raises_index_error(message):
            call(data)
        # A call of several kernels may raise the fault of one and then record the next one's.
        with contextlib.suppress(IndexError):
            torchops.raise_pending_errors()
        assert out is None or out.eq(1).all()


@pytest.mark.cuda
@pytest.mark.sanitize
@pytest.mark.parametrize("name", ["scatter_max", "segment_min_csr"])
def test_the_backward_pass_survives_a_bad_index(name):
    src, index, indptr = small_case("cuda")
    index[-1], indptr[2] = 2**40, 2**40
    torch.full((1000,), -(2**40), device="cuda")  # what new positions would otherwise hold
    call, _ = call_with(name, src, index, indptr)
    with raises_index_error(str(2**40)):
        call(src).sum().backward()
    assert torch.ones(2, device="cuda").sum().item() == 2


def test_bad_arguments_are_named(device):
    src, index, indptr = small_case(device)
    for error, message, call in [
        (ValueError, "got 'median'", lambda: ts.scatter(src, index, 0, reduce="median")),
        (ValueError, "got 'mul'", lambda: ts.segment_coo(src, index, reduce="mul")),
        (ValueError, "got 'mul'", lambda: ts.segment_csr(src, indptr, reduce="mul")),
        (ValueError, "floating-point", lambda: ts.scatter_softmax(index, index)),
        (ValueError, "indptr must have 1 to 2", lambda: ts.segment_csr(src, indptr[None, None])),
        (RuntimeError, "int32 or int64", lambda: ts.segment_csr(src, indptr.float())),
        (RuntimeError, "out must have", lambda: ts.segment_csr(src, indptr, src.detach())),
        (RuntimeError, "out must have", lambda: ts.gather_coo(src, index[:1], src.detach())),
        (RuntimeError, "out must have", lambda: ts.gather_coo(src, index, src.long())),
        (RuntimeError, "out must have", lambda: ts.scatter_logsumexp(src, index, 0, src.float())),
        (IndexError, "dim 2 is out of range", lambda: ts.scatter_sum(src, index, 2)),
        (IndexError, "dim -3 is out of range", lambda: ts.scatter_max(src, index, -3, src)),
        (RuntimeError, "index has 3 dims", lambda: ts.segment_coo(src, index[None, None])),
        (RuntimeError, "index has 3 dims", lambda: ts.gather_coo(src, index[None, None])),
        (RuntimeError, "at least one dim", lambda: ts.gather_coo(src, index[0])),
        (RuntimeError, "out has shape", lambda: ts.scatter_max(src, index, 0, src.new_ones(4, 3))),
        (RuntimeError, "6 segments, but indptr has 4", lambda: ts.gather_csr(src, indptr)),
    ]:
        with pytest.raises(error, match=message):
            call()
