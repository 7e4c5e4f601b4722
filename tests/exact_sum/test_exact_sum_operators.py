"""The internal operators refuse arguments that their Python callers would never pass."""

import copy

import pytest
import torch
from exact import raises_index_error

import torchops
from torchops._routing import force_strategy, strategies

detops = torch.ops.detops

ONE_AT = 96  # the low bit of the first limb that 1.0 touches, in float32


def digits(planes, sums, device):
    return torch.zeros(planes, sums, dtype=torch.int64, device=device)


@pytest.mark.parametrize(
    ("planes", "low_bit", "term", "slot"),
    [
        (0, ONE_AT, 1.0, 0),
        (1, ONE_AT, 1.0, 0),
        (2, ONE_AT + 32, 1.0, 0),
        (2, ONE_AT, 1e30, 0),
        (2, ONE_AT, float("nan"), 0),
        (2, ONE_AT, 1.0, 3),
        (2, ONE_AT, 1.0, -(2**40)),
    ],
)
def test_a_deposit_without_room_raises(device, planes, low_bit, term, slot):
    terms = torch.full((1, 5000, 1), term, device=device)
    index = torch.full(terms.shape, slot, device=device)
    for strategy in strategies("deposit", device):
        sums = digits(planes, 3, device)
        with force_strategy(strategy), raises_index_error("_deposit_terms"):
            detops._deposit_terms(sums, None, low_bit, terms, index, 3)
        assert not sums.any()


def test_arguments_that_disagree_raise(device):
    ones, sums = torch.ones(1, 4, 1, device=device), digits(2, 1, device)
    index = torch.zeros_like(ones, dtype=torch.int64)
    specials = torch.zeros(3, 1, dtype=torch.uint8, device=device)
    for op, *arguments in [
        (detops._survey_terms, ones[0], None, 1),
        (detops._survey_terms, index, None, 1),
        (detops._survey_terms, ones, index[:, 1:], 1),
        (detops._survey_terms, ones, index, -1),
        (detops._deposit_terms, sums, None, ONE_AT, ones, index, 2),
        (detops._deposit_terms, digits(2, 0, device), None, ONE_AT, ones, None, 0),
        (detops._deposit_terms, sums, None, ONE_AT + 1, ones, None, 1),
        (detops._deposit_terms, sums, specials[:2], ONE_AT, ones, None, 1),
        (detops._deposit_terms, sums, None, 2**32 + ONE_AT, ones, None, 1),
        (detops._spread_terms, ones / 0, None, 2, ONE_AT, 32),
        (detops._spread_terms, ones, specials, 2, ONE_AT, 32),
        (detops._spread_terms, ones, None, 1, 0, 32),
        (detops._spread_terms, index, None, 2, ONE_AT, 32),
        (detops._repack_sums, sums, 0, 0, 2, 0, 32),
        (detops._repack_sums, sums, -(2**31), 32, 2, 2**31 - 1, 32),
        (detops._round_sums, sums, None, 0, 32, torch.int32, 1, None),
        (detops._round_sums, sums, None, 0, 32, torch.float32, -1, None),
        (detops._round_sums, sums, None, 0, 32, torch.float32, 1, ones),
    ]:
        with pytest.raises(RuntimeError, match="ExactSum"):
            op(*arguments)


def test_permutation_operators_refuse_bad_sizes(device):
    place, positions = torch.device(device), torch.zeros(2, dtype=torch.int64, device=device)
    for op, *arguments in [
        (detops._permutation_slice, 5, 0, 0, False, 0, 1, 6, place),
        (detops._permutation_slice, 5, 0, 0, False, 0, 1, -1, place),
        (detops._permutation_slice, 5, 0, 0, False, 4, -(2**62), 2, place),
        (detops._permutation_slice, 2**63 - 1, 0, 0, False, 0, 1, 1, place),
        (detops._permutation_at, positions, -1, 0, 0, False),
        (detops._permutation_at, positions, 0, 0, 0, False),
        (detops._permutation_at, positions, 5, 0, 0, False, 1000),
        (detops._permutation_at, positions.float(), 5, 0, 0, False),
        (detops._permutation_batch, -1, 0, 0, 1, 0, place),
        (detops._permutation_batch, 5, 0, 0, -1, 0, place),
        (detops._permutation_batch, 5, 0, 0, 2**20, 0, place),
    ]:
        with pytest.raises((RuntimeError, IndexError)):
            op(*arguments)
            torchops.raise_pending_errors()


def test_a_shallow_copy_of_a_sum_is_independent(device):
    total = torchops.ExactSum(2, device=device)
    total.add(torch.tensor([1.0, torch.inf], device=device))
    twin = copy.copy(total).add(torch.tensor([1.0, -torch.inf], device=device))
    assert total.round().tolist() == [1, torch.inf]
    assert twin.round()[0] == 2 and twin.round()[1].isnan()


def test_a_shallow_copy_of_a_sampler_is_independent():
    sampler = torchops.PermutationSampler(50)
    order, twin = list(sampler), copy.copy(sampler)
    twin.set_epoch(1, start=3)
    assert list(sampler) == order != list(twin)
