"""Sums built to sit at rounding edges, and the CPU routes that they are sent through."""

import contextlib
import functools
import random
from fractions import Fraction

import torch
from exact import (
    exact_sum,
    format_of,
    round_once,
    tensor_of,
)
from forcing import must_run

import torchops


@contextlib.contextmanager
def threads(count):
    previous = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(previous)


def reduce_columns(terms, reduce, route, include_self):
    """Reduces each column of `terms`. With `include_self`, its first row is the target."""
    target, src = (terms[:1], terms[1:]) if include_self else (terms[:1], terms)
    index = torch.zeros(len(src), 1, dtype=torch.int64).expand_as(src)
    if route in ("narrow", "partitioned", "hashed"):  # one scalar slot for each column
        index = torch.arange(src.size(1)).repeat(len(src))
        target, src = target.flatten(), src.flatten()
    strategy = "grouped" if route == "narrow" else route
    arguments = (target, 0, index, src, reduce)
    with must_run(strategy):
        return torchops.det_scatter(*arguments, include_self=include_self).flatten()


def random_value(draw, dtype):
    """A positive value, often at the edge of a binade or of the range."""
    precision, quantum, limit = format_of(dtype)
    top = limit - precision
    last_place = draw.choice([quantum, quantum + 1, top, -precision, draw.randint(quantum, top)])
    lowest = 1 if last_place == quantum else 1 << (precision - 1)
    highest = (1 << precision) - 1
    units = draw.choice([lowest, lowest + 1, highest - 1, highest, draw.randint(lowest, highest)])
    return units * Fraction(2) ** last_place, Fraction(2) ** last_place


def terms_near_a_tie(draw, dtype, count, divisor):
    """`count` values whose sum over `divisor` is halfway between two values, or just off that."""
    precision, quantum, _ = format_of(dtype)
    value, last_place = random_value(draw, dtype)
    lost_in_double = [abs(53 - precision + step) for step in range(-2, 4)]
    nudge = last_place / 2 ** draw.choice([2, 20, 52, 53, 54, 64, 106, 128, 3000, *lost_in_double])
    nudge = draw.choice([-1, 0, 1]) * max(nudge, Fraction(2) ** quantum)
    rest = draw.choice([-1, 1]) * (value + last_place / 2) * divisor + nudge
    largest = torch.finfo(dtype).max
    terms = []
    if count > 3 and draw.random() < 0.5:  # The nudge as the last bit of a larger term.
        carrier = min(nudge * 2 ** (precision - 1), Fraction(largest) / 2, key=abs)
        terms = [round_once(carrier + nudge, dtype), -round_once(carrier, dtype)]
        rest -= sum(map(Fraction, terms))
    while len(terms) < count and (term := round_once(rest, dtype)) != 0:
        terms.append(max(min(term, largest), -largest))
        rest -= Fraction(terms[-1])
    while len(terms) + 2 <= count and draw.random() < 0.6:
        noise = float(random_value(draw, dtype)[0])
        terms += [noise, -noise]
    terms += [0.0] * (count - len(terms))
    draw.shuffle(terms)
    return terms


@functools.cache
def tie_case(dtype, reduce, count):
    draw = random.Random(count)
    divisor = count if reduce == "mean" else 1
    columns = [terms_near_a_tie(draw, dtype, count, divisor) for _ in range(600)]
    expected = [exact_sum(column, dtype, divisor) for column in columns]
    return tensor_of(columns, dtype).T.contiguous(), tensor_of(expected, dtype)
