"""Checks of derivatives that several operators' tests share."""

import torch
from exact import assert_same_bytes
from torch.autograd import gradcheck, gradgradcheck


def leaves(device, *shapes, dtype=torch.float64):
    return [torch.randn(shape, dtype=dtype, device=device, requires_grad=True) for shape in shapes]


def check_derivatives(function, inputs):
    options = {"fast_mode": True, "check_batched_grad": True}
    assert gradcheck(
        function, inputs, check_forward_ad=True, check_batched_forward_grad=True, **options
    )
    assert gradgradcheck(function, inputs, check_fwd_over_rev=True, **options)


def assert_same_results_and_gradients(function, other, inputs):
    differentiable = [tensor for tensor in inputs if tensor.requires_grad]
    results = [function(*inputs), other(*inputs)]
    assert_same_bytes(*results)
    grad = torch.randn_like(results[0])
    gradients = [torch.autograd.grad(result, differentiable, grad) for result in results]
    for pair in zip(*gradients, strict=True):
        assert_same_bytes(*pair)
