"""The CPU's second pass over sums that no interval proves, on both sides of each of its limits."""

import math

import pytest
import torch
from exact import FLOATS, assert_same_bytes, bits_of, exact_sum, make_data, tensor_of
from forcing import must_run
from reduce_reference import check, unprovable
from rounding_edges import reduce_columns, threads, tie_case
from scatter_reference import name_of, reference_scatter

import torchops

WIDE_FLOATS = FLOATS[1:]  # An interval proves nearly every sum of float16.
floats = pytest.mark.parametrize("dtype", WIDE_FLOATS, ids=name_of)
narrow_floats = pytest.mark.parametrize("dtype", FLOATS[1:3], ids=name_of)
sum_and_mean = pytest.mark.parametrize("reduce", ["sum", "mean"])


def buried(terms, pairs):
    """The columns of `terms`, between `pairs` terms of every size and their negatives."""
    noise = make_data((pairs, terms.size(1)), terms.dtype, "wide")
    noise[0] = torch.finfo(terms.dtype).max
    return torch.cat([noise, terms, -noise])


@floats
@sum_and_mean
@pytest.mark.parametrize("pairs", [2, 30])  # 8 and 64 terms, so that a mean is scaled exactly
def test_buried_ties(dtype, reduce, pairs):
    terms = buried(tie_case(dtype, "sum", 4)[0][:, :300], pairs)
    count = len(terms) if reduce == "mean" else 1
    expected = tensor_of([exact_sum(column, dtype, count) for column in terms.T.tolist()], dtype)
    for x, dim in [(terms, 0), (terms.T.contiguous(), 1)]:
        for strategy in ("rows", "split_rows", "columns", "split_columns"):
            with must_run(strategy):
                assert_same_bytes(torchops.reduce_axis(x, dim, reduce), expected)
    for route in ("tables", "partitioned", "hashed", "grouped"):
        for include_self in (False, True):
            assert_same_bytes(reduce_columns(terms, reduce, route, include_self), expected)


@narrow_floats
@pytest.mark.parametrize("count", [2046, 2047, 4100, 9000])
def test_bands_carry_before_they_fill(dtype, count):
    """Each column repeats the largest term that one band takes whole."""
    below_one = 1 - torch.finfo(dtype).eps / 2
    values = [sign * below_one * 2.0**power for power in range(-110, 91, 40) for sign in (1, -1)]
    least = torch.finfo(dtype).tiny * torch.finfo(dtype).eps
    large = torch.tensor(values * 2, dtype=dtype).expand(count, -1)
    terms = torch.cat([large, torch.full_like(large[:1], least), large[:1], -large, -large[:1]])
    # Terms that keep the last place of every band busy, and every interval open.
    terms = torch.cat([buried(terms[: count + 1], 40), terms[count + 1 :]])
    expected = torch.full((terms.size(1),), least, dtype=dtype)
    with threads(1):
        assert_same_bytes(torchops.reduce_axis(terms, 0), expected)
        assert_same_bytes(torchops.reduce_axis(terms.T.contiguous(), 1), expected)
    for thread_count in (1, 3):
        with threads(thread_count):
            assert_same_bytes(reduce_columns(terms, "sum", "grouped", False), expected)


@narrow_floats
@pytest.mark.parametrize(
    ("outputs", "terms"), [(15, 64), (16, 63), (16, 64), (256, 9), (257, 9), (2, 256), (2, 257)]
)
def test_dense_and_scattered_unproved_outputs(dtype, outputs, terms):
    for step in (1, 2, 3, 4, 5, 40):
        x = make_data((outputs, terms), dtype)
        x[::step] = unprovable(len(x[::step]), terms, dtype)
        x[1, 0] = math.inf  # Its sum is proved, and must neither change nor spoil its neighbours.
        columns = x.T.contiguous()
        check(x, 1, "sum", "cpu", ["rows", "split_rows"])
        check(columns, 0, "mean", "cpu", ["columns", "split_columns"])
        expected = torchops.reduce_axis(x, 1)
        assert_same_bytes(reduce_columns(columns, "sum", "grouped", True), expected)


@pytest.mark.parametrize("repeats", [2**24, 2**24 + 1])
def test_a_buried_tie_in_a_mean_of_2_to_the_27_terms(repeats):
    """Past that many, a sum rounded to odd no longer decides the mean."""
    block = torch.tensor([2.0**100, 8, 2.0**-21, 2.0**-120, -(2.0**100), 0, 0, 0])
    result = torchops.reduce_axis(block.expand(repeats, -1), [0, 1], "mean")
    assert_same_bytes(result, torch.tensor(1 + 2.0**-23))


@floats
@sum_and_mean
@pytest.mark.parametrize("strategy", ["tables", "hashed", "grouped"])
def test_in_place_onto_zeros_and_nans_that_may_be_kept(dtype, reduce, strategy):
    src = buried(torch.zeros(1, 40, dtype=dtype), 5)
    src[5, 20:] = 1
    target = torch.tensor([[-0.0, math.nan, 3, 0] * 10], dtype=dtype)
    bits_of(target)[:, 1::4] = -1
    index = torch.zeros(len(src), 1, dtype=torch.int64).expand_as(src)
    expected = reference_scatter(target, 0, index, src, reduce)
    with must_run(strategy):
        assert_same_bytes(torch.ops.detops.det_scatter_(target, 0, index, src, reduce), expected)


@floats
@sum_and_mean
@pytest.mark.parametrize(("slots", "width"), [(100, 3), (2500, 3), (9000, 1)])
def test_one_pool_and_a_pool_for_each_range(dtype, reduce, slots, width):
    rows = torch.randint(slots, (4 * slots, 1))
    noise = make_data((len(rows), width), dtype, "wide")
    src = torch.cat([noise, make_data(noise.shape, dtype, "special")[:50], -noise])
    index = torch.cat([rows, rows[:50], rows]).expand_as(src)
    arguments = (make_data((slots, width), dtype), 0, index, src, reduce)
    with must_run("exact"):
        expected = torchops.det_scatter(*arguments)
    for thread_count in (1, 3):
        with threads(thread_count), must_run("tables"):
            assert_same_bytes(torchops.det_scatter(*arguments), expected)


@pytest.mark.parametrize("slots", [43_000, 44_500])  # of 96 bytes each
def test_a_pool_on_each_side_of_four_megabytes(slots):
    noise = make_data((14, slots), torch.float32, "wide")
    noise[0] = torch.finfo(torch.float32).max
    small = make_data((1, slots), torch.float32)
    src = torch.cat([noise, small, -noise]).flatten()
    index = torch.arange(len(src)) % slots
    with threads(1), must_run("tables"):
        result = torch.ops.detops.scatter_add(torch.zeros(slots), 0, index, src)
    assert_same_bytes(result, small[0])
