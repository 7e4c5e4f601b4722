"""nll_loss, cross_entropy and ctc_loss under the patch."""

import itertools
import math
from fractions import Fraction

import pytest
import torch
import torch.nn.functional as F
from derivative_checks import leaves
from exact import (
    FLOATS,
    assert_same_bytes,
    make_data,
    raises_index_error,
    round_once,
    tensor_of,
    total,
)

import torchops

REDUCTIONS = ["mean", "sum", "none"]


def reference_nll(scores, labels, weights, reduction):
    """The loss, and its gradient for a gradient of one. Label 1 is ignored."""
    dtype = scores.dtype
    wide = torch.promote_types(dtype, torch.float32)
    at_labels = labels.unsqueeze(1)
    each = torch.where(labels == 1, 0, weights.to(wide)[labels])
    terms = torch.where(labels == 1, 0, -each * scores.to(wide).gather(1, at_labels).squeeze(1))
    divisor = total(each.flatten().tolist()) if reduction == "mean" else 1
    loss = terms.to(dtype)
    if reduction != "none":
        loss = tensor_of(round_once(total(terms.flatten().tolist()) / divisor, dtype), dtype)
    divisor = Fraction(float(divisor))
    by_class = tensor_of(
        [round_once(-Fraction(w) / divisor, dtype) for w in weights.tolist()], dtype
    )
    by_class[1] = 0
    return loss, torch.zeros_like(scores).scatter_(1, at_labels, by_class[at_labels])


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("shape", [(37, 5), (4096, 3), (4097, 3), (2, 4, 9, 7), (2, 3, 11)])
def test_nll_loss_is_exact(device, dtype, shape):
    labels = torch.randint(shape[1], (shape[0], *shape[2:]))
    kinds = ["normal", "cancelling", "subnormal", "ties"] if shape[0] < 100 else ["normal"]
    for kind, reduction, weighted in itertools.product(kinds, REDUCTIONS, [False, True]):
        scores = make_data(shape, dtype, kind)
        weights = (
            (torch.rand(shape[1]) + 0.01).to(dtype)
            if weighted
            else torch.ones(shape[1], dtype=dtype)
        )
        expected = reference_nll(scores, labels, weights, reduction)
        x = scores.to(device).requires_grad_()
        with torchops.patch() as patch:
            weight = weights.to(device) if weighted else None
            loss = F.nll_loss(x, labels.to(device), weight, ignore_index=1, reduction=reduction)
            loss.backward(torch.ones_like(loss))
        assert_same_bytes(loss, expected[0])
        assert_same_bytes(x.grad, expected[1])
        assert len(patch.served) >= 2 and not patch.passed


def test_a_float16_mean_over_many_pixels(device):
    for side in (200, 256):
        x = torch.full((1, 2, side, side), -2.0, dtype=torch.float16, device=device)
        labels = torch.zeros(1, side, side, dtype=torch.long, device=device)
        with torchops.patch():
            loss = F.nll_loss(x.requires_grad_(), labels)
            loss.backward()
        assert loss == 2
    assert (x.grad[:, 0] == -(2.0**-16)).all() and not x.grad[:, 1].any()


@pytest.mark.sanitize
@pytest.mark.parametrize("samples", [6, 5000])
def test_a_loss_that_no_interval_proves(device, samples):
    scores = torch.zeros(samples, 2)
    scores[:5, 0] = torch.tensor([1e38, 1e10, 1e-30, -1e38, -1e10])
    labels = torch.zeros(samples, dtype=torch.long)
    with torchops.patch():
        loss = F.nll_loss(scores.to(device), labels.to(device))
    assert_same_bytes(loss, reference_nll(scores, labels, torch.ones(2), "mean")[0])


def test_weights_of_any_sign_and_range(device):
    for weights in ([1e30, 1e-30, -3.0], [-1.0, -2.0, 1e-20]):
        scores, weights = torch.randn(6, 3), torch.tensor(weights)
        labels = torch.tensor([0, 2, 2, 1, 0, 2])
        with torchops.patch():
            loss = F.nll_loss(*(t.to(device) for t in (scores, labels, weights)), ignore_index=1)
        assert_same_bytes(loss, reference_nll(scores, labels, weights, "mean")[0])


def loss_and_gradient(function, x, *arguments, **options):
    x = x.detach().requires_grad_()
    loss = function(x, *arguments, **options)
    grad = torch.arange(1, loss.numel() + 1).view(loss.shape).to(loss)
    return loss, torch.autograd.grad(loss, x, grad)[0]


def assert_as_stock(*arguments, **options):
    expected = loss_and_gradient(*arguments, **options)
    with torchops.patch() as patch:
        actual = loss_and_gradient(*arguments, **options)
    torch.testing.assert_close(actual, expected, equal_nan=True, check_stride=True)
    assert not patch.passed
    return patch.served


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_unusual_calls_are_as_in_pytorch(device, reduction):
    def labels(*shape, value=1):
        return torch.full(shape, value, device=device)

    image = torch.randn(2, 3, 4, 5, device=device, dtype=torch.float64)
    cases = [
        (image[0, :, 0, 0], labels()),
        (image[:0, :, 0, 0], labels(0)),
        (image[:, :, 0, 0], labels(2, value=-100)),
        (image[:, :, 0, 0], labels(2).byte()),
        (image[:, :, 0, 0].T, labels(6)[::2]),
        (image[..., 1:], labels(2, 4, 4).mT),
        (image[..., :1], labels(2, 4, 1)),
        (image - math.inf, labels(2, 4, 5)),
    ]
    for scores, target in cases:
        assert_as_stock(F.nll_loss, scores, target, reduction=reduction)
    weight = torch.rand(3, device=device, dtype=torch.float64)
    options = {"reduction": reduction, "label_smoothing": 0.1}
    assert_as_stock(F.cross_entropy, image, labels(2, 4, 5), weight, **options)


def test_second_derivatives(device):
    labels = torch.tensor([0, 2, 1], device=device)
    with torchops.patch():
        assert torch.autograd.gradgradcheck(
            lambda x: F.cross_entropy(x, labels), leaves(device, (3, 4))
        )


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_a_bad_label_is_an_index_error(device, reduction):
    x, labels = torch.randn(3, 4, device=device), torch.tensor([0, 7, 1], device=device)
    with torchops.patch(), raises_index_error("index 7 at position 1"):
        F.nll_loss(x, labels, reduction=reduction)


def test_bad_arguments_get_the_errors_of_pytorch(device):
    x, labels = torch.randn(3, 4, device=device), torch.zeros(3, dtype=torch.long, device=device)
    with torchops.patch(strict=True):
        with pytest.raises(RuntimeError, match="weight tensor"):
            F.nll_loss(x, labels, torch.ones(5, device=device))
        with pytest.raises(RuntimeError, match="Float"):
            F.nll_loss(x, labels.float())


@pytest.mark.sanitize
@pytest.mark.parametrize("zero_infinity", [False, True])
@pytest.mark.parametrize("joined", [False, True])
def test_ctc_gradient_is_that_of_pytorch(device, zero_infinity, joined):
    # The last sequence is too short for its target, unless that gets no gradient.
    input_lengths, target_lengths = [20, 13, 9, 20, 3 if zero_infinity else 20], [8, 3, 0, 1, 6]
    targets = torch.randint(3, (5, 8), device=device)
    if joined:
        targets = torch.cat([row[:n] for row, n in zip(targets, target_lengths, strict=True)])
    x = torch.randn(5, 20, 4, dtype=torch.float64, device=device).log_softmax(2).transpose(0, 1)
    options = {"blank": 3, "reduction": "none", "zero_infinity": zero_infinity}
    expected = loss_and_gradient(F.ctc_loss, x, targets, input_lengths, target_lengths, **options)
    for kind in (list, torch.tensor):
        lengths = kind(input_lengths), kind(target_lengths)
        with torchops.patch() as patch:
            actual = loss_and_gradient(F.ctc_loss, x, targets, *lengths, **options)
        torch.testing.assert_close(actual, expected)
        assert patch.served["ctc_loss_backward"] == 1


@pytest.mark.parametrize("labels", [511, 512])
def test_ctc_with_more_states_than_threads(device, labels):
    x = torch.randn(700, 1, 9, dtype=torch.float64, device=device).log_softmax(2)
    targets = torch.randint(1, 9, (1, labels), device=device)
    assert "ctc_loss_backward" in assert_as_stock(F.ctc_loss, x, targets, [700], [labels])


def test_ctc_without_an_alignment_has_a_nan_gradient(device):
    x = torch.randn(2, 1, 4, device=device).log_softmax(2)
    with torchops.patch():
        loss, grad = loss_and_gradient(F.ctc_loss, x, x.new_ones(1, 2).long(), [2], [2])
    assert loss == math.inf and grad.isnan().all()


def test_ctc_repeats_whatever_the_batch(device):
    x = torch.randn(60, 40, 5, device=device).log_softmax(2)
    targets = torch.randint(1, 5, (40, 20), device=device)

    def gradient(size):
        arguments = x[:, :size], targets[:size], [60] * size, [20] * size
        return loss_and_gradient(F.ctc_loss, *arguments, reduction="sum")[1][:, :16]

    with torchops.patch():
        assert_same_bytes(gradient(40), gradient(16))
