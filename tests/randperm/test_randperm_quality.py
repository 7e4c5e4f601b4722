"""Statistical tests. Each passes for torchops and for PyTorch, and fails for a weak generator."""

import functools
import itertools
import math

import pytest
import shuffle_statistics as statistics
import torch
from shuffle_statistics import LIMIT, STATISTICS

import torchops

pytestmark = pytest.mark.slow

# Powers of two and primes for each method, and both sides of the switch between them.
SIZES = [7, 64, 1021, 1024, 1025, 1031, 2048]
# Both sides of the switch to fewer rounds, and a prime.
LARGE_SIZES = [2**19, 2**19 + 1, 2**19 + 21]


def name_of(function):
    return function.__name__


def count_for(n):
    return 4000 if n < 100 else 300


def successive_calls(n, count, device):
    return torch.stack([torchops.randperm(n, device=device) for _ in range(count)])


def successive_seeds(n, count, device):
    return torch.stack([torchops.Permutation(n, seed, device)[:] for seed in range(count)])


def control(n, count, device):
    return torch.stack([torch.randperm(n) for _ in range(count)]).to(device)


def few_rounds(n, count, rounds):
    return torch.ops.detops._permutation_batch(n, 0, 0, count, rounds, "cpu")


def shuffled(n, count, draw):
    """Fisher-Yates, with draw(step) as each sample's swap target."""
    sample = torch.arange(n).repeat(count, 1)
    rows = torch.arange(count)
    for step in range(n):
        target = draw(step)
        sample[rows, step], sample[rows, target] = sample[rows, target], sample[rows, step]
    return sample


def with_modulo_bias(n, count, bits):
    return shuffled(n, count, lambda step: torch.randint(1 << bits, (count,)) % (step + 1))


def never_in_place(n, count):
    """A draw that is off by one, which gives single cycles only."""
    return shuffled(n, count, lambda step: torch.randint(max(step, 1), (count,)))


@pytest.mark.parametrize("source", [successive_calls, successive_seeds, control], ids=name_of)
@pytest.mark.parametrize("n", [2, 3, 4, 5, 6])
def test_all_orders_are_equally_likely(source, n, device):
    sample = source(n, max(1000, 8 * math.factorial(n)), device)
    assert statistics.all_orders(sample) < LIMIT


@pytest.mark.parametrize("source", [successive_calls, successive_seeds, control], ids=name_of)
@pytest.mark.parametrize("n", SIZES)
def test_statistics(source, n, device):
    sample = source(n, count_for(n), device)
    scores = {name_of(statistic): statistic(sample) for statistic in STATISTICS}
    assert max(scores.values()) < LIMIT, scores


@pytest.mark.parametrize("n", LARGE_SIZES)
def test_statistics_of_large_sizes(n, device):
    sample = successive_seeds(n, 2 if device == "cpu" else 32, device)
    # Counts over a whole permutation say nothing of so few; on the CPU they are slow as well.
    chosen = STATISTICS if device == "cuda" else [*STATISTICS[:4], statistics.neighbours]
    scores = {name_of(statistic): statistic(sample) for statistic in chosen}
    assert max(scores.values()) < LIMIT, scores


WEAK_GENERATORS = [
    (statistics.all_orders, functools.partial(with_modulo_bias, 3, 1000, bits=2)),
    (statistics.all_orders, functools.partial(with_modulo_bias, 6, 5760, bits=3)),
    (statistics.position_against_value, functools.partial(with_modulo_bias, 64, 4000, bits=7)),
    (statistics.adjacent_pairs, functools.partial(few_rounds, 1031, 300, rounds=2)),
    (statistics.one_bit_pairs, functools.partial(few_rounds, 2048, 300, rounds=2)),
    (statistics.one_bit_pairs, functools.partial(few_rounds, 1025, 300, rounds=4)),
    (statistics.fixed_points, functools.partial(few_rounds, 1025, 300, rounds=2)),
    (statistics.fixed_points, functools.partial(never_in_place, 64, 4000)),
    (statistics.cycles, functools.partial(never_in_place, 64, 4000)),
    (statistics.inversions, functools.partial(with_modulo_bias, 64, 4000, bits=7)),
    (statistics.parity, functools.partial(never_in_place, 64, 4000)),
    (statistics.neighbours, functools.partial(with_modulo_bias, 64, 4000, bits=2)),
]


@pytest.mark.parametrize(
    ("statistic", "generate"),
    WEAK_GENERATORS,
    ids=lambda value: name_of(getattr(value, "func", value)),
)
def test_a_weak_generator_fails(statistic, generate):
    assert statistic(generate()) > LIMIT


def test_a_seed_that_only_shifts_the_draws_fails():
    """Each of these permutations is uniform, so only the test of neighbours can object."""
    draws = torch.rand(300 // 2, 1, 1024) + torch.tensor([[0.0], [0.001]])
    assert statistics.neighbours((draws % 1).view(300, 1024).argsort(1)) > LIMIT


def test_the_counts_match_their_definitions():
    orders = list(itertools.permutations(range(5)))
    sample = torch.tensor(orders)
    inverted = [sum(a > b for a, b in itertools.combinations(order, 2)) for order in orders]
    assert statistics.count_inversions(sample).tolist() == inverted
    # The Stirling numbers of the first kind.
    assert statistics.count_cycles(sample).bincount().tolist() == [0, 24, 50, 35, 10, 1]
