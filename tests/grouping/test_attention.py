"""Weights for each head, softmax and edge scores: bits, derivatives and vmap."""

import math

import pytest
import torch
import torch.nn.functional as F
from exact import FLOATS, assert_same_bytes, exact_sum, make_data, tensor_of
from scatter_reference import make_index, name_of, reference_scatter
from torch.autograd import gradcheck, gradgradcheck

from torchops import Grouping

HALVES = [torch.float16, torch.bfloat16]
# Of the rows, and of the weights or the attention.
MIXES = [(each, each) for each in FLOATS] + [(each, torch.float32) for each in HALVES]
kinds = pytest.mark.parametrize("kind", ["normal", "cancelling", "special"])


class Edges:
    def __init__(self, device, count=14, targets=4, sources=5):
        self.target = make_index((count,), targets - 1)  # the last group stays empty
        self.source = make_index((count,), sources)
        self.by_target = Grouping(self.target.to(device), targets)
        self.by_source = Grouping(self.source.to(device), sources)


def sums_by(index, size, terms):
    spread = index.view(-1, *[1] * (terms.dim() - 1)).expand_as(terms)
    zeros = terms.new_zeros(size, *terms.shape[1:])
    return reference_scatter(zeros, 0, spread, terms, include_self=False)


def channel_sums(terms, dtype=None):
    dtype = dtype or terms.dtype
    sums = [exact_sum(row, dtype) for row in terms.flatten(0, -2).tolist()]
    return tensor_of(sums, dtype).view(terms.shape[:-1])


def run(function, inputs, grad, device):
    leaves = [tensor.clone().to(device).requires_grad_() for tensor in inputs]
    result = function(*leaves)
    return result, *torch.autograd.grad(result, leaves, grad.to(device))


def assert_all_same(results, expected):
    for result, wanted in zip(results, expected, strict=True):
        assert_same_bytes(result, wanted)


@pytest.mark.sanitize
@kinds
@pytest.mark.parametrize(
    ("rows", "weights"), MIXES + [(torch.float32, each) for each in HALVES], ids=name_of
)
def test_weights_for_each_head(device, rows, weights, kind):
    edges = Edges(device)
    for heads, channels in [((), 8), ((3,), 5), ((2, 2), 8)]:
        x, w = make_data((5, *heads, channels), rows, kind), make_data((14, *heads), weights)
        grad = make_data((4, *heads, channels), torch.promote_types(rows, weights))
        sent, sent_back = x[edges.source], grad[edges.target]
        expected = (
            sums_by(edges.target, 4, sent * w[..., None]),
            sums_by(edges.source, 5, (sent_back * w[..., None]).to(rows)),
            channel_sums(sent_back * sent).to(device).to(weights),  # whose NaN is the device's
        )

        def weighted(x, w):
            return edges.by_target.reduce(x, gather=edges.by_source, weights=w)

        assert_all_same(run(weighted, (x, w), grad, device), expected)
        stored = edges.by_target.reduce(sent.to(device), weights=w.to(device))
        assert_same_bytes(stored, expected[0])


@pytest.mark.sanitize
@kinds
@pytest.mark.parametrize(("rows", "result"), MIXES, ids=name_of)
def test_dot(device, rows, result, kind):
    edges = Edges(device)
    for shape in [(3,), (2, 8), (3, 33), (1, 72)]:
        own, other = make_data((4, *shape), rows, kind), make_data((5, *shape), rows).sign()
        grad = make_data((14, *shape[:-1]), result)
        at_targets, at_sources, factor = own[edges.target], other[edges.source], grad.to(rows)
        expected = (
            channel_sums(at_targets * at_sources, result),
            sums_by(edges.target, 4, factor[..., None] * at_sources),
            sums_by(edges.source, 5, factor[..., None] * at_targets),
        )

        def dot(own, other):
            return edges.by_target.dot(own, other, gather=edges.by_source, dtype=result)

        assert_all_same(run(dot, (own, other), grad, device), expected)


@pytest.mark.sanitize
@kinds
@pytest.mark.parametrize(("rows", "wide"), MIXES, ids=name_of)
def test_additive_score(device, rows, wide, kind):
    edges = Edges(device)
    for shape in [(3,), (2, 8), (1, 72)]:
        own, other = make_data((4, *shape), rows, kind), make_data((5, *shape), rows)
        attention, grad = make_data(shape, wide), make_data((14, *shape[:-1]), wide)
        sums = (own[edges.target] + other[edges.source]).requires_grad_()
        hidden = F.leaky_relu(sums, 0.3)
        (passed,) = torch.autograd.grad(hidden, sums, (grad[..., None] * attention).to(rows))
        expected = (
            channel_sums(hidden * attention),
            sums_by(edges.target, 4, passed),
            sums_by(edges.source, 5, passed),
            channel_sums((grad[..., None] * hidden).movedim(0, -1)),
        )

        def score(*inputs):
            gather = edges.by_source
            return edges.by_target.additive_score(*inputs, gather=gather, negative_slope=0.3)

        assert_all_same(run(score, (own, other, attention), grad, device), expected)


def test_softmax(device):
    grouping = Grouping(torch.tensor([2, 0, 2, 0, 3, 3], device=device), 5)
    scores = torch.tensor([1e30, -7, 1e30, -math.inf, 0, math.log(3)], device=device)
    shares = grouping.softmax(torch.stack([scores, scores], 1))
    assert shares[:4].tolist() == [[0.5, 0.5], [1, 1], [0.5, 0.5], [0, 0]]
    assert shares[4:, 0].tolist() == pytest.approx([0.25, 0.75])


@pytest.mark.parametrize("shape", [(0, 3), (2, 0)])
@pytest.mark.parametrize("count", [0, 6])
def test_nothing_to_score(device, count, shape):
    edges = Edges(device, count)
    own, other = torch.ones(4, *shape), torch.ones(5, *shape)
    for function in attention_steps(edges).values():
        result, *gradients = run_step(function, own, other, torch.ones(shape), device)
        assert not result.any()
        assert not any(gradient.any() for gradient in gradients)


def run_step(function, own, other, attention, device):
    leaves = [tensor.to(device).requires_grad_() for tensor in (own, other, attention)]
    result = function(*leaves)
    return result, *torch.autograd.grad(result.sum(), leaves, materialize_grads=True)


def attention_steps(edges):
    """Functions of own, other and attention."""
    by_target, by_source = edges.by_target, edges.by_source

    def dot(own, other, attention):
        return by_target.dot(own, other, gather=by_source)

    def score(own, other, attention):
        return by_target.additive_score(own, other, attention, gather=by_source)

    def attend(own, other, attention):
        weights = by_target.softmax(score(own, other, attention))
        return by_target.reduce(other, "mean", gather=by_source, weights=weights)

    def extreme(own, other, attention):
        return by_target.reduce(other * attention, "amax", gather=by_source) * own

    return {"dot": dot, "score": score, "attend": attend, "extreme": extreme}


steps = pytest.mark.parametrize("name", ["dot", "score", "attend", "extreme"])


def variables(device, *batch):
    shapes = [(4, 2, 3), (5, 2, 3), (2, 3)]
    return [torch.randn(*batch, *shape, dtype=torch.float64, device=device) for shape in shapes]


@steps
def test_derivatives(device, name):
    function = attention_steps(Edges(device))[name]
    inputs = [tensor.requires_grad_() for tensor in variables(device)]
    assert gradcheck(function, inputs, check_forward_ad=True, fast_mode=True)
    assert gradgradcheck(function, inputs, check_fwd_over_rev=True, fast_mode=True)


@steps
def test_vmap_gives_the_bits_of_a_loop(device, name):
    function, batches = attention_steps(Edges(device))[name], variables(device, 3)
    for dims in [(0, 0, 0), (0, None, None), (None, 0, None), (None, None, 0)]:
        inputs = [x if dim == 0 else x[0] for x, dim in zip(batches, dims, strict=True)]
        samples = [
            [x[i if dim == 0 else 0] for x, dim in zip(batches, dims, strict=True)]
            for i in range(3)
        ]
        expected = torch.stack([function(*sample) for sample in samples])
        assert_same_bytes(torch.func.vmap(function, dims)(*inputs), expected)


@steps
def test_jacobians_and_hessians(device, name):
    function, inputs = attention_steps(Edges(device))[name], tuple(variables(device))
    expected = torch.autograd.functional.jacobian(function, inputs)
    for transform in (torch.func.jacrev, torch.func.jacfwd):
        torch.testing.assert_close(transform(function, (0, 1, 2))(*inputs), expected)
    with torch.no_grad():
        torch.testing.assert_close(torch.func.jacrev(function, (0, 1, 2))(*inputs), expected)

    def energy(other):
        return function(inputs[0], other, inputs[2]).square().sum()

    expected = torch.autograd.functional.hessian(energy, inputs[1])
    torch.testing.assert_close(torch.func.hessian(energy)(inputs[1]), expected)


@pytest.mark.parametrize("reduce", ["sum", "mean", "prod", "amax", "set"])
def test_vmap_of_each_reduction(device, reduce):
    grouping, src = Edges(device).by_target, torch.randn(14, 3, device=device)
    batched = torch.func.vmap(lambda src: grouping.reduce(src, reduce), 1, 1)(src)
    assert_same_bytes(batched, grouping.reduce(src, reduce))


def test_opcheck(device):
    edges = Edges(device)
    sides = edges.by_target._tensors, edges.by_source._tensors
    own, other, attention = (x.requires_grad_() for x in variables(device))
    weights = torch.randn(14, 2, device=device, requires_grad=True)
    detops = torch.ops.detops
    for op, *arguments in [
        (detops._group_score, own, other, attention, *sides, 0.2, None),
        (detops._group_dot, own, other, *sides, 1),
        (detops._group_reduce, other.detach().half().requires_grad_(), *sides, weights, "sum"),
    ]:
        torch.library.opcheck(op, arguments)


def test_bad_arguments_are_named(device):
    edges = Edges(device)
    grouping, gather = edges.by_target, edges.by_source
    own, other, attention = variables(device)
    score = grouping.additive_score
    calls = {
        "own must have 4 rows": lambda: grouping.dot(other, other, gather=gather),
        "rows of one shape": lambda: grouping.dot(own, other[:, :1], gather=gather),
        "a dim of channels": lambda: grouping.dot(own[:, 0, 0], other[:, 0, 0], gather=gather),
        "same floating-point dtype": lambda: grouping.dot(own, other.float(), gather=gather),
        "cannot sum terms": lambda: grouping.dot(own, other, gather=gather, dtype=torch.half),
        "gather must be a Grouping": lambda: grouping.dot(own, other, gather=edges.source),
        "the shape of a row": lambda: score(own, other, attention[0], gather=gather),
        "not be narrower": lambda: score(
            own.float(), other.float(), attention.half(), gather=gather
        ),
        "must be floating-point": lambda: grouping.softmax(edges.target.to(device)),
        "leading dims": lambda: grouping.reduce(other, gather=gather, weights=own.new_ones(14, 3)),
    }
    for message, call in calls.items():
        with pytest.raises((RuntimeError, TypeError), match=message):
            call()
