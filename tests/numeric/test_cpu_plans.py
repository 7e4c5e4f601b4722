"""How the CPU shares work among threads, and its short cuts, on both sides of each threshold."""

import math

import pytest
import torch
from exact import FLOATS, assert_same_bytes, bits_of, make_data
from exact_columns import column_sums
from forcing import must_run
from reduce_reference import check, run, strategy_of
from rounding_edges import threads, tie_case
from scatter_reference import make_index, name_of, reference_scatter

import torchops

detops = torch.ops.detops
floats = pytest.mark.parametrize("dtype", FLOATS, ids=name_of)


@pytest.mark.parametrize(
    ("shape", "dim", "strategy"),
    [
        ((1, 32759), 1, "rows"),  # too little for a second thread
        ((1, 32760), 1, "split_rows"),
        ((5, 4096), 1, "rows"),
        ((9, 4095), 1, "rows"),  # unbalanced, but too short to split
        ((9, 4096), 1, "split_rows"),
        ((10, 4096), 1, "rows"),  # balanced enough
        ((126, 4096), 1, "rows"),
        ((63, 600), 0, "columns"),  # too few terms to split, so the tiles are narrow
        ((64, 600), 0, "split_columns"),
        ((64, 819), 0, "split_columns"),
        ((64, 820), 0, "columns"),  # four strips keep the threads busy
        ((3, 64, 300), 1, "split_columns"),
        ((4, 64, 300), 1, "columns"),
    ],
    ids=str,
)
def test_reductions_on_four_threads(shape, dim, strategy):
    x = make_data(shape, torch.float32, "cancelling")
    with threads(4):
        assert strategy_of(x, dim) == strategy
        results = [run(x, dim, reduce) for reduce in ("sum", "min", "prod")]
    with threads(1):
        check(x, dim, "sum", "cpu", [""])
        for reduce, result in zip(("sum", "min", "prod"), results, strict=True):
            for actual, expected in zip(result, run(x, dim, reduce), strict=True):
                assert_same_bytes(actual, expected)


@pytest.mark.parametrize("dtype", [torch.int64, torch.uint64], ids=name_of)
@pytest.mark.parametrize(
    ("terms", "strategy"), [(5, "columns"), (6, "rows"), (47, "rows"), (48, "rows")]
)
def test_short_rows_of_64_bit_integers(dtype, terms, strategy):
    values = torch.tensor([0, -1, 1, -(2**63), 2**63 - 1])
    x = torch.cat([values[torch.randint(5, (60, terms))], values[:, None].expand(-1, terms)])
    for reduce in ("max", "min"):
        assert strategy_of(x.view(dtype), 1, reduce) == strategy
        check(x.view(dtype), 1, reduce, "cpu")


@pytest.mark.parametrize("kind", ["ties", "wide", "huge", "subnormal", "special"])
def test_bfloat16_rows_of_every_remainder(kind):
    for terms in (7, 8, 9, 15, 16, 17, 24, 31):
        x = make_data((20, terms + 1), torch.bfloat16, kind)[:, 1:]
        for dtype in (torch.bfloat16, torch.float32):
            check(x, 1, "sum", "cpu", dtype=dtype)


@floats
@pytest.mark.parametrize("strategy", ["hashed", "grouped", "sorted"])
def test_a_single_update(dtype, strategy):
    kinds = ["ties", "wide", "huge", "subnormal", "special"]
    pairs = torch.cat([make_data((2, 300), dtype, kind) for kind in kinds], 1)
    pairs = torch.cat([pairs, tie_case(dtype, "sum", 2)[0]], 1)
    bits_of(pairs)[pairs.isnan()] = -1  # a NaN that the target keeps if its update is zero
    target, src = (row.view(-1, 10) for row in pairs)
    index = torch.arange(len(src))[:, None].expand_as(src)
    expected = reference_scatter(target, 0, index, src)
    with must_run(strategy):
        assert_same_bytes(detops.scatter_add(target, 0, index, src), expected)
        assert_same_bytes(detops.scatter_add_(target, 0, index, src), expected)


@pytest.mark.parametrize(
    ("thread_count", "updates", "slots", "strategy"),
    [
        (3, 2**14, 2**14 + 1, "tables"),  # one table would leave two threads idle
        (3, 2**14 + 1, 2**14, "tables"),
        (3, 2**14 + 1, 2**14 + 1, "partitioned"),
        (2, 2**14 + 1, 2**14 + 1, "tables"),
        (3, 2**14 - 1, 2**18, "hashed"),  # whole, and then in ranges
        (3, 2**14, 2**18, "hashed"),
        (1, 2**18, 2**22, "hashed"),
        (1, 2**18 + 1, 2**22, "hashed"),
    ],
)
@pytest.mark.parametrize("pattern", ["uniform", "skewed"])
def test_scalar_scatters(thread_count, updates, slots, strategy, pattern):
    index, src = (
        make_index((updates,), slots, pattern),
        make_data((updates,), torch.float32, "ties"),
    )
    for reduce in ("sum", "amax"):
        arguments = (torch.linspace(-1, 1, slots), 0, index, src, reduce)
        with must_run("exact"):
            expected = torchops.det_scatter(*arguments)
        with threads(thread_count):
            assert torchops.explain("det_scatter", *arguments).strategy == strategy
            assert_same_bytes(torchops.det_scatter(*arguments), expected)


@pytest.mark.parametrize("thread_count", [1, 3])
def test_a_late_bad_index_leaves_a_hashed_target_alone(thread_count):
    target, index = torch.zeros(10**6), torch.arange(20_000) * 50
    index[-1] = len(target)
    with threads(thread_count), pytest.raises(IndexError, match="position 19999"):
        detops.scatter_add_(target, 0, index, torch.full((len(index),), math.pi))
    assert not target.any()


@pytest.mark.parametrize("slots", [1000, 2**23])
def test_scratch_and_results_large_enough_for_huge_pages(slots):
    index = torch.arange(2**22 + 8) * 7 % slots
    arguments = (torch.zeros(slots), 0, index, torch.ones(1).expand(len(index)))
    expected = torch.bincount(index, minlength=slots).float()
    with must_run("partitioned"):
        assert torchops.explain("scatter_add", *arguments).scratch_bytes > 2**25
        assert_same_bytes(detops.scatter_add(*arguments), expected)


@floats
@pytest.mark.parametrize("width", [3, 4, 7, 16, 17])
def test_table_rows_of_every_layout(dtype, width):
    index = torch.randint(7, (520, 1)).expand(-1, width)
    target, src = make_data((7, width), dtype), make_data((520, width), dtype, "ties")
    expected = reference_scatter(target, 0, index, src)
    for view in (src, src.repeat(1, 2)[:, :width], src.T.contiguous().T):
        with must_run("tables"):
            assert_same_bytes(detops.scatter_add(target, 0, index, view), expected)


@floats
@pytest.mark.parametrize(("count", "width"), [(256, 4), (257, 4), (129, 5), (2, 513), (3, 512)])
def test_weighted_rows_round_to_nearest_across_batches(dtype, count, width):
    src, weights = make_data((count, width), dtype), make_data((count,), dtype)
    grouping = torchops.Grouping(torch.zeros(count, dtype=torch.int64), 1)
    expected = column_sums(src * weights[:, None])
    with threads(1):
        assert_same_bytes(grouping.reduce(src, weights=weights)[0], expected)
