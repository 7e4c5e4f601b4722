"""The CUDA scatter planner, for devices that need not be here."""

import os
import subprocess
import sys
from collections import namedtuple

import pytest
import torch
from exact import FLOATS, INTEGERS
from hypothesis import given, settings
from hypothesis import strategies as st
from scatter_reference import need_of

from torchops._routing import force_strategy, strategies

# Multiprocessors, threads for each, and shared bytes for a block.
H100 = (132, 2048, 232_448)
T4 = (40, 1024, 65_536)
GREEN_CONTEXT = (16, *H100[1:])
Plan = namedtuple("Plan", "strategy scratch shared cooperative_blocks threads")


def plan(
    length, slots, width=1, *, outer=1, dtype=torch.float32, mean=False, in_place=False, on=H100
):
    shape = (outer, length, slots, width)
    return Plan(*torch.ops.detops._preview_scatter_plan(shape, dtype, mean, in_place, on))


@pytest.mark.parametrize(
    ("length", "slots", "width", "on_h100", "on_t4"),
    [
        (10, 10, 1, "owned", "owned"),
        (50_000_000, 100, 10, "table", "table"),
        (10_000_000, 4000, 1, "table", "partition"),
        (100_000_000, 1_000_000, 1, "partition", "partition"),
        (100_000_000, 4_000_000, 1, "partition", "binned"),
        (100_000_000, 100_000_000, 1, "sorted", "sorted"),
        (131_072, 16_384, 4096, "counted", "counted"),
        (10_000_000, 1_000_000, 128, "binned", "binned"),
        (10_000_000, 30_000_000, 3, "binned", "sorted"),
        (1_000_000, 32_000_001, 3, "sorted", "sorted"),
    ],
)
def test_routes_follow_the_device(length, slots, width, on_h100, on_t4):
    assert plan(length, slots, width).strategy == on_h100
    assert plan(length, slots, width, on=T4).strategy == on_t4


@pytest.mark.parametrize(
    ("length", "slots", "width", "strategy"),
    [
        (1000, 1000, 1, "owned"),
        (100_000, 1000, 1, "atomic"),
        (10_000_000, 1000, 1, "table"),
        (100_000_000, 1_000_000, 1, "partition"),
        (100_000_000, 100_000_000, 1, "atomic"),
        (100_000, 1_000_000, 128, "atomic"),
        (1_000_000, 100_000, 128, "binned"),
    ],
)
def test_integers_take_atomics_unless_many_updates_meet(length, slots, width, strategy):
    assert plan(length, slots, width, dtype=torch.int32).strategy == strategy
    for unfit in ({"dtype": torch.int16}, {"dtype": torch.int32, "mean": True}, {}):
        with force_strategy("atomic"):
            assert plan(length, slots, width, **unfit).strategy != "atomic"


@pytest.mark.parametrize(
    ("length", "slots", "width", "options", "strategy"),
    [
        (2**14 - 1, 5000, 1, {}, "owned"),
        (2**14, 5000, 1, {}, "planes"),
        (2**14, 5000, 1, {"mean": True}, "owned"),
        (2**21, 100, 1, {}, "planes"),
        (2**21 + 1, 100, 1, {}, "table"),
        (6 * 2**20, 100_000, 1, {}, "planes"),
        (6 * 2**20 + 1, 100_000, 1, {}, "partition"),
        (1_000_000, 3 * 2**18, 1, {}, "planes"),
        (1_000_000, 3 * 2**18 + 1, 1, {}, "partition"),
        (1_200_000, 200_000, 3, {"mean": True}, "planes"),
        (1_200_000, 200_000, 3, {"dtype": torch.float64}, "binned"),
        (1_200_000, 2**19 + 1, 3, {}, "binned"),
        (40_000, 20_000, 40, {}, "planes"),
        (40_000, 20_000, 41, {}, "counted"),
    ],
)
def test_planes_take_narrow_rows_of_middling_calls(length, slots, width, options, strategy):
    assert plan(length, slots, width, **options).strategy == strategy


def test_rows_of_a_full_index_are_owned_only_where_they_fit():
    assert plan(4096, 4096, outer=8192).strategy == "owned"
    assert plan(4096, 40_960, outer=8192).strategy == "sorted"
    assert plan(1_000_000, 100_000, outer=128).strategy == "planes"
    assert plan(399_999, 100_000, outer=128).strategy == "binned"


def assert_resident(chosen, device):
    multiprocessors, threads, shared = device
    blocks_on_each = -(-chosen.cooperative_blocks // multiprocessors)
    assert blocks_on_each * chosen.threads <= threads
    assert blocks_on_each * chosen.shared <= shared


def test_a_cooperative_grid_fits_a_small_device():
    chosen = plan(16_384, 8192, 64, on=T4)
    assert chosen.strategy == "counted"
    assert 1 < chosen.cooperative_blocks <= 40
    assert_resident(chosen, T4)


sizes = st.builds(
    lambda bits, part: max(1, int(2**bits * part)), st.integers(0, 34), st.floats(0.5, 1)
)


@settings(max_examples=400)
@given(
    sizes,
    sizes,
    st.sampled_from([1, 3, 7, 32, 33, 100, 1000]),
    st.sampled_from([1, 1, 5, 500]),
    st.sampled_from([*FLOATS, *INTEGERS, torch.bool]),
    st.booleans(),
    st.sampled_from([H100, T4, GREEN_CONTEXT]),
)
def test_every_plan_fits_its_device(length, slots, width, outer, dtype, mean, device):
    for strategy in ("", *strategies("scatter", "cuda")):
        with force_strategy(strategy):
            chosen = plan(length, slots, width, outer=outer, dtype=dtype, mean=mean, on=device)
        assert chosen.shared <= device[2]
        assert_resident(chosen, device)
        assert 0 <= chosen.scratch <= 100 * outer * (length + slots) * width + 2**21


@pytest.mark.parametrize("dtype", [torch.float32, torch.int16, torch.int64, torch.bool], ids=str)
@pytest.mark.parametrize("reduce", ["sum", "mean"])
def test_a_forced_strategy_is_taken_exactly_where_its_table_says(dtype, reduce):
    for name, served in strategies("scatter", "cuda").items():
        with force_strategy(name):
            chosen = plan(300, 20, outer=3, dtype=dtype, mean=reduce == "mean")
        assert (chosen.strategy == name) == ({"index", need_of(dtype, reduce)} <= served), name


@pytest.mark.parametrize("width", [1, 128])
def test_scratch_in_place_follows_the_updates(width):
    small, huge = (plan(65_536, slots, width, in_place=True) for slots in (10**7, 10**9))
    assert small == huge


@pytest.mark.cuda
@pytest.mark.slow
def test_the_plans_of_a_64_kb_device_run():
    script = """
import torch, torchops
from exact import assert_same_bytes, make_data
from torchops._routing import force_strategy, strategies

ran = set()
for dtype in (torch.float32, torch.float64):
    for length, slots, width in [(20_000, 40, 3), (300_000, 4000, 1), (5000, 900, 64)]:
        src, target = make_data((length, width), dtype, "wide"), make_data((slots, width), dtype)
        rows = torch.randint(slots, (length, 1))
        expected = torchops.scatter_add(target, 0, rows.expand_as(src), src)
        arguments = target.cuda(), 0, rows.cuda().expand_as(src), src.cuda()
        for strategy in strategies("scatter", "cuda"):
            with force_strategy(strategy):
                ran.add((slots, torchops.explain("scatter_add", *arguments).strategy))
                assert_same_bytes(torchops.scatter_add(*arguments), expected)
assert (40, "table") in ran and (4000, "partition") in ran and (4000, "table") not in ran, ran
"""
    paths = os.pathsep.join(sys.path)
    environment = {**os.environ, "TORCHOPS_MAX_SHARED_BYTES": "65536", "PYTHONPATH": paths}
    result = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
