"""Reductions of tensors too large for CI."""

from fractions import Fraction

import pytest
import torch
from exact import assert_same_bytes, round_once, tensor_of

import torchops

pytestmark = pytest.mark.large
PAST_INT32 = 2**31 + 1000


def exact_column_sums(x):
    """Of positive float32 values from 2^-80 to 1, added as integers in digits of 27 bits."""
    rest = x.double()
    totals = [Fraction(0)] * x.shape[1]
    for place in range(1, 5):
        rest *= 2**27
        digits = rest.floor()
        rest -= digits
        sums = digits.long().sum(0).tolist()
        totals = [t + Fraction(s, 2 ** (27 * place)) for t, s in zip(totals, sums, strict=True)]
    assert not rest.any()
    return totals


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_column_sums_of_inverse_squares(device, dtype):
    counts = torch.arange(1, 1_282_200 * 128 + 1, device=device, dtype=torch.float64)
    x = counts.square_().reciprocal_().to(dtype).view(-1, 128)
    del counts
    expected = tensor_of([round_once(total, dtype) for total in exact_column_sums(x)], dtype)
    assert_same_bytes(torchops.reduce_axis(x, 0), expected)
    assert_same_bytes(torchops.reduce_axis(x.T, 1), expected)


def test_positions_and_offsets_past_2_to_the_31(device):
    x = torch.ones(PAST_INT32, dtype=torch.float16, device=device)
    x[-5], x[-2] = 3, 3
    assert torchops.argreduce(x, 0).indices.item() == PAST_INT32 - 5
    assert torchops.argreduce(x[1::2], 0).indices.item() == PAST_INT32 // 2 - 3
    assert torchops.argreduce(x.view(-1, 4), 0).indices.tolist()[2] == PAST_INT32 // 4 - 1
    assert torchops.argreduce(x.view(-1, 8), 1).indices[-2:].tolist() == [0, 3]
    assert torchops.reduce_axis(x, 0, dtype=torch.float32).item() == 2**31 + 1024
    assert torchops.reduce_axis(x, 0, "mean").item() == 1
    assert torchops.reduce_axis(x.view(torch.int16), 0).item() == 0x3C00 * PAST_INT32 + 2 * 0x600


@pytest.mark.cuda
def test_more_than_2_to_the_31_outputs():
    x = torch.zeros(2, PAST_INT32, dtype=torch.uint8, device="cuda")
    x[1, -1] = 7
    for view, dim in ((x, 0), (x.view(-1, 2), 1), (x[:, 1:], 0)):
        result = torchops.reduce_axis(view, dim, "amax")
        assert result[-1] == 7
        assert not result[:-1].any()


@pytest.mark.cuda
def test_an_exact_redo_of_one_huge_row():
    x = torch.ones(PAST_INT32, dtype=torch.bfloat16, device="cuda")
    x[0], x[-1] = 2.0**120, -(2.0**120)
    assert torchops.reduce_axis(x, 0, dtype=torch.float32).item() == 2**31 + 1024
