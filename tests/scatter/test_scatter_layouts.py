"""Shapes and strides: any layout gives the reference's bytes, and common ones need no copy."""

import pytest
import torch
from exact import assert_same_bytes, make_data
from hypothesis import given, settings
from hypothesis import strategies as st
from scatter_reference import REDUCES, has_reduce, layouts, make_index, reference_scatter

import torchops
from torchops._routing import force_strategy

detops = torch.ops.detops
DTYPES = [torch.float32, torch.bfloat16, torch.complex64, torch.int16]


@st.composite
def scatter_calls(draw):
    rank = draw(st.integers(1, 4))
    dim = draw(st.integers(-rank, rank - 1))
    index_shape = draw(st.lists(st.sampled_from([1, 2, 2, 3, 3]), min_size=rank, max_size=rank))
    spare = st.sampled_from([0, 0, 0, 0, 1])
    target_shape = [size + draw(spare) for size in index_shape]
    target_shape[dim] = draw(st.integers(1, 4))
    src_shape = [size + draw(spare) for size in index_shape]
    in_place = draw(st.booleans())
    return {
        "dim": dim,
        "shapes": (target_shape, index_shape, src_shape),
        "layouts": (
            draw(layouts(rank, expands=0 if in_place else 0.1)),
            draw(layouts(rank, expands=0.5)),
            draw(layouts(rank, expands=0.1)),
        ),
        "in_place": in_place,
        "dtype": draw(st.sampled_from(DTYPES)),
        "index_dtype": draw(st.sampled_from([torch.int64, torch.int32])),
        "reduce": draw(st.sampled_from(["sum", *REDUCES])),
        "include_self": draw(st.booleans()),
    }


@settings(max_examples=250)
@given(call=scatter_calls())
def test_any_layout_matches_the_reference(device, call):
    dim, dtype, include_self = call["dim"], call["dtype"], call["include_self"]
    reduce = call["reduce"] if has_reduce(dtype, call["reduce"]) else "sum"
    target_shape, index_shape, src_shape = call["shapes"]
    values = (
        make_data(target_shape, dtype),
        make_index(index_shape, target_shape[dim]).to(call["index_dtype"]),
        make_data(src_shape, dtype),
    )
    target, index, src = (
        layout.apply(value.to(device))
        for layout, value in zip(call["layouts"], values, strict=True)
    )
    expected = reference_scatter(target, dim, index, src, reduce, include_self)
    if call["in_place"]:
        memory = target.as_strided((target.untyped_storage().nbytes() // dtype.itemsize,), (1,), 0)
        expected_memory = memory.clone()
        expected_memory.as_strided(target.shape, target.stride(), target.storage_offset()).copy_(
            expected
        )
        result = detops.det_scatter_(target, dim, index, src, reduce, include_self=include_self)
        assert result is target
        assert_same_bytes(memory, expected_memory)
    else:
        result = torchops.det_scatter(target, dim, index, src, reduce, include_self=include_self)
        assert result.stride() == torch.scatter(target, dim, index, src).stride()
        assert_same_bytes(result, expected)

    taken = detops._take(target, dim, index, "take")
    assert_same_bytes(taken, target.gather(dim, index.long()))


def rows(*shape):
    return torch.randn(shape)


def along(dim, shape, slots, batch_dims=0):
    """An index that varies along `dim` and the first `batch_dims`, and is expanded elsewhere."""
    stored = [size if d == dim or d < batch_dims else 1 for d, size in enumerate(shape)]
    return make_index(stored, slots), shape


def channels_last(*shape):
    return rows(*shape).contiguous(memory_format=torch.channels_last)


# target, dim, (stored index, its shape), src
USED_WHERE_THEY_LIE = {
    "rows": lambda: (rows(9, 64), 0, along(0, (50, 64), 9), rows(50, 64)),
    "columns": lambda: (rows(64, 9), 1, along(1, (64, 50), 9), rows(64, 50)),
    "transposed src": lambda: (rows(9, 64), 0, along(0, (50, 64), 9), rows(64, 50).T),
    "transposed target": lambda: (rows(64, 9).T, 0, along(0, (50, 64), 9), rows(50, 64)),
    "sliced": lambda: (rows(18, 80)[::2, 8:72], 0, along(0, (50, 64), 9), rows(50, 99)[:, :64]),
    "windows": lambda: (rows(9, 8, 8), 0, along(0, (50, 8, 8), 9), rows(50, 8, 8)),
    "middle dim": lambda: (rows(4, 9, 16), 1, along(1, (4, 50, 16), 9), rows(4, 50, 16)),
    "batched": lambda: (rows(4, 9, 16), 1, along(1, (4, 50, 16), 9, 1), rows(4, 50, 16)),
    "full, transposed": lambda: (rows(9, 64).T, 1, along(1, (64, 50), 9, 1), rows(50, 64).T),
    "expanded src": lambda: (rows(9, 64), 0, along(0, (50, 64), 9), rows(64).expand(50, 64)),
    "channels last": lambda: (
        channels_last(2, 8, 9, 4),
        2,
        along(2, (2, 8, 50, 4), 9, 1),
        channels_last(2, 8, 50, 4),
    ),
}


@pytest.mark.parametrize("layout", USED_WHERE_THEY_LIE)
def test_common_layouts_copy_nothing(device, layout):
    target, dim, (index, shape), src = USED_WHERE_THEY_LIE[layout]()

    def arguments(where, dtype, index_dtype):
        expanded = index.to(where, index_dtype).expand(shape)
        return converted(target, where, dtype), dim, expanded, converted(src, where, dtype)

    expected = reference_scatter(target, dim, index.expand(shape), src)
    assert_same_bytes(detops.scatter_add_(*arguments(device, torch.float32, torch.int64)), expected)
    # This strategy's own scratch does not depend on the dtypes; that of a copy would.
    with force_strategy("grouped"):
        narrow = torchops.explain("scatter_add_", *arguments("cpu", torch.float32, torch.int32))
        wide = torchops.explain("scatter_add_", *arguments("cpu", torch.float64, torch.int64))
    assert narrow == wide


def converted(tensor, device, dtype):
    """A copy with the same strides."""
    memory = tensor.new_empty(0).set_(tensor.untyped_storage()).to(device, dtype, copy=True)
    return memory.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


@pytest.mark.parametrize(
    ("columns", "length", "slots"), [(128, 8_191, 300), (128, 8_192, 4_096), (127, 8_400, 4_097)]
)
@pytest.mark.parametrize("reduce", ["mean", "set"])
@pytest.mark.parametrize("transposed", ["target", "src", "both"])
def test_large_transposed_operands(device, columns, length, slots, reduce, transposed):
    """On both sides of the sizes at which they are taken by column or copied."""
    target, src = (torch.randn(rows, columns, device=device) for rows in (slots, length))
    index = make_index((length, 1), slots).to(device).expand(src.shape)
    expected = torchops.det_scatter(target, 0, index, src, reduce)
    target = target if transposed == "src" else target.T.contiguous().T
    src = src if transposed == "target" else src.T.contiguous().T
    assert_same_bytes(detops._take(target.T, 1, index.T, "take"), target.T.gather(1, index.T))
    assert_same_bytes(detops.det_scatter_(target, 0, index, src, reduce), expected)


@pytest.mark.cuda
@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", [torch.uint8, torch.half, torch.float, torch.cfloat], ids=str)
@pytest.mark.parametrize(("batches", "channels"), [(1, 70), (3, 15), (3, 16), (2, 129)])
def test_operands_that_a_gpu_transposes_in_tiles(dtype, batches, channels):
    points = 2**20 // (batches * channels) + 3
    target, src = (make_data((batches, channels, points + 1), dtype)[..., 1:] for _ in range(2))
    index = make_index((batches, 1, points), points)
    expected = torchops.det_scatter(target, 2, index.expand(src.shape), src, "set")
    target, src = (converted(tensor, "cuda", dtype) for tensor in (target, src))
    index = index.cuda().expand(src.shape)
    assert_same_bytes(detops._take(target, 2, index, "take"), target.gather(2, index))
    assert_same_bytes(detops.det_scatter_(target, 2, index, src, "set"), expected)


def test_an_expanded_index_stays_expanded_when_operands_are_copied(device):
    target, src = torch.zeros(2, 64, 10, device=device), torch.ones(2, 64, 500, device=device)
    index = make_index((2, 1, 500), 10).to(device).expand(src.shape)
    plan = torchops.explain("scatter_add", target, 2, index, src)
    copies = src.nbytes + target.nbytes
    assert copies <= plan.scratch_bytes < copies + index.numel() * 4


def test_an_index_expanded_along_the_rows(device):
    index = torch.tensor([[1], [0]], device=device).expand(2, 3)
    ones = torch.ones(2, 3, device=device)
    assert_same_bytes(torchops.scatter_add(torch.zeros_like(ones), 0, index, ones), ones)


@pytest.mark.parametrize("target_shape", [(), (1,)], ids=str)
@pytest.mark.parametrize(
    ("index_shape", "src_shape"), [((), ()), ((), (3,)), ((1,), ()), ((3,), (3,))], ids=str
)
@pytest.mark.parametrize("dim", [0, -1])
def test_scalars_are_vectors_of_one(device, target_shape, index_shape, src_shape, dim):
    target = torch.full(target_shape, 5.0, device=device, requires_grad=True)
    index = torch.zeros(index_shape, dtype=torch.int64, device=device)
    src = torch.full(src_shape, 2.0, device=device, requires_grad=True)
    result = torchops.scatter_add(target, dim, index, src)
    assert_same_bytes(result, torch.scatter_add(target, dim, index, src))
    for reduce in REDUCES:
        result = torchops.det_scatter(target, dim, index, src, reduce, include_self=False)
        assert torch.autograd.grad(result.sum(), src)[0].sum() > 0


@pytest.mark.parametrize(
    ("target_shape", "index_shape", "src_shape"),
    [((3,), (0,), (0,)), ((0,), (0,), (2,)), ((3, 0), (2, 0), (2, 0)), ((3, 2), (0,), (5, 1, 1))],
    ids=str,
)
def test_an_empty_index_changes_nothing(device, target_shape, index_shape, src_shape):
    target, src = torch.randn(target_shape, device=device), torch.randn(src_shape, device=device)
    index = torch.empty(index_shape, device=device)  # PyTorch ignores its dtype too
    for reduce in REDUCES:
        result = torchops.det_scatter(target, 0, index, src, reduce, include_self=False)
        assert result is not target
        assert_same_bytes(result, target)
    assert torchops.explain("scatter_add", target, 0, index, src) == ("none", 0, 0)


@pytest.mark.parametrize("reduce", ["sum", "prod"])
@pytest.mark.parametrize("lazy", [torch.conj, torch._neg_view], ids=["conj", "neg"])
def test_lazy_conjugation_and_negation(device, reduce, lazy):
    target, src = (lazy(make_data((n,), torch.complex64).to(device)) for n in (4, 9))
    index = make_index((9,), 4).to(device)
    expected = reference_scatter(target, 0, index, src, reduce)
    assert_same_bytes(torchops.det_scatter(target, 0, index, src, reduce), expected)
    assert_same_bytes(detops.det_scatter_(target, 0, index, src, reduce), expected)


def test_a_lazy_clone_is_not_written_through(device):
    original = torch.zeros(3, device=device)
    index = torch.arange(3, device=device)
    written = detops.scatter_add_(original._lazy_clone(), 0, index, torch.ones(3, device=device))
    assert (original.tolist(), written.tolist()) == ([0, 0, 0], [1, 1, 1])


def test_explaining_runs_nothing(device):
    for target in (torch.zeros(4, 6, device=device), torch.zeros(4, 9, device=device)[:, :6]):
        index = make_index((5, 6), 4).to(device)
        plan = torchops.explain("scatter_add_", target, 0, index, torch.ones(5, 6, device=device))
        assert plan.strategy not in ("none", "copy")
        assert not target.any()


@pytest.mark.cuda
@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", [torch.int8, torch.float32], ids=str)
@pytest.mark.parametrize(
    ("outer", "length", "slots", "width"),
    [(1, 5, 1, 2), (1, 20_001, 3_000, 33), (3, 700, 90, 1), (1, 300, 40, 600)],
)
def test_a_take_in_sorted_order_gives_the_same_rows(dtype, outer, length, slots, width):
    table = make_data((outer, slots, width), dtype).cuda()
    index = torch.randint(slots, (outer, length, 1), device="cuda").expand(-1, -1, width)
    with force_strategy("sorted"):
        assert torchops.explain("_take", table, 1, index, "take").scratch_bytes > 0
        assert_same_bytes(detops._take(table, 1, index, "take"), table.gather(1, index))


@pytest.mark.cuda
@pytest.mark.parametrize(("length", "is_sorted"), [(1_200_000, True), (1_199_999, False)])
def test_a_take_sorts_its_index_if_it_reads_a_large_table_many_times(length, is_sorted):
    table = torch.randn(400_000, 32, device="cuda")
    index = torch.randint(len(table), (length, 1), device="cuda").expand(-1, 32)
    torch.cuda.reset_peak_memory_stats()
    taken = detops._take(table, 0, index, "take")
    assert (torch.cuda.max_memory_allocated() > torch.cuda.memory_allocated()) == is_sorted
    assert torch.equal(taken, table.gather(0, index))
