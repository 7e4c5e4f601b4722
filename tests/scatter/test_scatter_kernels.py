"""Every strategy on the same inputs: small ones against the reference, larger ones against the
CPU's "exact" strategy, which the small ones vouch for."""

import functools
import math
from typing import NamedTuple

import pytest
import torch
from exact import COMPLEX, DATA_KINDS, FLOATS, INTEGERS, assert_same_bytes, make_data
from rounding_edges import threads
from scatter_reference import REDUCES, make_index, reference_scatter, routes

import torchops
from torchops._routing import force_strategy

detops = torch.ops.detops


class Shape(NamedTuple):
    length: int
    width: int
    slots: int
    pattern: str = "uniform"
    outer: int = 1
    inner: int = 1
    misaligned: bool = False


SMALL = [
    Shape(1, 1, 1),
    Shape(200, 1, 7),
    Shape(300, 1, 2, "equal", misaligned=True),
    Shape(50, 3, 30),
    Shape(70, 8, 5, "sorted"),
    Shape(30, 33, 3, "skewed"),
    Shape(6, 128, 2),
    Shape(20, 8, 4, misaligned=True),
    Shape(120, 1, 60, "skewed"),
    Shape(40, 1, 9, outer=3),
    Shape(12, 2, 4, "skewed", outer=2, inner=3),
    Shape(10, 2, 300),
]

LARGER = [
    Shape(100_003, 1, 10),
    Shape(300_001, 1, 256, "skewed", misaligned=True),
    Shape(300_001, 1, 3, "equal"),
    Shape(300_001, 1, 100_000, "skewed"),
    Shape(100_003, 1, 70_001, "sorted"),
    Shape(100_003, 1, 100_000),
    Shape(60_001, 3, 5_000, "skewed"),
    Shape(30_001, 10, 100),
    Shape(20_001, 8, 2_000, "sorted", misaligned=True),
    Shape(40_001, 4, 50_000, "equal"),
    Shape(9_001, 33, 700, "skewed"),
    Shape(3_001, 128, 500),
    Shape(3_001, 128, 2, "equal"),
    Shape(2_001, 128, 300, "skewed", misaligned=True),
    Shape(130, 2_056, 40, "skewed"),
    Shape(1_001, 1, 400_000),
    Shape(2_001, 8, 50_000, "skewed"),
    Shape(700, 1, 512, outer=150),
    Shape(20_001, 1, 30_000, "skewed", outer=3),
    Shape(1_500, 1, 60, "skewed", inner=70),
    Shape(900, 5, 40, "skewed", outer=5, inner=7),
    # The most that one block counts, and one more; for slots, also the most counted by each block.
    *(Shape(updates, 2, 200_000, "skewed") for updates in (5_120, 5_121)),
    *(Shape(3_000, 2, slots) for slots in (5_120, 5_121, 8_192, 8_193)),
    # Enough elements for a thread to take several columns of a row that is not aligned.
    Shape(180_001, 3, 100_000),
    Shape(80_001, 7, 300, "skewed"),
    Shape(4_001, 134, 900, "skewed", misaligned=True),
]


class Case(NamedTuple):
    shape: Shape
    kind: str
    include_self: bool
    in_place: bool
    index_dtype: torch.dtype


def cases_of(shapes, dtype, reduce, kinds_per_shape):
    """Rotates the other choices through the shapes, from a different start for each test."""
    has_kinds = dtype.is_floating_point or dtype.is_complex
    start = REDUCES.index(reduce) + dtype.itemsize + dtype.is_signed
    return [
        Case(
            shape,
            DATA_KINDS[(start + 3 * i + turn) % len(DATA_KINDS)] if has_kinds else "normal",
            include_self=(start + i + turn) % 3 != 0,
            in_place=(start + i + turn) % 2 == 0,
            index_dtype=torch.int32 if (i + turn) % 4 == 3 else torch.int64,
        )
        for i, shape in enumerate(shapes)
        for turn in range(kinds_per_shape if has_kinds else min(kinds_per_shape, 2))
    ]


@functools.cache
def data_pool(dtype, kind, for_product):
    """Drawing every input anew would take longer than the kernels under test."""
    torch.manual_seed(1)
    pool = make_data((40_009,), dtype, kind)
    if for_product and kind == "normal" and dtype != torch.bool:  # or long products are all zero
        pool = 1 + pool / 64 if dtype.is_floating_point or dtype.is_complex else pool | 1
    return pool


def draw(shape, pool, start):
    count = math.prod(shape)
    return pool.repeat((start + count) // len(pool) + 1)[start : start + count].view(shape)


@functools.cache
def index_of(shape):
    torch.manual_seed(2)
    return make_index((shape.outer, shape.length, shape.inner, 1), shape.slots, shape.pattern)


def placed(tensor, device, misaligned):
    """A copy on `device`. Misaligned, it starts one element into rows that are one too long."""
    if not misaligned:
        return tensor.to(device, copy=True)
    if tensor.shape[-1] == 1:
        return tensor.new_empty(tensor.numel() + 1, device=device)[1:].view_as(tensor).copy_(tensor)
    padded = tensor.new_empty((*tensor.shape[:-1], tensor.shape[-1] + 1), device=device)
    return padded[..., 1:].copy_(tensor)


def by_exact_strategy(target, dim, index, src, reduce, include_self):
    with force_strategy("exact"):
        return torchops.det_scatter(target, dim, index, src, reduce, include_self=include_self)


@functools.lru_cache(maxsize=160)  # one test's cases, which the next strategy uses again
def prepared(case, device, dtype, reduce, reference):
    shape = case.shape
    pool = data_pool(dtype, case.kind, reduce == "prod")
    src = draw((shape.outer, shape.length, shape.inner, shape.width), pool, 0)
    target = draw((shape.outer, shape.slots, shape.inner, shape.width), pool, 20_000)
    index = index_of(shape).to(case.index_dtype)
    expected = reference(target, 1, index.expand(src.shape), src, reduce, case.include_self)
    index = placed(index, device, shape.misaligned).expand(src.shape)
    return target.to(device), index, placed(src, device, shape.misaligned), expected.to(device)


def check_cases(cases, device, strategy, dtype, reduce, reference):
    failures, ran = [], 0
    for case in cases:
        target, index, src, expected = prepared(case, device, dtype, reduce, reference)
        name = "det_scatter_" if case.in_place else "det_scatter"
        arguments = (placed(target, device, case.shape.misaligned), 1, index, src, reduce)
        with force_strategy(strategy):
            plan = torchops.explain(name, *arguments, include_self=case.include_self)
            if strategy not in ("", plan.strategy):
                continue
            result = getattr(detops, name)(*arguments, include_self=case.include_self)
        ran += 1
        try:
            assert_same_bytes(result, expected)
        except AssertionError as error:
            failures.append(f"{plan.strategy} {case}: {error}")
    assert ran > 0, "the strategy took none of the cases"
    if failures:
        pytest.fail(f"{len(failures)} of {ran} cases:\n" + "\n".join(failures[:6]), pytrace=False)


@routes([*FLOATS, *COMPLEX, *INTEGERS, torch.uint16, torch.uint64, torch.bool], REDUCES)
def test_small_inputs_match_the_reference(device, strategy, dtype, reduce):
    kinds_per_shape = len(DATA_KINDS) if dtype in FLOATS and reduce in ("sum", "mean") else 1
    cases = cases_of(SMALL, dtype, reduce, kinds_per_shape)
    check_cases(cases, device, strategy, dtype, reduce, reference_scatter)


LARGER_DTYPES = [*FLOATS, torch.complex64, torch.int8, torch.int16, torch.int32, torch.int64]


@routes([*LARGER_DTYPES, torch.bool], REDUCES, ["cuda"])
def test_larger_inputs_match_the_cpu(device, strategy, dtype, reduce):
    kinds_per_shape = 4 if dtype in FLOATS and reduce == "sum" else 1
    cases = cases_of(LARGER, dtype, reduce, kinds_per_shape)
    check_cases(cases, device, strategy, dtype, reduce, by_exact_strategy)


@routes([*FLOATS, torch.int32], REDUCES, ["cpu"])
def test_larger_inputs_agree_across_cpu_strategies(device, strategy, dtype, reduce):
    cases = cases_of(LARGER, dtype, reduce, 1)
    start = REDUCES.index(reduce) + dtype.itemsize
    chosen = cases[start % 2 :: 2] if reduce == "sum" else cases[start % 7 :: 7]
    check_cases(chosen, device, strategy, dtype, reduce, by_exact_strategy)


# Few enough for compute-sanitizer, and between them they reach every kernel.
SANITIZED = [
    Case(Shape(300, 3, 20), "wide", True, True, torch.int32),
    Case(Shape(40, 8, 3_000, "skewed"), "cancelling", False, True, torch.int64),
    Case(Shape(300, 1, 64, outer=70), "special", True, False, torch.int64),
    Case(Shape(1_500, 33, 9, "skewed", misaligned=True), "cancelling", False, False, torch.int64),
    Case(Shape(40_001, 4, 5, "skewed"), "cancelling", True, False, torch.int64),
    Case(Shape(3_000, 1, 2_000, "skewed"), "cancelling", True, False, torch.int64),
    Case(Shape(9_001, 2, 100_000, "skewed"), "wide", True, True, torch.int64),
    Case(Shape(80_001, 7, 5_000, "skewed"), "cancelling", True, True, torch.int32),
    Case(Shape(270_001, 1, 20_000, "skewed"), "wide", True, True, torch.int64),
]


@pytest.mark.sanitize
@routes([torch.float32, torch.float64, torch.int64], ["sum"], ["cuda"])
def test_every_kernel_of_sums(device, strategy, dtype, reduce):
    check_cases(SANITIZED, device, strategy, dtype, reduce, by_exact_strategy)


@pytest.mark.sanitize
@routes([torch.bfloat16, torch.int8], ["mean", "amax", "prod", "set"], ["cuda"])
def test_every_kernel_of_other_reductions(device, strategy, dtype, reduce):
    check_cases(SANITIZED[:-2], device, strategy, dtype, reduce, by_exact_strategy)


@pytest.mark.cuda
@pytest.mark.parametrize("pattern", ["uniform", "skewed", "sorted"])
@pytest.mark.parametrize(
    ("length", "width", "slots"),
    [
        (60_000_000, 1, 3_000_000),  # more updates for a tile than it can stage
        (6_000_000, 2, 50_000_000),  # nearly as many keys as the tiles can count
        (6_000_000, 2, 1_000),  # every tile is heavy
    ],
)
def test_full_bins_agree_with_the_sort(length, width, slots, pattern):
    with torch.device("cuda"):
        index = make_index((length, 1), slots, pattern).expand(-1, width)
        src, target = torch.randn(length, width), torch.randn(slots, width)
    results = []
    for strategy in ("binned", "sorted"):
        with force_strategy(strategy):
            assert torchops.explain("scatter_add", target, 0, index, src).strategy == strategy
            results.append(torchops.scatter_add(target, 0, index, src).view(torch.int32))
    assert torch.equal(*results)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("reduce", ["sum", "prod"])
def test_thread_count_changes_no_bit(dtype, reduce):
    shapes = [
        Shape(100_003, 1, 10),
        Shape(60_001, 3, 5_000, "skewed"),
        Shape(3_001, 64, 2, "equal"),
    ]
    cases = [Case(shape, "normal", True, False, torch.int64) for shape in shapes]
    for count in (1, 2, 5):
        with threads(count):
            check_cases(cases, "cpu", "", dtype, reduce, by_exact_strategy)
