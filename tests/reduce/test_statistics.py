"""The values of var, std, norm and logsumexp, by bytes, on every strategy."""

import math
from decimal import Decimal, localcontext

import pytest
import torch
from exact import COMPLEX, DATA_KINDS, FLOATS, assert_same_bytes, format_of, make_data
from reduce_reference import LAYOUTS, MANY_DIMS_LAYOUTS, check, general_strategies
from statistics_reference import SPREADS, STATISTICS, tied_norms

import torchops
from torchops._routing import force_strategy


def check_rows_and_columns(rows, reduce, device, **options):
    ran = check(rows, 1, reduce, device, **options)
    return ran | check(rows.T.contiguous(), 0, reduce, device, **options)


@pytest.mark.parametrize("reduce", STATISTICS)
@pytest.mark.parametrize("dtype", FLOATS[1:], ids=str)
def test_layouts(device, dtype, reduce):
    ran = set()
    for layout in (LAYOUTS | MANY_DIMS_LAYOUTS).values():
        ran |= check(*layout(lambda shape: 3 + make_data(shape, dtype)), reduce, device)
    assert ran == general_strategies(device)


@pytest.mark.parametrize("kind", DATA_KINDS)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_hard_data(device, dtype, kind):
    for reduce in STATISTICS:
        for shape in [(4, 300), (40, 2), (16, 7)]:
            check_rows_and_columns(make_data(shape, dtype, kind), reduce, device)


@pytest.mark.sanitize
@pytest.mark.parametrize("terms", [6, 256, 258])
def test_float64_of_every_size(device, terms):
    """Results from those that round to 0, through the subnormal, to those that overflow."""
    powers = [-1074, -1060, -1023, -1020, -540, -530, -511, -352, -349, 449, 452, 511, 513, 1021]
    x = torch.randn(len(powers), terms, dtype=torch.float64).clamp(-3, 3)
    x *= torch.tensor([[2.0**power] for power in powers], dtype=torch.float64)
    for reduce in SPREADS:
        check_rows_and_columns(x, reduce, device)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_a_large_mean_does_not_cancel(device, dtype):
    steps = torch.randint(4, (8, 500)).to(dtype) * torch.finfo(dtype).eps
    steps[0] = 0
    for reduce in ("var", "std"):
        check_rows_and_columns(1024 * (1 + steps), reduce, device)


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(
    ("outputs", "terms"), [(72, 4), (36, 32), (36, 34), (36, 256), (12, 258), (5, 1024)]
)
def test_ties_defeat_every_proof(device, dtype, outputs, terms):
    x = tied_norms(outputs, terms, dtype)
    x[1::4] = make_data(x[1::4].shape, dtype)  # proved outputs between the others
    if terms > 4:
        x[2::4, 3] = torch.finfo(dtype).tiny  # just past the tie
    check_rows_and_columns(x, "norm", device)
    # Half the distance of two values is their deviation, and here a tie.
    pair = torch.tensor([2.0 ** format_of(dtype)[0], -3], dtype=dtype)
    check_rows_and_columns(pair.repeat(outputs, terms // 2), "std", device, correction=0)


@pytest.mark.parametrize("dtype", FLOATS[2:], ids=str)
def test_a_long_redo(device, dtype):
    """More terms than a table's counters hold, and than the CPU adds between two merges."""
    precision = format_of(dtype)[0]
    pair = torch.tensor([2.0**precision - 1, -2], dtype=dtype, device=device)
    x = pair.repeat(140_000)[:, None].repeat(1, 8)
    expected = torch.full((8,), 2.0 ** (precision - 1), dtype=dtype)
    for strategy in ("columns:32:0:8", "columns", "split_columns", "split_rows"):
        with force_strategy(strategy):
            assert_same_bytes(torchops.reduce_axis(x, 0, "std", correction=0), expected)
            assert_same_bytes(torchops.reduce_axis(x, [], "std", correction=0), expected[0])


@pytest.mark.sanitize
@pytest.mark.parametrize("reduce", STATISTICS)
def test_long_rows_and_columns(device, reduce):
    x = make_data((4, 17_000), torch.float32)
    check_rows_and_columns(x, reduce, device)
    check(
        x,
        1,
        reduce,
        device,
        [f"rows:{lanes}" for lanes in (1, 32, 64, 256)] + ["split_rows:0:9000"],
    )


@pytest.mark.parametrize("correction", [0, 2, -3, 0.5, 1 / 3, 6, 7.5])
def test_corrections(device, correction):
    for dtype, kind in [
        (torch.float32, "normal"),
        (torch.float64, "normal"),
        (torch.float64, "wide"),
    ]:
        x = make_data((5, 6), dtype, kind)
        x[0] = 1
        for reduce in ("var", "std"):
            check(x, 1, reduce, device, [""], correction=correction)


@pytest.mark.parametrize("reduce", STATISTICS)
def test_terms_are_cast_to_dtype(device, reduce):
    half, bfloat, single, double = FLOATS
    for source, dtype in [(half, single), (bfloat, single), (single, double), (single, half)]:
        x = make_data((4, 300), source)
        x[0] = tied_norms(1, 300, single if source == bfloat else source)[0].to(source)
        check_rows_and_columns(x, reduce, device, dtype=dtype)
    check(torch.arange(12).view(3, 4), 1, reduce, device, dtype=single)


@pytest.mark.parametrize("dtype", COMPLEX, ids=str)
def test_the_norm_of_complex_terms(device, dtype):
    for kind in ("normal", "wide"):
        check_rows_and_columns(make_data((4, 150), dtype, kind), "norm", device)


def true_logsumexp(terms):
    with localcontext(prec=40):
        largest = Decimal(max(terms))
        return largest + sum((Decimal(term) - largest).exp() for term in terms).ln()


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("terms", [1, 2, 30, 1000])
def test_the_error_bound_of_logsumexp(device, dtype, terms):
    precision, quantum, _ = format_of(dtype)
    unit = 2.0**-53 if dtype == torch.float64 else 2.0**-24
    scales = torch.logspace(-3, 2, max(300 // terms, 4), dtype=torch.float64)[:, None]
    x = torch.randn(len(scales), terms, dtype=torch.float64) * scales
    x = (x - x.logsumexp(1, True)).to(dtype)  # Results near 0 hide nothing in their rounding.
    results = torchops.reduce_axis(x.to(device), 1, "logsumexp").tolist()
    for result, row in zip(results, x.tolist(), strict=True):
        rounding = max(abs(result) * 2.0**-precision, 2.0**quantum)
        bound = (4 + 3 * math.log(terms)) * unit + rounding
        assert abs(Decimal(result) - true_logsumexp(row)) <= bound


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_logsumexp_at_the_ends_of_the_range(device, dtype):
    inf, nan, most = math.inf, math.nan, torch.finfo(dtype).max
    rows = [[inf, 1], [inf, -inf], [-inf, -inf], [-inf, 2], [nan, inf], [most, -most], [most, most]]
    result = torchops.reduce_axis(torch.tensor(rows, dtype=dtype, device=device), 1, "logsumexp")
    assert result.nan_to_num(-1, inf, -inf).tolist() == [inf, inf, -inf, 2, -1, most, most]


def test_small_terms_count_in_logsumexp(device):
    x = torch.full((1 << 20,), -20.0, device=device)
    x[0] = 0
    expected = math.log1p((len(x) - 1) * math.exp(-20))
    assert torchops.reduce_axis(x, 0, "logsumexp").item() == pytest.approx(expected, rel=1e-6)


def test_no_terms_and_one(device):
    def results(x):
        return [str(torchops.reduce_axis(x, -1, reduce).item()) for reduce in STATISTICS]

    assert results(torch.ones(0, device=device)) == ["nan", "nan", "0.0", "-inf"]
    assert results(torch.tensor(-2.0, device=device)) == ["nan", "nan", "2.0", "-2.0"]


@pytest.mark.parametrize("reduce", SPREADS)
def test_subnormals_count_when_flushed(reduce):
    x = make_data((4, 50), torch.float32, "subnormal")
    expected = torchops.reduce_axis(x, 1, reduce)
    torch.set_flush_denormal(True)
    try:
        result = torchops.reduce_axis(x, 1, reduce)
    finally:
        torch.set_flush_denormal(False)
    assert_same_bytes(result, expected)
