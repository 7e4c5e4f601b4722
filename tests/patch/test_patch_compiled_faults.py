"""Programs on which Inductor's own passes go wrong, compiled under the patch."""

import pytest
import torch
from exact import assert_same_bytes
from torch._inductor.utils import run_and_get_code

import torchops

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


def test_an_input_is_rearranged_after_a_scatter_into_it(device):
    def update(flipped, rolled, twice, kept, index, src):
        flipped.index_add_(0, index, src)
        flipped.copy_(flipped.flip(0))
        rolled[index] = 1.0
        rolled.copy_(rolled.roll(1, 0) + 1)
        twice.index_add_(0, index, src).index_add_(0, index, src)
        twice.copy_(twice.flip(0))
        kept.index_add_(0, index, src).index_add_(0, index, src)

    index, src = torch.tensor([0, 1, 1], device=device), torch.randn(3, 32, device=device)
    eager = [torch.randn(4, 32, device=device) for _ in range(4)]
    compiled = [x.clone() for x in eager]
    with torchops.patch(strict=True):
        update(*eager, index, src)
        _, (code,) = run_and_get_code(torch.compile(update), *compiled, index, src)
    assert_same_bytes(torch.stack(compiled), torch.stack(eager))
    assert code.count("index_add_.default(arg") == 2  # `kept` is still written in place


def test_rows_are_shuffled_by_randperm(device):
    def shuffle_and_sample(x):
        shuffled = x[torch.randperm(len(x), device=x.device)]
        return shuffled, x[torch.randperm(len(x), device=x.device)[:5]]

    x = torch.randn(50, 3, device=device)
    results = []
    with torchops.patch(strict=True, randperm=True) as patch:
        for function in (shuffle_and_sample, torch.compile(shuffle_and_sample, fullgraph=True)):
            torch.manual_seed(1)
            results.append(torch.cat(function(x)))
    assert_same_bytes(*results)
    assert patch.served["randperm"] == 4
