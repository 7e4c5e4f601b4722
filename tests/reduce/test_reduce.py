"""The values of reduce_axis and argreduce, by bytes, on every strategy."""

import itertools
import math

import pytest
import torch
from exact import COMPLEX, DATA_KINDS, FLOATS, INTEGERS, assert_same_bytes, make_data
from hypothesis import given
from hypothesis import strategies as st
from reduce_reference import (
    ARGREDUCE,
    LAYOUTS,
    MANY_DIMS_LAYOUTS,
    REDUCE_AXIS,
    STRATEGIES,
    SUMS,
    check,
    general_strategies,
    operator_of,
    run,
    unprovable,
)
from rounding_edges import threads, tie_case

import torchops
from torchops._routing import force_strategy

REALS = [*FLOATS, *INTEGERS, torch.bool]
UNSIGNED = [torch.uint16, torch.uint32, torch.uint64]
ALL_LAYOUTS = LAYOUTS | MANY_DIMS_LAYOUTS
ONE_OF_EACH_WIDTH = [torch.int8, torch.bfloat16, torch.float32, torch.int64]


def data_of(dtype, kind="normal"):
    return lambda shape: make_data(shape, dtype, kind)


def factors_of(dtype):
    """Data whose long products neither overflow nor vanish."""
    if dtype.is_floating_point or dtype.is_complex:
        return lambda shape: 1 + make_data(shape, dtype) / 16
    return lambda shape: make_data(shape, dtype) | True


def rows_and_columns(data):
    """Between them they can run every strategy."""
    return [(data((3, 150)), 1), (data((40, 16)), 0)]


def check_on_every_strategy(cases, reduce, device, **options):
    ran = set().union(*(check(x, dim, reduce, device, **options) for x, dim in cases))
    assert ran >= ({"product_tree"} if reduce == "prod" else general_strategies(device))


@pytest.mark.parametrize("reduce", [*REDUCE_AXIS, *ARGREDUCE])
def test_layouts(device, reduce):
    layouts = LAYOUTS if reduce in ARGREDUCE else ALL_LAYOUTS
    for dtype in FLOATS[1:] if reduce in SUMS else ONE_OF_EACH_WIDTH:
        data = factors_of(dtype) if reduce == "prod" else data_of(dtype)
        check_on_every_strategy([layout(data) for layout in layouts.values()], reduce, device)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_unproved_sums_on_every_layout(device, dtype):
    cases = [layout(data_of(dtype, "cancelling")) for layout in ALL_LAYOUTS.values()]
    check_on_every_strategy(cases, "sum", device)


@pytest.mark.parametrize("kind", DATA_KINDS)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_hard_data(device, dtype, kind):
    data = data_of(dtype, kind)
    cases = [*rows_and_columns(data), (data((100, 2)), 1), (data((6, 40)), 0)]
    for reduce in [*REDUCE_AXIS, *ARGREDUCE]:
        for x, dim in cases:
            check(x, dim, reduce, device)


@pytest.mark.parametrize(
    ("outputs", "terms"), [(300, 5), (40, 256), (36, 257), (5, 1023), (9, 1024), (1, 40_001)]
)
def test_data_that_defeats_every_proof(device, outputs, terms):
    for dtype in FLOATS[1:]:
        x = unprovable(outputs, terms, dtype)
        x[1::3] = make_data(x[1::3].shape, dtype)  # proved outputs between the others
        check(x, 1, "sum", device)
        check(x.T.contiguous(), 0, "mean", device)


@pytest.mark.cuda
@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", FLOATS[:3], ids=str)
@pytest.mark.parametrize("reduce", ["sum", "mean"])
def test_layers(dtype, reduce):
    def ran(x, dim):
        return check(x, dim, reduce, "cuda", strategies=[""]) == {"layers"}

    for layers in range(1, 10):
        assert ran(make_data((3, layers, 24), dtype), 1) == (2 <= layers <= 8)
    for layers, kind in zip(itertools.cycle([2, 3, 8]), DATA_KINDS):
        assert ran(make_data((layers, 2056), dtype, kind), 0)
    for layers in (3, 4, 7):
        assert ran(tie_case(dtype, reduce, layers)[0], 0)
    x = make_data((4, 5, 40), dtype)
    assert ran(x[:, ::2, 8:32], 0)
    assert not ran(x[..., 1:33], 0) and not ran(x[..., :30], 0)


def test_a_redo_longer_than_its_counters_hold(device):
    """Every slot of an unsplit block gets more than 2^15 terms whose digits are all ones."""
    terms = 70_000
    x = torch.full((terms, 32), 2.0**24 - 1)
    x[0], x[-1] = 2.0**100, -(2.0**100)
    expected = torch.full((32,), float((2**24 - 1) * (terms - 2)))
    for strategy in ("columns:8:0:8", "split_columns"):
        with force_strategy(strategy):
            assert_same_bytes(torchops.reduce_axis(x.to(device), 0), expected)


@pytest.mark.parametrize("dtype", [*INTEGERS, *UNSIGNED, torch.bool], ids=str)
def test_integers(device, dtype):
    for reduce in ["sum", "nansum", "amax", "amin", *ARGREDUCE]:
        check_on_every_strategy(rows_and_columns(data_of(dtype)), reduce, device)
    for x, dim in rows_and_columns(data_of(dtype)):
        check(x[:3, :4], dim, "prod", device)


@pytest.mark.parametrize("dtype", [*COMPLEX, torch.complex32], ids=str)
@pytest.mark.filterwarnings("ignore:ComplexHalf support is experimental")
def test_complex(device, dtype):
    for kind in ("normal", "cancelling", "special"):
        x = make_data((6, 70), dtype, kind)
        for reduce in ["sum", "mean", "prod"] + (["nansum"] if dtype in COMPLEX else []):
            for dim in (0, 1, []):
                check(x, dim, reduce, device)


@pytest.mark.parametrize("dtype", [*REALS, *COMPLEX], ids=str)
def test_any_and_all_find_a_single_element(device, dtype):
    """The least nonzero value counts, in either part, and -0 does not."""
    for (x, dim), reduce in itertools.product(rows_and_columns(data_of(dtype)), ("any", "all")):
        parts = torch.view_as_real(x) if dtype.is_complex else x[..., None]
        least = torch.ones(1, dtype=torch.int64).view(parts.dtype)[0]
        zero = -0.0 if parts.is_floating_point() else 0
        parts[...] = zero
        if reduce == "any":
            parts[1, -1, -1] = parts[-1, 2, 0] = least
        else:
            parts[..., -1] = least
            parts[1, -1] = parts[-1, 2] = zero
        check(x, dim, reduce, device)


@pytest.mark.parametrize("source", [*REALS, *COMPLEX], ids=str)
@pytest.mark.filterwarnings("ignore:Casting complex values to real")
def test_dtype_casts_each_term(device, source):
    floating = source.is_floating_point or source.is_complex
    for target in [*FLOATS, torch.complex64, torch.int8, torch.int64, torch.bool]:
        # A float out of an integer's range has no defined cast.
        x = make_data((5, 68), source) * 20 if floating else make_data((5, 68), source)
        means = ["mean"] if target.is_floating_point or target.is_complex else []
        for reduce in ["sum", *means]:
            check(x, 0, reduce, device, dtype=target)
            check(x, 1, reduce, device, dtype=target)
        check(x[:, :3], 1, "prod", device, dtype=target)


@pytest.mark.parametrize("source", FLOATS, ids=str)
def test_dtype_on_hard_data(device, source):
    for target in FLOATS:
        for kind in ("wide", "cancelling", "special"):
            for x, dim in rows_and_columns(data_of(source, kind)):
                check(x, dim, "nansum", device, dtype=target)


def test_a_cast_to_an_integer_is_the_same_on_every_device(device):
    x = torch.tensor([[math.nan], [math.inf], [-1e30], [-2.9]], device=device)
    assert torchops.reduce_axis(x, 1, dtype=torch.int64).tolist() == [0, 2**63 - 1, -(2**63), -2]


@pytest.mark.parametrize("dtype", REALS, ids=str)
def test_the_first_of_equal_extremes_wins(device, dtype):
    few = data_of(dtype, "subnormal") if dtype.is_floating_point else data_of(torch.bool)
    limits = torch.finfo if dtype.is_floating_point else torch.iinfo
    ends = [False, True] if dtype == torch.bool else [limits(dtype).min, limits(dtype).max]
    for reduce in ARGREDUCE:
        for layout in ("vector", "odd rows", "odd columns", "columns"):
            x, dim = LAYOUTS[layout](lambda shape: few(shape).to(dtype))
            check(x, dim, reduce, device)
            for end in ends:
                check(torch.full_like(x, end), dim, reduce, device)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_zeros_and_nans_at_every_position(device, dtype):
    """Row i has its special element at i, and another that must lose to it further on."""
    size = 36
    bits = torch.tensor([-1, -2])
    nans = bits.to({2: torch.int16, 4: torch.int32, 8: torch.int64}[dtype.itemsize]).view(dtype)
    zeros = torch.tensor([-0.0, 0.0], dtype=dtype)
    for first, later in (nans, zeros, zeros.flip(0)):
        for reduce, others in (("max", -1), ("min", 1), ("amax", -1), ("amin", 1)):
            x = torch.full((size, size), others, dtype=dtype)
            x.diagonal().copy_(first)
            x.diagonal(3).copy_(later)
            check(x, 1, reduce, device)
            check(x.T.contiguous(), 0, reduce, device)


@pytest.mark.parametrize("count", [1, 2, 7, 8, 9, 255, 257, 2048, 2049, 70_001])
def test_products_follow_the_tree(device, count):
    for dtype in (torch.float64, torch.complex128, torch.int64):
        x = factors_of(dtype)((1 if count > 10_000 else 9, count))
        check(x, 1, "prod", device)
        check(x.T.contiguous(), 0, "prod", device)


@pytest.mark.cuda
def test_a_product_of_three_passes():
    x = 1 + torch.randn(5_000_001, dtype=torch.float64) / 1000
    assert torchops.explain("reduce_axis", x.cuda(), 0, "prod").launches == 3
    assert_same_bytes(*(torchops.reduce_axis(t, 0, "prod") for t in (x.cuda(), x)))


@pytest.mark.cuda
@pytest.mark.parametrize("lanes", [1, 2, 5, 32, 64, 256])
def test_any_team_shape_gives_the_same_bytes(lanes):
    forced = [f"{name}:{lanes}:{splits}:{width}"
              for name in STRATEGIES["cuda"] for splits, width in ((3, 0), (40, 3))]  # fmt: skip
    for name, layout in ALL_LAYOUTS.items():
        x, dim = layout(data_of(torch.float32, "cancelling"))
        check(x, dim, "sum", "cuda", forced)
        if name in LAYOUTS:
            check(x, dim, "max", "cuda", forced)


def check_merges_by_a_launch():
    """Splits with more partial results than a block merges, and a redo across the device."""
    forced = "split_columns:1:80:64"
    cases = [(unprovable(512, 80, dtype).T.contiguous(), "mean") for dtype in FLOATS]
    for dtype in INTEGERS[1:]:
        cases += [(make_data((80, 512), dtype), reduce) for reduce in ("sum", "amin", "max")]
    for x, reduce in cases:
        with force_strategy(forced):
            launches = torchops.explain(operator_of(reduce), x.cuda(), 0, reduce).launches
        assert launches == (3 if reduce == "mean" else 2)
        check(x, 0, reduce, "cuda", [forced])


@pytest.mark.cuda
def test_streams_count_their_blocks_apart():
    """More streams than have counters, each with split calls that overlap the others'."""
    x = torch.randn(3, 200_000, device="cuda")
    expected = [*run(x, 1, "sum"), *run(x, 1, "max")]
    streams = [torch.cuda.Stream(priority=-(i % 3)) for i in range(96)]
    torch.cuda.synchronize()
    results = []
    for stream in streams * 2:
        with torch.cuda.stream(stream):
            if len(results) < len(streams):
                torch.cuda._sleep(10**7)
            results.append([*run(x, 1, "sum"), *run(x, 1, "max")])
    torch.cuda.synchronize()
    assert all(all(map(torch.equal, result, expected)) for result in results)


@pytest.mark.cuda
@pytest.mark.sanitize
def test_every_kernel():
    """Short enough for compute-sanitizer."""
    pairs = [(dtype, None) for dtype in FLOATS] + [(torch.float32, torch.float64)]
    for source, target in [*pairs, (torch.bfloat16, torch.float32), (torch.half, torch.float32)]:
        x = unprovable(4, 264, source)
        cases = [(x, 1), (x.T.contiguous(), 0), (x[:, 1:], 1), (unprovable(3, 5, source), 1)]
        check_on_every_strategy(cases, "sum", "cuda", dtype=target)
    for target in (*FLOATS, torch.int32):
        source = torch.float64 if target != torch.float64 else torch.bfloat16
        x = unprovable(3, 70, source) if target in FLOATS else make_data((3, 70), source)
        assert check(x, 1, "sum", "cuda", dtype=target) == {"strided", "split_strided"}
    for dtype in INTEGERS[1:]:
        for reduce in ("sum", "amax", "min"):
            check_on_every_strategy(rows_and_columns(data_of(dtype)), reduce, "cuda")
    for dtype in INTEGERS[1:3]:  # narrow columns whose results are not neighbours
        check(*LAYOUTS["permuted outputs"](data_of(dtype)), "amax", "cuda")
    check_merges_by_a_launch()
    for dtype in (torch.float32, torch.complex64, torch.int32):
        check(factors_of(dtype)((2, 3000)), 1, "prod", "cuda")


@st.composite
def strided_views(draw, dtypes):
    shape = draw(st.lists(st.sampled_from([1, 2, 3, 4, 8, 13, 36]), min_size=1, max_size=4))
    while math.prod(shape) > 3000:
        shape.pop()
    torch.manual_seed(draw(st.integers(0, 1000)))
    x = make_data(shape, draw(st.sampled_from(dtypes)), draw(st.sampled_from(DATA_KINDS)))
    slices = st.sampled_from([slice(None), slice(None), slice(-3, None), slice(None, None, 2)])
    x = x[tuple(draw(slices) for _ in shape)].permute(draw(st.permutations(range(len(shape)))))
    return x.expand([draw(st.sampled_from([1, 5])) if size == 1 else size for size in x.shape])


@given(x=strided_views(FLOATS + COMPLEX), data=st.data())
def test_random_views_of_sums_and_products(device, x, data):
    dims = data.draw(st.lists(st.integers(0, x.dim() - 1), unique=True))
    for reduce in [*SUMS, "prod"]:
        check(x, dims, reduce, device)


@given(x=strided_views(REALS), data=st.data())
def test_random_views_of_extremes(device, x, data):
    dim = data.draw(st.integers(-x.dim(), x.dim() - 1))
    for reduce in ["amax", "amin", "any", "all", *ARGREDUCE]:
        check(x, dim, reduce, device)


@pytest.mark.parametrize("reduce", ["sum", "mean", "prod", "max"])
def test_a_row_does_not_depend_on_its_batch_or_layout(device, reduce):
    batch = factors_of(torch.float32)((700, 1500))
    expected = [run(row, 0, reduce) for row in batch[:3]]
    batch = batch.to(device)
    for x in (batch, batch[:3], batch.T.contiguous().T, batch.repeat_interleave(2, 1)[:, ::2]):
        for i, wanted in enumerate(expected):
            for result, part in zip(run(x, 1, reduce), wanted, strict=True):
                assert_same_bytes(result[i], part)


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("shape", "dim"),
    [((300_001, 3), 1), ((3, 300_000), 0), ((300_001, 3), 0), ((2, 600_001), 1),
     ((9001, 100), 1), ((9001, 100), 0), ((1001, 1001), 0), ((40, 301, 129), 1)],
    ids=str,
)  # fmt: skip
def test_devices_agree_on_inputs_of_many_blocks(shape, dim):
    for dtype, kind in [
        (torch.float32, "normal"),
        (torch.bfloat16, "wide"),
        (torch.double, "ties"),
    ]:
        x = make_data(shape, dtype, kind)
        for reduce in ("sum", "mean", "amin", "max"):
            results = zip(run(x.cuda(), dim, reduce), run(x, dim, reduce), strict=True)
            for on_gpu, on_cpu in results:
                assert_same_bytes(on_gpu, on_cpu)


@pytest.mark.parametrize(
    ("terms", "dtype", "reduce", "expected"),
    [
        ([4, math.nan, 6], torch.float32, "amax", math.nan),
        ([2.0**127, 2.0**127], torch.float32, "mean", 2.0**127),
        ([1e8, 1, -1e8], torch.float32, "sum", 1),
        ([3e38, 3e38, -3e38], torch.float32, "sum", 3e38),
        ([1, 2.0**-8, 2.0**-30], torch.bfloat16, "sum", 1.0078125),
        ([1] + [0] * 511, torch.bfloat16, "mean", 1 / 512),
        ([3e38] * 5 + [2.0**100 + 2.0**77] + [-3e38] * 5, torch.float32, "sum", 2.0**100 + 2.0**77),
        ([1e308, 1e308, -1e308], torch.float64, "sum", 1e308),
        ([-0.0, -0.0], torch.float32, "sum", 0.0),
        ([-(2.0**-149), 0, 0], torch.float32, "mean", -0.0),
        ([math.inf, -math.inf], torch.float32, "sum", math.nan),
    ],
)
def test_known_results(device, terms, dtype, reduce, expected):
    result = torchops.reduce_axis(torch.tensor(terms, dtype=dtype, device=device), 0, reduce)
    assert_same_bytes(result, torch.tensor(expected, dtype=dtype))


def test_the_first_maximum_of_2_9_9(device):
    result = torchops.argreduce(torch.tensor([2.0, 9, 9], device=device), 0)
    assert (result.values.item(), result.indices.item()) == (9, 1)


@pytest.mark.parametrize("dtype", FLOATS[:3], ids=str)
def test_means_on_and_beside_a_tie(device, dtype):
    """The reciprocal that stands in for a division must not move a mean across a boundary."""
    half_place = torch.finfo(dtype).eps / 2
    least = torch.finfo(dtype).eps * torch.finfo(dtype).tiny
    for count in (3, 7, 49, 93):
        ties = [1, 3, 5, -1]
        nudges = [0, least, -least, max(2.0**-46, least), -max(2.0**-46, least)]
        x = torch.zeros(len(ties), len(nudges), count, dtype=torch.float64)
        x[..., 0] = count
        x[..., 1] = torch.tensor(ties)[:, None] * count * half_place
        x[..., 2] = torch.tensor(nudges, dtype=torch.float64)
        check(x.to(dtype), 2, "mean", device)


def test_subnormals_count_when_the_thread_flushes_them():
    x = make_data((300, 300), torch.float32, "subnormal")
    expected = [torchops.reduce_axis(x, dim) for dim in (0, 1)]
    torch.set_flush_denormal(True)
    try:
        results = [torchops.reduce_axis(x, dim) for dim in (0, 1)]
    finally:
        torch.set_flush_denormal(False)
    for result, wanted in zip(results, expected, strict=True):
        assert_same_bytes(result, wanted)
    assert 1.0 + float("1e-20") == 1.0  # and the thread rounds to nearest again


@pytest.mark.parametrize("count", [1, 2, 5])
def test_any_number_of_threads(count):
    x = unprovable(3, 60_001, torch.float32)
    expected = x[:, 30_000].clone()
    with threads(count):
        for view, dim in ((x, 1), (x.T.contiguous(), 0)):
            assert_same_bytes(torchops.reduce_axis(view, dim), expected)
            assert torch.equal(torchops.argreduce(view, dim).indices, x.argmax(1))
