"""Grouping: results by bytes, gradients, bad input and compilation."""

import copy
import itertools
import math
import pickle

import pytest
import torch
from exact import (
    COMPLEX,
    DATA_KINDS,
    FLOATS,
    INTEGERS,
    assert_same_bytes,
    exact_sum,
    make_data,
    raises_index_error,
    tensor_of,
)
from scatter_reference import REDUCES, has_reduce, make_index, name_of, reference_scatter
from torch.autograd import gradcheck, gradgradcheck

import torchops
from torchops import Grouping

detops = torch.ops.detops
FUSED = ["sum", "mean", "amax", "amin"]
floats = pytest.mark.parametrize("dtype", FLOATS, ids=name_of)


def as_rows(vector, like):
    return vector.view(-1, *[1] * (like.dim() - 1)).expand_as(like)


def expected_groups(terms, index, size, reduce="sum", scatter=reference_scatter):
    empty = terms.new_full((size, *terms.shape[1:]), reduce == "prod")
    return scatter(empty, 0, as_rows(index, terms), terms, reduce, include_self=False)


def offsets_of(index, size):
    return torch.searchsorted(index, torch.arange(size + 1, device=index.device))


class Graph:
    """Random edges on the CPU, grouped both ways on `device`."""

    def __init__(self, device, edges=40, targets=7, sources=9, pattern="uniform"):
        self.target = make_index((edges,), targets - 1, pattern)  # the last group stays empty
        self.source = make_index((edges,), sources)
        if pattern == "sorted":
            self.by_target = Grouping.from_offsets(
                offsets_of(self.target, targets).to(device), edges
            )
        else:
            self.by_target = Grouping(self.target.to(device), targets)
        self.by_source = Grouping(self.source.to(device), sources)

    def propagate(self, x, reduce="sum", weights=None):
        return self.by_target.reduce(x, reduce, gather=self.by_source, weights=weights)


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", [*FLOATS, *COMPLEX, *INTEGERS, torch.bool], ids=name_of)
def test_reduce_matches_the_reference(device, dtype):
    for tail, pattern in [((), "uniform"), ((3,), "sorted"), ((2, 4), "skewed")]:
        graph = Graph(device, 60, pattern=pattern)
        src = make_data((60, *tail), dtype)
        for reduce in filter(lambda name: has_reduce(dtype, name), REDUCES):
            result = graph.by_target.reduce(src.to(device), reduce)
            assert_same_bytes(result, expected_groups(src, graph.target, 7, reduce))


@pytest.mark.sanitize
@floats
@pytest.mark.parametrize("kind", DATA_KINDS)
def test_fused_gather_matches_the_reference(device, dtype, kind):
    for width, pattern in [(1, "skewed"), (5, "sorted"), (24, "uniform")]:
        graph = Graph(device, pattern=pattern)
        x, weights = make_data((9, width), dtype, kind), make_data((40,), dtype)
        for reduce in FUSED:
            expected = expected_groups(x[graph.source], graph.target, 7, reduce)
            assert_same_bytes(graph.propagate(x.to(device), reduce), expected)
        terms = x[graph.source] * weights[:, None]
        for reduce in ("sum", "mean"):
            result = graph.propagate(x.to(device), reduce, weights.to(device))
            assert_same_bytes(result, expected_groups(terms, graph.target, 7, reduce))


@pytest.mark.parametrize("dtype", FLOATS[1:], ids=name_of)
@pytest.mark.parametrize("pattern", ["uniform", "skewed", "equal", "sorted"])
def test_long_groups_and_wide_rows_match_det_scatter(device, dtype, pattern):
    for edges, width, kind in [(30_000, 2, "wide"), (5_000, 36, "cancelling"), (300, 1030, "wide")]:
        graph = Graph(device, edges, 50, 70, pattern)
        x, weights = make_data((70, width), dtype, kind), make_data((edges,), dtype)
        for reduce, scale in [("sum", weights), ("mean", None), ("amin", None)]:
            terms = x[graph.source] if scale is None else x[graph.source] * scale[:, None]
            expected = expected_groups(terms, graph.target, 50, reduce, torchops.det_scatter)
            on_device = None if scale is None else scale.to(device)
            assert_same_bytes(graph.propagate(x.to(device), reduce, on_device), expected)
            assert_same_bytes(graph.by_target.reduce(terms.to(device), reduce), expected)


def test_any_strides_and_index_type(device):
    index = torch.randint(5, (60,), dtype=torch.int32, device=device)[::2]
    grouping = Grouping(index, 5)
    base = torch.randn(30, 6, 30, device=device)
    weights = base[:, 0, 0]
    for src in [base[:, :, 0], base.transpose(0, 2), base[:1].expand(30, 6, 30), base[:, 1, 2]]:
        assert_same_bytes(grouping.reduce(src), expected_groups(src, index, 5))
        terms = src * as_rows(weights, src)
        assert_same_bytes(grouping.reduce(src, weights=weights), expected_groups(terms, index, 5))
        assert_same_bytes(grouping.gather(src[:5]), src[:5][index])
    conjugated = torch.randn(30, 2, dtype=torch.complex64, device=device).conj()
    assert_same_bytes(grouping.reduce(conjugated), expected_groups(conjugated, index, 5))


@pytest.mark.parametrize(("count", "size", "width"), [(0, 0, 2), (0, 3, 2), (4, 3, 0)])
@pytest.mark.parametrize("reduce", REDUCES)
def test_nothing_to_reduce(device, count, size, width, reduce):
    index = torch.zeros(count, dtype=torch.int64, device=device)
    for grouping in Grouping(index, size), Grouping.from_offsets(offsets_of(index, size), count):
        src = torch.ones(count, width, device=device, requires_grad=True)
        result = grouping.reduce(src, reduce)
        assert_same_bytes(result, torch.full((size, width), float(reduce == "prod")))
        result.sum().backward()
        assert src.grad.shape == src.shape


def test_later_changes_to_the_index_do_not_reach_it(device):
    index = torch.tensor([0, 0, 2], dtype=torch.int32, device=device)
    offsets = offsets_of(index, 3).int()
    groupings = [Grouping(index, 3), Grouping.from_offsets(offsets, 3)]
    index.fill_(10**6)
    offsets.fill_(-(10**6))
    groupings += [copy.deepcopy(groupings[0]), pickle.loads(pickle.dumps(groupings[1]))]
    for grouping in groupings:
        assert (grouping.count, grouping.size, grouping.device) == (3, 3, index.device)
        src = torch.tensor([1.0, 2, 4], device=device, requires_grad=True)
        result = grouping.reduce(src)
        result.backward(torch.tensor([5.0, 6, 7], device=device))
        assert (result.tolist(), src.grad.tolist()) == ([3, 0, 4], [5, 5, 7])


@pytest.mark.sanitize
@floats
@pytest.mark.parametrize("kind", ["normal", "cancelling", "special"])
def test_gradients_are_exact_sums(device, dtype, kind):
    for width, pattern in [(1, "uniform"), (19, "sorted"), (70, "uniform"), (600, "skewed")]:
        graph = Graph(device, 11, 3, 4, pattern)
        x, weights = make_data((4, width), dtype, kind), make_data((11,), dtype)
        grad = make_data((3, width), dtype).sign()
        inputs = [tensor.to(device).requires_grad_() for tensor in (x.clone(), weights.clone())]
        graph.propagate(inputs[0], "sum", inputs[1]).backward(grad.to(device))
        sent_back = grad[graph.target] * weights[:, None]
        assert_same_bytes(inputs[0].grad, expected_groups(sent_back, graph.source, 4))
        products = (grad[graph.target] * x[graph.source]).tolist()
        dots = tensor_of([exact_sum(row, dtype) for row in products], dtype)
        assert_same_bytes(inputs[1].grad, dots)


def assert_derivatives(function, *inputs):
    assert gradcheck(function, inputs, check_forward_ad=True, fast_mode=True)
    assert gradgradcheck(function, inputs, check_fwd_over_rev=True, fast_mode=True)


def variable(device, *shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype, device=device, requires_grad=True)


@pytest.mark.parametrize("reduce", REDUCES)
@pytest.mark.parametrize("pattern", ["uniform", "sorted"])
def test_derivatives(device, reduce, pattern):
    graph = Graph(device, 10, 4, 5, pattern)
    src, x, weights = variable(device, 10, 2), variable(device, 5, 2), variable(device, 10)
    assert_derivatives(lambda src: graph.by_target.reduce(src, reduce), src)
    if reduce in FUSED:
        assert_derivatives(lambda x: graph.propagate(x, reduce), x)
    if reduce in ("sum", "mean"):
        assert_derivatives(lambda x, w: graph.propagate(x, reduce, w), x, weights)
        assert_derivatives(lambda s, w: graph.by_target.reduce(s, reduce, weights=w), src, weights)
        complex_x = variable(device, 5, 2, dtype=torch.complex128)
        assert_derivatives(lambda x: graph.propagate(x, reduce), complex_x)
    if reduce == "sum":
        assert_derivatives(graph.by_source.gather, x)


@pytest.mark.parametrize("reduce", ["amax", "amin", "prod"])
def test_ties_nans_and_zeros_follow_pytorch(device, reduce):
    index = torch.tensor([0, 0, 0, 1, 1, 2, 2, 3, 3], device=device)
    src = torch.tensor([6, 6, 2, 0, 6, math.nan, 1, 0, 0], device=device, requires_grad=True)
    start = torch.full((5,), -7.0, device=device)
    stock = start.scatter_reduce(0, index, src, reduce, include_self=False)
    ours = Grouping(index, 5).reduce(src, reduce)
    gradients = [torch.autograd.grad(result.sum(), src)[0] for result in (ours, stock)]
    torch.testing.assert_close(*gradients, rtol=0, atol=0, equal_nan=True)


def test_the_fused_gradient_of_amax_with_many_ties(device):
    graph = Graph(device, 70_000, 300, 200)
    x = torch.randint(50, (200, 70), device=device).float().requires_grad_()
    grad = torch.randn(300, 70, device=device)
    apart = graph.by_target.reduce(graph.by_source.gather(x), "amax")
    fused = graph.propagate(x, "amax")
    assert_same_bytes(*(torch.autograd.grad(result, x, grad)[0] for result in (fused, apart)))


def test_torch_func(device):
    graph, x = Graph(device), torch.randn(9, 2, device=device)
    degrees = graph.source.bincount(minlength=9).float()[:, None].expand(9, 2)
    assert_same_bytes(torch.func.grad(lambda x: graph.propagate(x).sum())(x), degrees)
    assert_same_bytes(torch.func.jvp(graph.propagate, (x,), (2 * x,))[1], graph.propagate(2 * x))


@pytest.mark.cuda
@pytest.mark.parametrize("reduce", FUSED)
def test_no_pass_stores_a_row_for_each_edge(reduce):
    edges, nodes, width = 1_000_000, 20_000, 128
    graph = Graph("cuda", edges, nodes, nodes)
    x = variable("cuda", nodes, width, dtype=torch.float32)
    weights = variable("cuda", edges, dtype=torch.float32) if reduce in ("sum", "mean") else None
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    graph.propagate(x, reduce, weights).sum().backward()
    assert torch.cuda.max_memory_allocated() - before < edges * width * x.element_size() / 4


@pytest.mark.cuda
@pytest.mark.large
def test_offsets_past_2_to_the_31():
    count = 2**31 + 3
    grouping = Grouping.from_offsets(torch.tensor([0, 1, count - 2, count], device="cuda"), count)
    ones = torch.ones(1, dtype=torch.float64, device="cuda").expand(count)
    assert grouping.reduce(ones).tolist() == [1, 2**31, 2]
    labels = grouping.gather(torch.arange(3, dtype=torch.int8, device="cuda"))
    assert (labels[:2].tolist(), labels[-3:].tolist()) == ([0, 1], [1, 2, 2])


def assert_spoiled(grouping):
    """Every use of a CUDA grouping with a bad index is safe, and gives NaN."""
    sound = Grouping(torch.zeros(grouping.count, dtype=torch.int64, device="cuda"), 1)
    for reduce, width in itertools.product(["sum", "amax"], [1, 8]):
        src = torch.ones(grouping.count, width, device="cuda")
        table = torch.ones(grouping.size, width, device="cuda")
        assert grouping.reduce(src, reduce).isnan().all()
        assert sound.reduce(table, reduce, gather=grouping).isnan().all()


BAD_GROUPINGS = {
    "index -1 at position 1 ": ([0, -1, 2], 3),
    r"index 3 at position 2 is out of range \[0, 3\)": ([0, 1, 3], 3),
    f"index {2**32 + 1} at position 0 ": ([2**32 + 1, 1, 2], 3),
    "index 0 at position 0 .* for a size of 0": ([0], 0),
    r"offset 1 at position 2 is out of range \[2, 5\); .* not decrease": ([0, 2, 1, 4], 4),
    "offset -1 at position 1 .* not be negative": ([0, -1, 4], 4),
    "offset 5 at position 1 .* not exceed the number of elements, 4": ([0, 5, 4], 4),
    f"offset {2**32 + 1} at position 1 ": ([0, 2**32 + 1, 4], 4),
    r"offset 1 at position 0 is out of range \[0, 1\); .* start at 0": ([1, 2, 4], 4),
    r"offset 3 at position 2 is out of range \[4, 5\); .* end at .*, 4": ([0, 2, 3], 4),
    r"offset 0 at position 0 is out of range \[3, 4\); .* end at .*, 3": ([0], 3),
    r"offset 3 at position 0 is out of range \[0, 1\); .* start at 0": ([3], 3),
}


@pytest.mark.sanitize
@pytest.mark.parametrize("message", BAD_GROUPINGS)
def test_bad_indices_and_offsets(device, message):
    values, number = BAD_GROUPINGS[message]
    make = Grouping if message.startswith("index") else Grouping.from_offsets
    with raises_index_error(rf"Grouping.*\(\): {message}"):
        grouping = make(torch.tensor(values, device=device), number)
    if device == "cuda":
        assert_spoiled(grouping)


def test_bad_arguments_are_named(device):
    index = torch.zeros(4, dtype=torch.int64, device=device)
    grouping, src = Grouping(index, 2), torch.ones(4, 3, device=device)
    weights = src[:, 0]
    calls = {
        "index must be int32 or int64": lambda: Grouping(weights, 2),
        "index must be 1-D": lambda: Grouping(index[None], 2),
        "size must not be negative": lambda: Grouping(index, -1),
        "offsets must be 1-D": lambda: Grouping.from_offsets(index[None], 0),
        "offsets must not be empty": lambda: Grouping.from_offsets(index[:0], 0),
        "count must not be negative": lambda: Grouping.from_offsets(index, -1),
        "median": lambda: grouping.reduce(src, "median"),
        "src must have at least one dim": lambda: grouping.reduce(src[0, 0]),
        "src must have 4 rows": lambda: grouping.reduce(src[:3]),
        "src must have 2 rows": lambda: grouping.gather(src),
        "same number of updates": lambda: grouping.reduce(src, gather=Grouping(index[:3], 4)),
        "gather must be a Grouping": lambda: grouping.reduce(src, gather=index),
        "cannot be fused": lambda: grouping.reduce(src[:2], "prod", gather=grouping),
        "needs a real src": lambda: grouping.reduce(src.cfloat(), "amax"),
        "weights need reduce": lambda: grouping.reduce(src, "amax", weights=weights),
        "same floating-point dtype": lambda: grouping.reduce(src, weights=weights.double()),
        "weights must be 1-D": lambda: grouping.reduce(src, weights=src[:, :2]),
        "weights must have 4 rows": lambda: grouping.reduce(src, weights=weights[:3]),
    }
    if device == "cuda":
        calls["src is on cpu"] = lambda: grouping.reduce(src.cpu())
        calls["weights is on cpu"] = lambda: grouping.reduce(src, weights=weights.cpu())
    for message, call in calls.items():
        with pytest.raises((RuntimeError, TypeError, ValueError), match=message):
            call()


def test_opcheck(device):
    graph = Graph(device, 6, 3, 4)
    groups, gather = graph.by_target._tensors, graph.by_source._tensors
    x, out, src = (variable(device, rows, 2) for rows in (4, 3, 6))
    index = graph.target.to(device)
    for op, *arguments in [
        (detops._group_index, index, 3),
        (detops._group_offsets, torch.tensor([[0, 2], [1, 3]], device=device), 4, True, "test"),
        (detops._group_reduce, x, groups, gather, variable(device, 6), "mean"),
        (detops._group_reduce, src, groups, [], None, "amax"),
        (detops._group_dot, out, x, groups, gather),
        (detops._group_match, x, out.detach(), x.detach(), groups, gather),
        (detops._group_winners, src, groups, True, "test"),
        (detops._scatter_winners, out, 0, as_rows(index, src), src, False, True, "test"),
    ]:
        torch.library.opcheck(op, arguments)


def layer(x, weights, by_target, by_source):
    hidden = by_target.reduce(x, "mean", gather=by_source, weights=weights)
    return by_source.reduce(by_target.gather(hidden), "amax")


def run_layer(function, x, weights, *rest):
    result = function(x, weights, *rest)
    return result, *torch.autograd.grad(result, (x, weights), result.detach())


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_one_compiled_graph_serves_every_size(device, backend):
    def model(x, weights, offsets, by_source):
        return layer(x, weights, Grouping.from_offsets(offsets, weights.size(0)), by_source)

    torch.compiler.reset()
    compiled = torch.compile(model, backend=backend, fullgraph=True, dynamic=True)
    for edges, nodes in [(20, 6), (33, 9)]:
        graph = Graph(device, edges, nodes + 5, nodes, "sorted")
        offsets = offsets_of(graph.target, nodes + 5).to(device)
        arguments = variable(device, nodes, 3), variable(device, edges), offsets, graph.by_source
        with torch._dynamo.config.patch(error_on_recompile=True):
            results = run_layer(compiled, *arguments)
        for actual, expected in zip(results, run_layer(model, *arguments), strict=True):
            assert_same_bytes(actual, expected)


@pytest.mark.cuda
def test_a_cuda_graph_replays_grouping_forward_and_backward():
    def step():
        return run_layer(layer, x, weights, Grouping(target, 50), Grouping(source, 50))

    target, source = torch.randint(50, (2, 5000), device="cuda")
    x, weights = variable("cuda", 50, 16), variable("cuda", 5000)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # Capture also fails on any wait for the stream.
        captured = step()
    for _ in range(2):
        target.random_(50)
        x.detach().normal_()
        graph.replay()
        for actual, expected in zip(captured, step(), strict=True):
            assert_same_bytes(actual, expected)
