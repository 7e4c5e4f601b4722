"""The CUDA planner of the reductions, which needs no GPU."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from reduce_reference import STRATEGIES, check

from torchops._routing import force_strategy

# Multiprocessors, and the threads and shared bytes of each.
H100 = [132, 2048, 227 * 1024]
T4 = [40, 1024, 64 * 1024]
THREADS = 256
STAGED_BYTES = 16 * 1024


def plan(x, dim, reduce="sum", limits=H100):
    strategy, numbers = torch.ops.detops._plan_reduction(x, dim, reduce, limits)
    return {"strategy": strategy, **numbers}


def untouched(*shape, dtype=torch.float32):
    """Its pages are never written, so it takes no memory."""
    return torch.empty(shape, dtype=dtype)


SIDES_OF_THRESHOLDS = [
    ((300, 12), 1, "short_rows"),
    ((300, 16), 1, "rows"),
    ((30, 127), 1, "short_rows"),
    ((30, 129), 1, "rows"),
    ((1, 32768), 1, "rows"),
    ((1, 32772), 1, "split_rows"),
    ((4096, 8), 0, "columns"),
    ((4100, 8), 0, "split_columns"),
    ((8, 12), 0, "layers"),
    ((9, 12), 0, "columns"),
    ((12, 7), 0, "short_columns"),
    ((13, 7), 0, "strided"),
    ((500, 7), 0, "strided"),
    ((5000, 7), 0, "split_strided"),
]


@pytest.mark.parametrize(("shape", "dim", "strategy"), SIDES_OF_THRESHOLDS, ids=str)
def test_both_sides_of_the_thresholds(device, shape, dim, strategy):
    x = torch.randn(shape)
    assert plan(x, dim)["strategy"] == strategy
    for reduce in ("sum", "max"):
        check(x, dim, reduce, device, [""])


@pytest.mark.parametrize("limits", [H100, T4], ids=["H100", "T4"])
@pytest.mark.parametrize(
    ("shape", "dim"),
    [((1 << 26,), 0), ((500_000, 128), 0), ((20_000_000, 3), 0), ((3, 20_000_000), 1),
     ((256, 64, 56, 56), [0, 2, 3]), ((16_384, 1001), 0)],
    ids=str,
)  # fmt: skip
def test_few_long_outputs_fill_the_device_in_whole_waves(limits, shape, dim):
    chosen = plan(untouched(*shape), dim, limits=limits)
    waves = chosen["tiles"] * chosen["splits"] / (4 * limits[0])
    assert 0.8 <= waves <= 1 or 3 < waves <= 4
    assert chosen["scratch_bytes"] < 4e6


def test_small_calls_are_one_launch_without_scratch():
    for shape in [(10,), (32, 10), (256, 1024), (2048, 768), (64, 3, 32)]:
        for dim in range(len(shape)):
            for reduce in ("sum", "max"):
                chosen = plan(untouched(*shape), dim, reduce)
                assert (chosen["launches"], chosen["scratch_bytes"]) == (1, 0), (shape, dim)


def test_a_view_has_the_plan_of_its_memory():
    x = untouched(20_000, 128)
    assert plan(x.T, 1) == plan(x, 0) == plan(x.view(100, 200, 4, 32).permute(2, 3, 1, 0), [2, 3])


def test_scratch_stops_growing():
    small, large = (plan(untouched(rows, 128), 0)["scratch_bytes"] for rows in (10**5, 10**6))
    assert large <= 1.1 * small


def test_a_block_never_counts_past_an_int():
    with force_strategy("strided"):
        assert plan(torch.ones(1).expand(2**33), 0)["splits"] == 8


@settings(max_examples=300)
@given(
    shape=st.lists(st.sampled_from([1, 2, 3, 4, 31, 32, 100, 129, 4097]), min_size=1, max_size=3),
    dtype=st.sampled_from([torch.uint8, torch.float16, torch.float32, torch.float64]),
    limits=st.sampled_from([H100, T4]),
    forced=st.sampled_from(["", *STRATEGIES["cuda"]]),
    data=st.data(),
)
def test_every_plan_covers_its_outputs_within_a_block(shape, dtype, limits, forced, data):
    while math.prod(shape) > 10**8:
        shape.pop()
    dims = data.draw(st.lists(st.integers(0, len(shape) - 1), unique=True, min_size=1))
    terms = math.prod(shape[dim] for dim in dims)
    outputs = math.prod(shape) // terms
    with force_strategy(forced):
        chosen = plan(untouched(*shape, dtype=dtype), dims, limits=limits)
    assert 1 <= chosen["width"] * chosen["lanes"] * chosen["teams"] <= THREADS
    assert chosen["tiles"] == math.ceil(outputs / chosen["outputs_per_block"])
    assert chosen["strategy"].startswith("split") == (chosen["scratch_bytes"] > 0)
    if chosen["strategy"] == "short_rows":  # The only shared memory that depends on the shape.
        assert chosen["outputs_per_block"] * terms * dtype.itemsize <= STAGED_BYTES < limits[2]
