"""The slow reference of var, std, norm and logsumexp."""

import math
from fractions import Fraction

import torch
from exact import round_once, tensor_of

import torchops

SPREADS = ["var", "std", "norm"]
STATISTICS = [*SPREADS, "logsumexp"]


def rounded_root(square, dtype):
    """The `dtype` value nearest to the root of a Fraction."""
    places = max(128 - (square.numerator.bit_length() - square.denominator.bit_length()) // 2, 0)
    scaled = square * 4**places
    root = math.isqrt(math.floor(scaled))
    # No rounding boundary lies strictly between two such roots.
    return round_once(Fraction(2 * root + (root * root != scaled), 2 << places), dtype)


def spread_from_sums(total, squares, count, reduce, dtype, correction=1):
    """The result for terms with this exact sum and sum of squares."""
    if reduce == "norm":
        return rounded_root(squares, dtype)
    spread, degrees = squares - total * total / count, Fraction(max(count - correction, 0))
    if degrees == 0:
        return math.inf if spread else math.nan
    return (round_once if reduce == "var" else rounded_root)(spread / degrees, dtype)


def exact_spread(terms, reduce, dtype, correction=1):
    if not all(map(math.isfinite, terms)):
        return math.inf if reduce == "norm" and not any(map(math.isnan, terms)) else math.nan
    ratios = [term.as_integer_ratio() for term in terms]
    unit = max(bottom for _, bottom in ratios)
    whole = [top * (unit // bottom) for top, bottom in ratios]
    total, squares = Fraction(sum(whole), unit), Fraction(sum(n * n for n in whole), unit * unit)
    return spread_from_sums(total, squares, len(terms), reduce, dtype, correction)


def statistics_of(rows, reduce, correction=1):
    """Of each row of a CPU tensor.

    logsumexp has no exact value to compare bytes with. Its own tests bound the error; here it is
    the CPU's result for the sorted terms, which every order, layout and device must give.
    """
    if reduce == "logsumexp":
        return torchops.reduce_axis(rows.sort(1).values.contiguous(), 1, reduce)
    if rows.is_complex():
        rows = torch.view_as_real(rows).flatten(1)
    results = [exact_spread(row, reduce, rows.dtype, correction) for row in rows.tolist()]
    return tensor_of(results, rows.dtype)


def tied_norms(outputs, terms, dtype):
    """Rows of 4 terms or more whose norms lie halfway between two values, so no proof holds.

    For an even t, (t + 1)² = 1 + 2t + t², and t = 2^p makes t + 1 a tie. 2t is a square for odd p,
    and otherwise the sum of two equal ones.
    """
    precision = 2 - math.frexp(torch.finfo(dtype).eps)[1]
    half = 2.0 ** ((precision + 1) // 2)
    rows = torch.zeros(outputs, terms, dtype=dtype)
    rows[:, 0], rows[:, 1], rows[:, -1] = 1, half, 2.0**precision
    if precision % 2 == 0:
        rows[:, 2] = half
    return rows
