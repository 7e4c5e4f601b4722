"""The accumulators and rounding that CPU and GPU share, on sums built to sit at rounding edges.

Every CPU route below ends in that code: "tables" rounds lanes in vectors, "narrow" rounds them one
at a time through the interval alone, "grouped" gathers, and "exact" uses only the fixed-point sum.
"""

import functools
import math

import pytest
import torch
from exact import (
    BITS,
    DATA_KINDS,
    FLOATS,
    assert_same_bytes,
    make_data,
)
from forcing import must_run
from rounding_edges import reduce_columns, threads, tie_case
from scatter_reference import name_of, reference_scatter

import torchops

ROUTES = ["tables", "narrow", "partitioned", "hashed", "grouped", "exact"]
floats = pytest.mark.parametrize("dtype", FLOATS, ids=name_of)
sum_and_mean = pytest.mark.parametrize("reduce", ["sum", "mean"])


@floats
@sum_and_mean
@pytest.mark.parametrize("route", ROUTES)
def test_sums_at_and_beside_ties(dtype, reduce, route):
    for count in (3, 4, 7, 10):
        terms, expected = tie_case(dtype, reduce, count)
        for thread_count, include_self in [(1, False), (1, True), (3, False), (3, True)]:
            with threads(thread_count):
                assert_same_bytes(reduce_columns(terms, reduce, route, include_self), expected)


@pytest.mark.parametrize("dtype", FLOATS[:2], ids=name_of)
@pytest.mark.parametrize("route", ROUTES)
def test_every_16_bit_value_and_its_neighbour(dtype, route):
    infinity = torch.tensor(math.inf, dtype=dtype).view(BITS[2]).item()
    bits = torch.arange(1, infinity - 1, dtype=BITS[2])
    low, high, even = (pattern.view(dtype) for pattern in (bits, bits + 1, bits + bits % 2))
    for rows, expected in [([low, high], even), ([low, low, high], low), ([low, high, high], high)]:
        for sign in (1, -1):
            result = reduce_columns(sign * torch.stack(rows), "mean", route, False)
            assert_same_bytes(result, sign * expected)


@functools.cache
def long_case(dtype, reduce, kind):
    """Skewed groups, of which the first is split among threads."""
    torch.manual_seed(0)
    rows = (torch.rand(700, 1) ** 8 * 12).long().expand(-1, 9)
    case = (make_data((13, 9), dtype, kind), 0, rows, make_data((700, 9), dtype, kind), reduce)
    return case, reference_scatter(*case)


@floats
@sum_and_mean
@pytest.mark.parametrize(
    "strategy", ["tables", "partitioned", "hashed", "grouped", "sorted", "exact"]
)
def test_merged_sums_of_every_kind_of_data(dtype, reduce, strategy):
    for kind in DATA_KINDS:
        case, expected = long_case(dtype, reduce, kind)
        for thread_count in (1, 2, 5):
            with threads(thread_count), must_run(strategy):
                assert_same_bytes(torchops.det_scatter(*case), expected)


@floats
@sum_and_mean
@pytest.mark.parametrize("route", ROUTES)
def test_flushing_subnormals_changes_nothing_and_stays_on(dtype, reduce, route):
    terms, expected = tie_case(dtype, reduce, 4)
    smallest = torch.tensor([1], dtype=torch.int32).view(torch.float32)
    if not torch.set_flush_denormal(True):
        pytest.skip("this processor cannot flush subnormals")
    try:
        result = reduce_columns(terms, reduce, route, True)
        still_flushing = (smallest * 2).view(torch.int32).item() == 0
    finally:
        torch.set_flush_denormal(False)
    assert still_flushing
    assert_same_bytes(result, expected)


@floats
@pytest.mark.parametrize("route", ["tables", "grouped"])
@pytest.mark.parametrize(("rows", "columns"), [(4000, 3), (300, 70), (2, 5000)])
def test_few_and_many_sums_that_no_interval_proves(dtype, route, rows, columns):
    small, noise = make_data((1, columns), dtype), make_data((rows, columns), dtype, "wide")
    terms = torch.cat([noise, small, -noise])
    for thread_count in (1, 3):
        with threads(thread_count):
            assert_same_bytes(reduce_columns(terms, "sum", route, True), small[0])


@pytest.mark.large
@pytest.mark.slow
def test_more_terms_than_a_limb_holds():
    count = 2**31 + 5
    largest = torch.tensor([torch.finfo(torch.float64).max], dtype=torch.float64)
    index = torch.zeros(1, dtype=torch.int64).expand(count)
    with threads(1):
        assert_same_bytes(
            torchops.det_scatter(largest, 0, index, largest.expand(count), "mean"), largest
        )


@pytest.mark.parametrize(
    ("strategy", "slots", "index_shape", "width", "reduce"),
    [
        ("tables", 100, (1000,), 15, "sum"),
        ("grouped", 100, (1000,), 16, "sum"),
        ("grouped", 100, (1000,), 1, "prod"),
        ("tables", 8007, (1000,), 1, "sum"),
        ("hashed", 8008, (1000,), 1, "sum"),
        ("tables", 256, (10,), 2, "sum"),
        ("hashed", 257, (10,), 2, "sum"),
        ("hashed", 8008, (1000,), 15, "mean"),
        ("sorted", 8008, (1000,), 16, "sum"),
        ("sorted", 8008, (1000,), 1, "prod"),
        ("tables", 2**18, (2**16,), 1, "amax"),
        ("partitioned", 2**18 + 1, (2**16,), 1, "amax"),
        ("slices", 50, (64, 40), 1, "sum"),
    ],
)
def test_the_planner_on_each_side_of_its_thresholds(strategy, slots, index_shape, width, reduce):
    index = torch.randint(slots, (*index_shape, 1)).expand(*index_shape, width)
    target = torch.randn(*index_shape[:-1], slots, width)
    arguments = (target, -2, index, torch.randn(index.shape), reduce)
    with threads(1):
        assert torchops.explain("det_scatter", *arguments).strategy == strategy
    with must_run("exact"):
        expected = torchops.det_scatter(*arguments)
    assert_same_bytes(torchops.det_scatter(*arguments), expected)


def test_scratch_in_place_follows_the_updates():
    index, src = torch.arange(100), torch.ones(100)
    plans = {
        torchops.explain("scatter_add_", torch.empty(slots), 0, index, src)
        for slots in (10**4, 10**8)
    }
    assert len(plans) == 1
    assert plans.pop().scratch_bytes <= 100 * len(index)
