"""PyTorch's own samples for grid_sample, with and without the patch."""

import pytest
import torch
from exact import FLOATS

import torchops

pytest.importorskip("expecttest", reason="torch.testing._internal imports it")
# Larger samples take PyTorch's 16-bit CPU kernels seconds each.
MAX_CPU_ELEMENTS = 30_000


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_opinfo_samples(device, dtype):
    from torch.testing._internal.common_methods_invocations import op_db

    # PyTorch's errors follow the largest values. Its CPU kernels compute even the weights of 16-bit
    # types in 16 bits, so they are a rough guide; test_grid_sample.py checks those types by bytes.
    units = 64 if dtype.itemsize > 2 else 8 if device == "cuda" else 32
    tolerance = units * torch.finfo(dtype).eps
    checked = 0
    for op in (op for op in op_db if "grid_sample" in op.name):
        for sample in op.sample_inputs(device, dtype, requires_grad=True):
            inputs = sample.input, sample.args[0]
            if device == "cpu" and max(map(torch.numel, inputs)) > MAX_CPU_ELEMENTS:
                continue
            out = op(sample.input, *sample.args, **sample.kwargs)
            gradient = torch.randn_like(out)
            expected = stock_gradients(op, sample, gradient)
            with torchops.patch() as patch:
                actual = torch.autograd.grad(out, inputs, gradient)
            assert patch.served and not patch.passed
            for ours, theirs in zip(actual, expected, strict=True):
                assert ours.stride() == theirs.stride()
                bound = tolerance * theirs.abs().max().item()
                torch.testing.assert_close(ours, theirs.to(dtype), rtol=0, atol=bound)
            checked += 1
    assert checked > 50


def stock_gradients(op, sample, gradient):
    """CUDA's backward kernel rounds 16-bit positions, which its forward kernel does not."""
    widens = gradient.is_cuda and gradient.itemsize == 2
    x, grid, gradient = (
        t.float() if widens else t for t in (sample.input, sample.args[0], gradient)
    )
    return torch.autograd.grad(op(x, grid, *sample.args[1:], **sample.kwargs), (x, grid), gradient)
