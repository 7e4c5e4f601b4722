"""Derivatives: right by finite differences, equal to PyTorch's at ties and zeros, and exact."""

import math
from fractions import Fraction

import pytest
import torch
from derivative_checks import check_derivatives, leaves
from exact import FLOATS, assert_same_bytes, make_data, round_once, tensor_of
from scatter_reference import REDUCES, has_reduce, make_index, reference_scatter
from torch.autograd import gradcheck, gradgradcheck

import torchops

detops = torch.ops.detops
with_and_without_self = pytest.mark.parametrize("include_self", [True, False])


@pytest.mark.parametrize("reduce", REDUCES)
@with_and_without_self
@pytest.mark.parametrize("form", ["rows", "smaller index", "in place on a view", "complex"])
def test_derivatives_match_finite_differences(device, reduce, include_self, form):
    dtype = torch.complex128 if form == "complex" else torch.float64
    dtype = dtype if has_reduce(dtype, reduce) else torch.float64
    index = torch.tensor([[0, 2], [2, 2], [0, 1], [2, 0]], device=device)
    index = index[:, :1].expand(4, 3) if form == "rows" else index

    def scattered(target, src):
        if form != "in place on a view":
            return torchops.det_scatter(target, 0, index, src, reduce, include_self=include_self)
        base = target.clone()
        detops.det_scatter_(base[1:], 0, index, src, reduce, include_self=include_self)
        return base

    check_derivatives(scattered, leaves(device, (4, 3), (5, 3), dtype=dtype))


def test_scatter_add_has_the_same_derivatives(device):
    index = make_index((2, 5), 3).to(device)
    inputs = leaves(device, (2, 3), (2, 5))
    check_derivatives(lambda x, src: torchops.scatter_add(x, -1, index, src), inputs)
    check_derivatives(lambda x, src: detops.scatter_add_(x * 1, -1, index, src), inputs)


@with_and_without_self
def test_products_with_zeros_have_right_first_and_second_derivatives(device, include_self):
    index = torch.tensor([0, 0, 1, 1, 1, 2, 2, 2, 3, 4, 4], device=device)
    target, src = (
        torch.tensor(values, dtype=torch.float64, device=device, requires_grad=True)
        for values in ([2, 3, 5, 0, 0, 0], [0, 6, 0, 0, 7, 0, 0, 0, 4, 0, 9])
    )

    def product(target, src):
        return torchops.det_scatter(target, 0, index, src, "prod", include_self=include_self)

    assert gradcheck(product, (target, src), check_forward_ad=True)
    assert gradgradcheck(product, (target, src))


def src_gradient(device, reduce, old, terms, scatter=torchops.det_scatter, **options):
    src = torch.tensor(terms, device=device, requires_grad=True)
    index = torch.zeros(len(terms), dtype=torch.int64, device=device)
    scatter(torch.tensor([old], device=device), 0, index, src, reduce, **options).backward()
    return src.grad.tolist()


def test_known_gradients(device):
    assert src_gradient(device, "prod", 1.0, [0.0, 6.0]) == [6, 0]
    assert src_gradient(device, "amax", 0.0, [6.0, 6.0]) == [0.5, 0.5]
    assert src_gradient(device, "amax", 6.0, [6.0, 1.0]) == [0.5, 0]
    # An excluded `self` is no tie, and an overwritten update has no effect.
    assert src_gradient(device, "amax", 6.0, [6.0, 1.0], include_self=False) == [1, 0]
    assert src_gradient(device, "set", 0.0, [1.0, 2.0, 3.0]) == [0, 0, 1]


def test_compiled_amax_over_minus_infinity(device):
    compiled = torch.compile(torchops.det_scatter, backend="aot_eager", fullgraph=True)
    gradient = src_gradient(device, "amax", -math.inf, [2.0, 7.0], compiled, include_self=False)
    assert gradient == [0, 1]


@pytest.mark.parametrize("reduce", ["sum", "mean", "prod", "amax", "amin"])
@with_and_without_self
def test_gradients_equal_pytorchs_at_ties_zeros_and_nan(device, reduce, include_self):
    # Powers of two multiply and divide without rounding.
    choices = torch.tensor([0.0, 1.0, 2.0, -2.0, 4.0], dtype=torch.float64)
    target, src = (choices[torch.randint(5, shape)] for shape in [(40, 3), (90, 3)])
    if not include_self:
        target += 0.25  # PyTorch counts an excluded `self` among the ties
    if reduce != "prod":
        src[0, 0] = math.nan
    index, grad = make_index((90, 3), 40), torch.randn(40, 3, dtype=torch.float64)

    def gradients(scatter, where):
        inputs = [tensor.to(where, copy=True).requires_grad_() for tensor in (target, src)]
        result = scatter(
            inputs[0], 0, index.to(where), inputs[1], reduce, include_self=include_self
        )
        return [x.cpu() for x in torch.autograd.grad(result, inputs, grad.to(where))]

    ours, stock = gradients(torchops.det_scatter, device), gradients(torch.scatter_reduce, "cpu")
    torch.testing.assert_close(ours, stock, rtol=0, atol=0, equal_nan=True)


def test_an_empty_index_gives_src_a_zero_gradient(device):
    target, src = leaves(device, (3,), (2,))
    index = torch.empty(0, dtype=torch.int64, device=device)
    for reduce in REDUCES:
        result = torchops.det_scatter(target, 0, index, src, reduce, include_self=False)
        gradients = torch.autograd.grad(result.sum(), (target, src))
        assert [gradient.tolist() for gradient in gradients] == [[1, 1, 1], [0, 0]]


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("reduce", ["mean", "amax"])
def test_gradients_divide_by_the_true_count_and_round_once(device, dtype, reduce):
    count = 8_195  # more than the 16-bit types hold
    src = torch.ones(count, 1, dtype=dtype, device=device).expand(count, 24).requires_grad_()
    index = torch.zeros(1, 1, dtype=torch.int64, device=device).expand(src.shape)
    grad = make_data((1, 24), dtype, "wide")
    result = torchops.det_scatter(src.new_zeros(1, 24), 0, index, src, reduce, include_self=False)
    (gradient,) = torch.autograd.grad(result, src, grad.to(device))
    shares = [round_once(Fraction(value) / count, dtype) for value in grad[0].tolist()]
    assert_same_bytes(gradient, tensor_of(shares, dtype).expand(src.shape))


def test_the_second_backward_pass_sums_exactly(device):
    target, src, grad = leaves(device, (3,), (200,), (3,), dtype=torch.float32)
    index = make_index((200,), 3).to(device)
    result = torchops.scatter_add(target, 0, index, src)
    (gradient,) = torch.autograd.grad(result, src, grad, create_graph=True)
    terms = make_data((200,), torch.float32, "cancelling")
    (second,) = torch.autograd.grad(gradient, grad, terms.to(device))
    assert_same_bytes(second, reference_scatter(torch.zeros(3), 0, index, terms))


def test_autograd_notices_in_place_calls(device):
    target, src = leaves(device, (3,), (3,))
    index = torch.arange(3, device=device)
    with pytest.raises(RuntimeError, match="leaf Variable that requires grad"):
        detops.scatter_add_(target, 0, index, src)
    saved = target.exp()
    loss = saved.sum()
    with torch.no_grad():
        detops.scatter_add_(saved, 0, index, src)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    loss = torchops.scatter_add(target, 0, index, src).sum()
    index.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_second_backward_needs_a_retained_graph(device):
    target, src = leaves(device, (3,), (3,))
    loss = torchops.det_scatter(target, 0, torch.arange(3, device=device), src, "amax").sum()
    loss.backward()
    with pytest.raises(RuntimeError, match="backward through the graph a second time"):
        loss.backward()


def test_a_long_chain_is_freed_without_recursion():
    value, index = torch.zeros(1, requires_grad=True), torch.zeros(1, dtype=torch.int64)
    src = torch.ones(1)
    for _ in range(30_000):
        value = detops.scatter_add.default(value, 0, index, src)
    assert value.item() == 30_000
    del value
