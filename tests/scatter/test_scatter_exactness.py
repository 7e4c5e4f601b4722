"""Inputs on which a plausible implementation goes wrong, each with its right value."""

import itertools
import math

import pytest
import torch
from exact import BITS, COMPUTED_NAN, FLOATS, assert_same_bytes, bits_of, make_data, tensor_of
from forcing import must_run
from scatter_reference import make_index, reference_scatter, routes

import torchops

INF, NAN = math.inf, math.nan
f16, bf16, f32, f64 = FLOATS


def into_one_slot(device, strategy, dtype, reduce, old, terms, include_self=True):
    target, src = (tensor_of(values, dtype).to(device) for values in ([old], terms))
    index = torch.zeros(len(terms), dtype=torch.int64, device=device)
    arguments = (target, 0, index, src, reduce)
    with must_run(strategy):
        return torchops.det_scatter(*arguments, include_self=include_self)


# dtype, the slot's old value, its updates, the result
SUMS = [
    (f32, 2.0**24, [1, 1], 16777218),
    *((f32, 0, list(order), 1) for order in itertools.permutations([1e8, 1, -1e8])),
    (f32, 0, [3e38, 3e38, -3e38], 3e38),
    (f32, 3e38, [3e38], INF),
    (f64, 1.7e308, [1.7e308, -1.7e308, -1.7e308, 5e-324], 5e-324),
    (f16, 0, [60000, 60000, -60000], 60000),
    # Halfway cases go to even, unless the smallest subnormal breaks the tie.
    (f32, 1, [2.0**-24], 1),
    (f32, 1 + 2.0**-23, [2.0**-24], 1 + 2.0**-22),
    (f32, 1, [2.0**-24, 2.0**-149], 1 + 2.0**-23),
    (f64, 1, [2.0**-53, 5e-324], 1 + 2.0**-52),
    (f64, 1 + 2.0**-52, [2.0**-53, -5e-324], 1 + 2.0**-52),
    # Rounding through float32 would give 1.
    (bf16, 1, [2.0**-8, 2.0**-30], 1.0078125),
    (f16, 2048, [1, 2.0**-24], 2050),
    # A float32 bound on the error overflows here.
    (f32, 0, [3e38] * 5 + [2.0**100 * (1 + 2.0**-23)] + [-3e38] * 5, 2.0**100 * (1 + 2.0**-23)),
    (f32, 0, [2.0**-149] * 3, 3 * 2.0**-149),
    (f32, 1, [INF, -3e38], INF),
    (f32, -INF, [3e38, 3e38], -INF),
    (f32, 1, [INF, -INF], NAN),
    (f64, INF, [-INF], NAN),
    (f32, -0.0, [1, -1], -0.0),
    (f32, -0.0, [0.0], -0.0),
    (f32, -1, [1], 0.0),
]

MEANS = [
    (bf16, 1, [0] * 511, 1 / 512),
    (f32, 2.0**127, [2.0**127], 2.0**127),
    # The sum rounds to 3, and a third of that is 1.
    (f64, 3, [2.0**-52, 0], 1),
    (f64, 3, [2.0**-52, 2.0**-53 + 2.0**-100], 1 + 2.0**-52),
    (f64, 3, [-(2.0**-52), 0], 1 - 2.0**-53),
    (f32, -(2.0**-149), [0, 0], -0.0),
    (f32, -0.0, [-0.0], 0.0),
]

OTHERS = {
    "amax": [(f32, 4, [NAN, 6], NAN), (f32, -0.0, [0.0, -0.0], 0.0), (f16, -INF, [-INF], -INF)],
    "amin": [(f64, 4, [6, NAN], NAN), (f32, 0.0, [-0.0, 0.0], -0.0), (bf16, INF, [INF], INF)],
    "set": [(f32, 0, [1, 2, 3], 3)],
    "prod": [(f32, 2.0**100, [2.0**100, 2.0**-120], 2.0**80), (f32, 0, [INF], NAN)],
}
KNOWN = {"sum": SUMS, "mean": MEANS, **OTHERS}


@routes(reduces=KNOWN)
def test_known_results(device, strategy, dtype, reduce):
    for dtype, old, terms, expected in KNOWN[reduce]:
        if strategy == "planes" and dtype.to_real() == f64:
            continue
        result = into_one_slot(device, strategy, dtype, reduce, old, terms)
        assert_same_bytes(result, tensor_of([expected], dtype))


@routes()
def test_a_zero_without_self_is_positive(device, strategy, dtype, reduce):
    result = into_one_slot(device, strategy, dtype, reduce, -0.0, [-0.0, -0.0], include_self=False)
    assert_same_bytes(result, tensor_of([0.0], dtype))


@routes(FLOATS)
def test_nan_payloads_are_kept_or_made_canonical(device, strategy, dtype, reduce):
    payload, computed = COMPUTED_NAN[dtype] | 5, COMPUTED_NAN[dtype]
    target = torch.full((4,), payload, dtype=BITS[dtype.itemsize], device=device).view(dtype)
    # No update; updates that cancel; updates that cancel past any short proof; one that counts.
    largest, smallest = torch.finfo(dtype).max, torch.finfo(dtype).tiny
    index = torch.tensor([1, 1, 2, 2, 2, 2, 3], device=device)
    src = tensor_of([2, -2, largest, smallest, -largest, -smallest, 1], dtype).to(device)
    with must_run(strategy):
        result = torchops.scatter_add(target, 0, index, src)
    assert bits_of(result).tolist() == [payload, payload, payload, computed]


@routes([torch.int8], ["mean"])
def test_an_integer_mean_floors_the_wrapped_sum(device, strategy, dtype, reduce):
    index = torch.tensor([0, 0, 1, 1], device=device)
    src = torch.tensor([-3, -4, 100, 100], dtype=dtype, device=device)
    with must_run(strategy):
        result = torchops.det_scatter(src.new_zeros(2), 0, index, src, reduce, include_self=False)
    assert result.tolist() == [-4, -28]


@routes([f32, f64], ["sum", "mean", "amax"])
def test_shuffled_updates_give_the_same_bits(device, strategy, dtype, reduce):
    target, src = (make_data((rows, 3), dtype, "cancelling").to(device) for rows in (11, 5_000))
    index = make_index((5_000, 1), 11, "skewed").to(device)
    with must_run(strategy):
        first, second = (
            torchops.det_scatter(target, 0, index[order].expand(-1, 3), src[order], reduce)
            for order in (torch.arange(5_000), torch.randperm(5_000))
        )
    assert_same_bytes(first, second)


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [bf16, f32, f64], ids=str)
@pytest.mark.parametrize("hard_columns", [1, 8, 9, 70])
@pytest.mark.parametrize("pairs", [300, 130_000], ids=["in one block", "across blocks"])
def test_long_groups_that_cancel_in_few_or_many_columns(dtype, hard_columns, pairs):
    with torch.device("cuda"):
        terms = torch.randn(pairs, 72).to(dtype)
        terms[::2, :hard_columns] *= 2.0**100
        terms[1::3, :hard_columns] *= 2.0**-100
        left = torch.randn(3, 72).to(dtype) * 2.0**-60
        rows = torch.cat([torch.randint(3, (pairs,)).repeat(2), torch.arange(3)])
    terms[:, hard_columns:], left[:, hard_columns:] = 1, 1
    src = torch.cat([terms, -terms, left])
    with must_run("counted"):
        result = torchops.scatter_add(torch.zeros_like(left), 0, rows[:, None].expand_as(src), src)
    assert_same_bytes(result, left)


@routes([f32], devices=["cuda"])
def test_more_of_the_largest_values_than_ten_limbs_hold(device, strategy, dtype, reduce):
    check_many_largest_values(device, strategy, 2**25 + 2**20)


@pytest.mark.large
@routes([f32], devices=["cpu"])
def test_more_of_the_largest_values_than_ten_limbs_hold_on_cpu(device, strategy, dtype, reduce):
    check_many_largest_values(device, strategy, 2**25 + 2**20)


def check_many_largest_values(device, strategy, half):
    src = torch.full((2 * half + 1,), torch.finfo(f32).max, device=device)
    src[half] = 2.0**-149
    src[half + 1 :].neg_()
    index = torch.zeros(1, dtype=torch.int32, device=device).expand(len(src))
    with must_run(strategy):
        assert torchops.scatter_add(src.new_zeros(1), 0, index, src).item() == 2.0**-149


@routes([f32, f64], devices=["cpu"])
def test_flush_to_zero_does_not_reach_the_kernels(device, strategy, dtype, reduce):
    target, src = (make_data((rows,), dtype, "subnormal") for rows in (5, 300))
    index = make_index((300,), 5)
    expected = reference_scatter(target, 0, index, src)
    doubled = reference_scatter(target, 0, index, src * 2)
    torch.set_flush_denormal(True)
    try:
        with must_run(strategy):
            result = torchops.scatter_add(target, 0, index, src)
            with_alpha = torchops.index_add(target, 0, index, src, alpha=2)
    finally:
        torch.set_flush_denormal(False)
    assert_same_bytes(result, expected)
    assert_same_bytes(with_alpha, doubled)


@pytest.mark.parametrize("dtype", [torch.complex32, torch.uint32], ids=str)
@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_types_that_pytorch_does_not_scatter(device, dtype):
    target, src = make_data((4,), dtype), make_data((30,), dtype)
    index = make_index((30,), 4)
    for reduce in ("sum", "mean", "prod", "set"):
        result = torchops.det_scatter(
            target.to(device), 0, index.to(device), src.to(device), reduce
        )
        assert_same_bytes(result, reference_scatter(target, 0, index, src, reduce))
