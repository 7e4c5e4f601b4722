"""median and nanmedian with indices take the first of equal elements."""

import math

import pytest
import torch
from exact import FLOATS, INTEGERS, assert_same_bytes

import torchops


def first_median(line, skips_nan):
    nans = [i for i, value in enumerate(line) if math.isnan(value)]
    numbers = sorted(value for value in line if not math.isnan(value))
    if nans and not (skips_nan and numbers):
        return nans[0]
    return line.index(numbers[(len(numbers) - 1) // 2])


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", FLOATS + INTEGERS, ids=str)
def test_the_first_of_equal_elements(device, dtype):
    for length in (1, 2, 9, 32, 33, 300, 9001):
        x = (torch.randn(6, length) * torch.tensor([[0.4], [3], [90], [3], [3], [3]])).round()
        if dtype.is_floating_point:
            x[3, length // 2], x[4] = math.nan, math.nan
            x[5, ::2] = -math.inf
        x = x.to(dtype) if dtype.is_floating_point else x.long().to(dtype)
        for function in (torch.median, torch.nanmedian):
            skips_nan = function is torch.nanmedian
            expected = torch.tensor([first_median(line, skips_nan) for line in x.tolist()])
            with torchops.patch() as patch:
                results = function(x.to(device), 1), function(x.T.contiguous().to(device), 0)
            assert patch.served == {function.__name__: 2}
            for values, indices in results:
                assert_same_bytes(indices, expected)
                assert_same_bytes(values, x[torch.arange(6), expected])


def test_shapes_gradients_and_errors_are_those_of_pytorch(device):
    x = torch.randn(3, 5, 4, 2, device=device).permute(2, 0, 3, 1).requires_grad_()
    calls = [
        lambda: x.median(1, keepdim=True),
        lambda: x[0, 0, 0, 0].median(0),
        lambda: x[:0].nanmedian(-1),
        lambda: torch.autograd.grad(x.median(0).values.sum(), x),
        lambda: torch.median(x.detach(), 2, out=(x.new_empty(0), x.new_empty(0, dtype=torch.long))),
    ]
    for call in calls:
        expected = call()
        with torchops.patch():
            for pair in zip(call(), expected, strict=True):
                assert_same_bytes(*pair)
    with torchops.patch(), pytest.raises(IndexError, match="non-zero size"):
        x[:0].median(0)
