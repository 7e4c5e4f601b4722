import math

import pytest
import torch
from exact import (
    COMPLEX,
    DATA_KINDS,
    FLOATS,
    assert_same_bytes,
    make_data,
)
from exact_columns import column_sums

import torchops
from torchops import ExactSum, _exact_sum
from torchops._fixed_point import FixedPoint, no_specials, planes_for
from torchops._routing import force_strategy


@pytest.fixture(params=["tables", "direct"])
def strategy(request):
    with force_strategy(request.param):
        yield request.param


def scattered_sums(shape, dim, index, src):
    """The reference for a scatter: each update becomes a tensor of zeros around it."""
    layers = src.new_zeros(index.size(dim), *shape)
    for i, layer in enumerate(layers):
        layer.scatter_(dim, index.narrow(dim, i, 1).long(), src.narrow(dim, i, 1))
    return column_sums(layers)


@pytest.mark.parametrize("kind", DATA_KINDS)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_chunks_in_any_order(dtype, kind, device, strategy):
    x = make_data((24, 40), dtype, kind)
    total = ExactSum(40, dtype, device)
    for chunk in x[torch.randperm(24)].to(device).split([1, 0, 2, 14, 7]):
        total.add(chunk)
    for divisor in (1, 2, 24, 2**40 + 1, 2**63 - 1):
        assert_same_bytes(total.round(divisor), column_sums(x, divisor))


@pytest.mark.parametrize("kind", DATA_KINDS)
@pytest.mark.parametrize("dtype", [*FLOATS, *COMPLEX], ids=str)
def test_merge(dtype, kind, device):
    x = make_data((9, 2, 10), dtype, kind)
    total = ExactSum((2, 10), dtype, device)
    for chunk in x.split([0, 1, 5, 0, 3]):
        part = ExactSum((2, 10), dtype).add(chunk)
        total.merge(part)
        assert_same_bytes(part.round(), column_sums(chunk))
    assert_same_bytes(total.round(), column_sums(x))
    assert_same_bytes(total.merge(total).round(), column_sums(torch.cat([x, x])))


@pytest.mark.parametrize(
    ("terms", "dtype", "expected"),
    [
        ([1e8, 1, -1e8], torch.float32, 1),
        ([3e38, 3e38, -3e38], torch.float32, 3e38),
        ([1, 2**-8, 2**-30], torch.bfloat16, 1.0078125),
        ([2.0**-1074, 1e308, -1e308], torch.float64, 2.0**-1074),
        ([-0.0, -0.0], torch.float16, 0.0),
        ([], torch.float32, 0.0),
    ],
)
def test_one_term_at_a_time(terms, dtype, expected, device):
    for order in (terms, terms[::-1]):
        total = ExactSum((), dtype, device)
        for term in torch.tensor(order, dtype=dtype, device=device):
            total.add(term)
        assert_same_bytes(total.round(), torch.tensor(expected, dtype=dtype))


@pytest.mark.parametrize("dims", [[0], [1], [-1], [0, 2], [2, 1], []])
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex128], ids=str)
def test_any_dims_and_strides(dims, dtype, device, strategy):
    x = make_data((5, 3, 8), dtype, "cancelling").to(device).transpose(0, 1)[..., ::2].conj()
    summed = dims or [0, 1, 2]
    terms = x.cpu().resolve_conj().movedim(summed, list(range(len(summed))))
    expected = column_sums(terms.flatten(0, len(summed) - 1))
    assert_same_bytes(ExactSum(expected.shape, dtype, device).add(x, dims).round(), expected)


@pytest.mark.parametrize("kind", ["normal", "wide", "special"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64, torch.complex64], ids=str)
@pytest.mark.parametrize("dim", [0, 1, -1])
@pytest.mark.parametrize("layout", ["full", "expanded", "smaller"])
def test_scatter_add(layout, dim, dtype, kind, device, strategy):
    shape, updates = (3, 4, 2), [3, 4, 2] if layout != "smaller" else [2, 3, 2]
    updates[dim] = 9
    drawn = updates if layout != "expanded" else [9 if size == 9 else 1 for size in updates]
    index = torch.randint(shape[dim], drawn, dtype=torch.int32 if dim else torch.int64)
    src = make_data([size + 1 for size in updates], dtype, kind)
    total = ExactSum(shape, dtype, device)
    total.scatter_add(dim, index.to(device).expand(updates), src.to(device))
    assert_same_bytes(total.round(), scattered_sums(shape, dim, index.expand(updates), src))


@pytest.mark.parametrize("shape", [(1, 70_001, 1), (1, 9001, 7), (300, 257, 1), (2, 3, 20_001)])
@pytest.mark.sanitize
def test_many_threads_and_blocks(shape, device, strategy):
    """Whole numbers that float64 adds exactly, with digits that carry."""
    x = torch.randint(-(2**24), 2**24, shape) * 2.0 ** torch.randint(-5, 5, shape)
    sums = ExactSum(shape[::2], device=device).add(x.to(device), 1)
    assert_same_bytes(sums.round(), x.double().sum(1).float())
    index = torch.randint(5, shape)
    expected = torch.zeros(shape[0], 5, shape[2]).double().scatter_add(1, index, x.double())
    sums = ExactSum(expected.shape, device=device).scatter_add(1, index.to(device), x.to(device))
    assert_same_bytes(sums.round(), expected.float())


@pytest.mark.parametrize(
    ("length", "forced", "expected"),
    [(15, "", "direct"), (16, "", "tables"), (15, "tables", "tables"), (16, "direct", "direct")],
)
def test_routes(length, forced, expected, device):
    digits = torch.zeros(2, 10, dtype=torch.int64, device=device)
    terms = torch.zeros(1, length, 10, device=device)
    with force_strategy(forced):
        plan = torchops.explain("_deposit_terms", digits, None, 0, terms, None, 1)
    assert plan.strategy == expected


def test_carries_within_and_between_chunks(device, monkeypatch):
    monkeypatch.setattr(_exact_sum, "_ADDITIONS_PER_CARRY", 4)
    x = make_data((30, 6), torch.float32, "wide")
    index = torch.randint(2, x.shape)
    total = ExactSum((2, 6), device=device)
    for part in zip(index.to(device).split(15), x.to(device).split(15), strict=True):
        total.scatter_add(0, *part)
    assert_same_bytes(total.round(), scattered_sums((2, 6), 0, index, x))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_headroom(dtype, device):
    largest = torch.tensor([-1.0, 1.0], dtype=dtype) * torch.finfo(dtype).max
    total = ExactSum(2, dtype, device).add(largest.to(device))
    for _ in range(62):
        total.merge(total)
    assert_same_bytes(total.round(2**62), largest)
    assert_same_bytes(total.round(), largest * math.inf)
    with pytest.raises(OverflowError, match="terms"):
        for _ in range(40):
            total.merge(total)


@pytest.mark.parametrize("bad", [-1, 3, 2**32])
@pytest.mark.sanitize
def test_a_bad_index_changes_nothing(bad, device):
    total = ExactSum((3, 2), device=device).add(torch.ones(3, 2, device=device))
    index = torch.tensor([[0], [bad], [7]], device=device).expand(3, 2)
    with pytest.raises(IndexError, match=rf"index {bad} at position 1 is out of range \[0, 3\)"):
        total.scatter_add(0, index, torch.full((3, 2), math.nan, device=device))
    assert_same_bytes(total.round(), torch.ones(3, 2))


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_both_ways_in_agree(dtype, device, strategy):
    """all_reduce spreads its terms into wide digits instead of adding them to an ExactSum."""
    x = torch.cat([make_data((40,), dtype, kind) for kind in DATA_KINDS])
    terms = x.to(device)
    low_bit, high_bit, _, _ = torch.ops.detops._survey_terms(terms.view(1, 1, -1), None, 1)
    specials, planes = no_specials(len(x), terms.device), planes_for(high_bit - low_bit, 53)
    digits = torch.ops.detops._spread_terms(terms, specials, planes, low_bit, 53)
    spread = FixedPoint(digits, specials, low_bit, 53)
    for total in (
        spread.rounded(x.shape, dtype),
        ExactSum(len(x), dtype, device).add(terms).round(),
    ):
        assert_same_bytes(total, column_sums(x[None]))


def test_empty_shapes(device):
    for dtype in (torch.float32, torch.complex64):
        total = ExactSum((0, 3), dtype, device).add(torch.ones(4, 0, 3, dtype=dtype, device=device))
        total.load_state_dict(total.state_dict())
        assert_same_bytes(total.round(), torch.empty(0, 3, dtype=dtype))


def test_bad_arguments():
    total, index = ExactSum((2, 3)), torch.zeros(4, 3, dtype=torch.int64)
    for error, message, call in [
        (TypeError, "floating-point or complex", lambda: ExactSum(2, torch.int64)),
        (RuntimeError, "negative", lambda: ExactSum(-1)),
        (RuntimeError, "got torch.float64", lambda: total.add(torch.ones(2, 3).double())),
        (RuntimeError, r"shape \[3\], expected \[2, 3\]", lambda: total.add(torch.ones(3))),
        (RuntimeError, "twice", lambda: total.add(torch.ones(1, 1, 2, 3), [0, 0])),
        (IndexError, "dim 3 is out of range", lambda: total.add(torch.ones(1, 2, 3), 3)),
        (RuntimeError, "no larger", lambda: total.scatter_add(0, index, torch.ones(3, 3))),
        (RuntimeError, "no larger", lambda: total.scatter_add(1, index, torch.ones(4, 3))),
        (RuntimeError, "int64 or int32", lambda: total.scatter_add(0, index + 0.0, index + 0.0)),
        (RuntimeError, "does not match", lambda: total.merge(ExactSum((3, 2)))),
        (TypeError, "expected an ExactSum", lambda: total.merge(torch.ones(2, 3))),
        (ValueError, "divisor", lambda: total.round(0)),
    ]:
        with pytest.raises(error, match=message):
            call()


def test_a_sum_filled_in_inference_mode_takes_more_terms_outside(device):
    terms = torch.tensor([1.0, torch.inf], device=device)
    with torch.inference_mode():
        total = torchops.ExactSum(2, device=device).add(terms)
    total.merge(torchops.ExactSum(2, device=device).add(terms)).add(terms)
    assert total.round().tolist() == [3, torch.inf]


def test_arguments_that_are_not_tensors_are_named():
    with pytest.raises(TypeError, match="the terms must be a tensor, got list"):
        torchops.ExactSum(2).add([1.0, 2.0])
    with pytest.raises(TypeError, match="index must be a tensor, got list"):
        torchops.ExactSum(2).scatter_add(0, [0], torch.ones(1))
