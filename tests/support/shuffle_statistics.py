"""How far a sample of permutations, a (count, n) int64 tensor, is from a uniform one.

Each function returns a score in standard deviations: near 0 for uniform permutations, and
seldom above 4. Means and variances are the exact ones for a uniform permutation.
"""

import math

import torch

LIMIT = 5.0
BINS = 32


def chi_square_score(statistic, freedom):
    """By Wilson and Hilferty's cube root. Counts that are too even score as well."""
    spread = 2 / (9 * freedom)
    return abs((statistic / freedom) ** (1 / 3) - 1 + spread) / math.sqrt(spread)


def evenness(counts):
    expected = counts.sum().item() / len(counts)
    return chi_square_score(
        (counts.double() - expected).square().sum().item() / expected, len(counts) - 1
    )


def difference_evenness(first, second, n):
    """Two different elements differ by 1 ... n - 1 modulo n, all equally often."""
    return evenness(torch.bincount(((second - first) % n).flatten(), minlength=n)[1:])


def moments(values, mean, variance):
    """Scores the mean and, given enough values, the variance."""
    standard = (values.double() - mean) / math.sqrt(variance)
    score = abs(standard.mean().item())
    if len(values) >= 256:
        # The square's variance is 2 for a normal value and 3 for the number of fixed points.
        score = max(score, abs(standard.square().mean().item() - 1) / math.sqrt(3))
    return score * math.sqrt(len(values))


def positions_of(sample):
    return torch.arange(sample.size(1), device=sample.device)


def all_orders(sample):
    """All n! orders are equally likely."""
    n = sample.size(1)
    codes = (sample * n ** positions_of(sample)).sum(1)
    seen = codes.unique(return_counts=True)[1]
    return evenness(torch.cat([seen, seen.new_zeros(math.factorial(n) - len(seen))]))


def position_against_value(sample):
    """Position and value are independent, both in their leading and in their trailing digits."""
    count, n = sample.shape
    bins = min(n, BINS)
    scores = []
    for label in (positions_of(sample) * bins // n, positions_of(sample) % bins):
        table = torch.bincount((label * bins + label[sample]).flatten(), minlength=bins * bins)
        sizes = torch.bincount(label).double()
        expected = torch.outer(sizes, sizes).flatten() * count / n
        statistic = ((table - expected).square() / expected).sum().item()
        scores.append(chi_square_score(statistic * (n - 1) / n, (bins - 1) ** 2))
    return max(scores)


def adjacent_pairs(sample):
    return difference_evenness(sample[:, :-1], sample[:, 1:], sample.size(1))


def one_bit_pairs(sample):
    """The worst bit, for pairs of positions that differ in that bit alone."""
    n = sample.size(1)
    positions = positions_of(sample)
    scores = []
    for bit in (1 << k for k in range((n - 1).bit_length())):
        lower = positions[(positions & bit == 0) & (positions + bit < n)]
        if len(lower) * len(sample) >= n // 2:  # the top bit may have next to no pairs
            scores.append(difference_evenness(sample[:, lower], sample[:, lower + bit], n))
    return max(scores)


def fixed_points(sample):
    return moments((sample == positions_of(sample)).sum(1), 1, 1)


def count_cycles(sample):
    """Doubles each element's reach until it has seen the least element of its cycle."""
    least, jump = positions_of(sample).expand_as(sample), sample
    for _ in range((sample.size(1) - 1).bit_length()):
        least = torch.minimum(least, least.gather(1, jump))
        jump = jump.gather(1, jump)
    return (least == positions_of(sample)).sum(1)


def cycles(sample):
    terms = 1 / (positions_of(sample).double() + 1)
    return moments(count_cycles(sample), terms.sum().item(), (terms - terms**2).sum().item())


def parity(sample):
    return moments((sample.size(1) - count_cycles(sample)) % 2, 0.5, 0.25)


def count_inversions(sample):
    """A radix sort from the top bit down. A zero passes the ones before it in its group."""
    total = 0
    for k in reversed(range((sample.size(1) - 1).bit_length())):
        bit = (sample >> k) & 1
        ones_before = bit.cumsum(1) - bit - ((sample >> (k + 1)) << k)
        passed = ones_before * (1 - bit)
        total = total + passed.sum(1)
        places = torch.where(
            bit == 1, ((sample >> k) << k) + ones_before, positions_of(sample) - passed
        )
        sample = torch.empty_like(sample).scatter_(1, places, sample)
    return total


def inversions(sample):
    n = sample.size(1)
    return moments(count_inversions(sample), n * (n - 1) / 4, n * (n - 1) * (2 * n + 5) / 72)


def neighbours(sample):
    """Consecutive permutations of the sample are independent."""
    pairs = len(sample) // 2
    first, second = sample[: 2 * pairs : 2], sample[1::2]
    n = sample.size(1)
    shifts = torch.bincount(((second - first) % n).flatten(), minlength=n)
    return max(evenness(shifts), moments((first == second).sum(1), 1, 1))


STATISTICS = [
    position_against_value,
    adjacent_pairs,
    one_bit_pairs,
    fixed_points,
    cycles,
    inversions,
    parity,
    neighbours,
]
