"""Assignments through the patch: the last update wins, whatever the layout and the strategy."""

import math

import pytest
import torch
from exact import assert_same_bytes, make_data, raises_index_error
from forcing import must_run
from hypothesis import given
from hypothesis import strategies as st
from rounding_edges import threads
from scatter_reference import make_index

import torchops
from torchops._routing import force_strategy, strategies

# `assign_checked` takes only calls whose updates are all alike.
ORDERED = [name for name in strategies("assign", "cuda") if name != "assign_checked"]
DTYPES = [torch.int8, torch.bfloat16, torch.float32, torch.int64, torch.complex128]


def routes(names):
    forced = [pytest.param("cuda", name, marks=pytest.mark.cuda) for name in ["", *names]]
    on_cpu = [("cpu", name) for name in ["", *strategies("assign", "cpu")]]
    return pytest.mark.parametrize(("device", "strategy"), on_cpu + forced)


@pytest.fixture(autouse=True)
def patched():
    with torchops.patch(strict=True):
        yield


def assigned(target, select, values):
    """`target` after the elements that select() reads from it got `values`, one by one."""
    places = select(torch.arange(target.numel()).view(target.shape))
    last = dict(zip(places.flatten().tolist(), range(places.numel()), strict=True))
    winners = values.expand(places.shape).flatten()[list(last.values())]
    where = torch.zeros(target.numel(), dtype=torch.bool)
    where.numpy()[list(last)] = True
    in_order = winners[torch.tensor(list(last)).argsort()]
    return target.masked_scatter(where.view(target.shape), in_order)


@st.composite
def layouts(draw):
    """A function that moves a tensor to a device, in some order of its dims and with some gaps."""
    seed, pad, start = draw(st.randoms()), draw(st.sampled_from([0, 0, 1, 4])), draw(st.booleans())

    def lay_out(tensor, device):
        order = seed.sample(range(tensor.dim()), tensor.dim()) if start else range(tensor.dim())
        strides, elements = [0] * tensor.dim(), 1
        for d in reversed(order):
            strides[d], elements = elements, elements * (tensor.size(d) + pad)
        memory = tensor.new_zeros(elements + pad, device=device)
        return memory.as_strided(tensor.shape, strides, pad).copy_(tensor)

    return lay_out


shapes = st.lists(st.sampled_from([1, 2, 3, 8]), min_size=1, max_size=4)
dtypes = st.sampled_from(DTYPES)


@routes(ORDERED)
@given(data=st.data(), shape=shapes, dtype=dtypes, lay_out=layouts(), in_place=st.booleans())
def test_scatter(device, strategy, data, shape, dtype, lay_out, in_place):
    dim = data.draw(st.integers(0, len(shape) - 1))
    sizes = [7 if d == dim else data.draw(st.sampled_from([n, n, 1])) for d, n in enumerate(shape)]
    stored = make_index([data.draw(st.sampled_from([n, 1])) for n in sizes], shape[dim])
    target, src = make_data(shape, dtype), make_data(sizes, dtype)
    expected = assigned(target, lambda x: x.gather(dim, stored.expand(sizes)), src)
    call = torch.Tensor.scatter_ if in_place else torch.scatter
    index = lay_out(stored, device).expand(sizes)
    with must_run(strategy):
        result = call(lay_out(target, device), dim, index, lay_out(src, device))
    assert_same_bytes(result, expected)


@routes(ORDERED)
@given(data=st.data(), shape=shapes, dtype=dtypes, lay_out=layouts(), in_place=st.booleans())
def test_index_copy(device, strategy, data, shape, dtype, lay_out, in_place):
    dim = data.draw(st.integers(0, len(shape) - 1))
    index = make_index((data.draw(st.sampled_from([1, 5])),), shape[dim])
    target = make_data(shape, dtype)
    source = make_data(target.index_select(dim, index).shape, dtype)
    call = torch.Tensor.index_copy_ if in_place else torch.index_copy
    with must_run(strategy):
        result = call(lay_out(target, device), dim, index.to(device), lay_out(source, device))
    assert_same_bytes(result, assigned(target, lambda x: x.index_select(dim, index), source))


@routes(ORDERED)
@given(data=st.data(), shape=shapes, dtype=dtypes, lay_out=layouts())
def test_indexing(device, strategy, data, shape, dtype, lay_out):
    indexed = data.draw(st.sets(st.integers(0, len(shape) - 1), min_size=1))
    index_shapes = st.sampled_from([(4, 3), (4, 1), (3,), (1,)])
    index_dtypes = st.sampled_from([torch.int64, torch.int32])
    indices = tuple(
        torch.randint(-size, size, data.draw(index_shapes), dtype=data.draw(index_dtypes))
        if d in indexed
        else slice(None)
        for d, size in enumerate(shape)
    )
    target = make_data(shape, dtype)
    sizes = [data.draw(st.sampled_from([n, n, 1])) for n in target[indices].shape]
    values = make_data(sizes[data.draw(st.integers(0, 1)) :], dtype)
    result = lay_out(target, device)
    moved = tuple(lay_out(index, device) if torch.is_tensor(index) else index for index in indices)
    with force_strategy(strategy):  # Strides that are too irregular are left to a scatter.
        result[moved] = lay_out(values, device)
    assert_same_bytes(result, assigned(target, lambda x: x[indices], values))


@routes(ORDERED)
@pytest.mark.parametrize("pattern", ["uniform", "skewed", "sorted", "equal"])
def test_many_updates_meet(device, strategy, pattern):
    sizes = [(3_000, 40, 3), (3_000, 5_000, 1)]
    if strategy != "assign_local":
        sizes += [(4_096, 3_000, 1), (4_097, 3_000, 5), (20_000, 1_100_000, 2)]
    if strategy != "assign_local" and device == "cuda":  # several rounds of the whole grid
        sizes += [(1_200_001, 700_001, 1)]
    for count, slots, width in sizes:
        index = make_index((count,), slots, pattern)
        numbers = torch.arange(1, count + 1, dtype=torch.int32)[:, None].repeat(1, width)
        target = numbers.new_zeros(slots, width)
        expected = target.scatter_reduce(0, index[:, None].expand_as(numbers), numbers, "amax")
        with must_run(strategy):
            result = target.to(device).index_copy_(0, index.to(device), numbers.to(device))
        assert_same_bytes(result, expected)


@routes(["assign_local", "assign_checked"])
@pytest.mark.parametrize("dtype", [torch.bool, *DTYPES], ids=str)
def test_one_value(device, strategy, dtype):
    value = True if dtype == torch.bool else 3 - 2j if dtype.is_complex else -3
    for count, width in [(5, 16), (16_384, 1), (16_385, 3)]:
        target, rows = make_data((9_000, width), dtype), make_index((count,), 9_000)
        expected = target.index_fill(0, rows, value)
        target, rows = target.to(device), rows.to(device)
        with must_run(strategy):
            assert_same_bytes(target.scatter(0, rows[:, None].expand(-1, width), value), expected)
        with must_run(strategy):  # torch 2.16 takes `target[rows] = value` to index_fill_.
            target.index_put_((rows,), torch.tensor(value, dtype=dtype))
        assert_same_bytes(target, expected)


def test_a_value_that_the_type_cannot_hold_is_refused(device):
    target, index = torch.zeros(2, dtype=torch.int8, device=device), torch.tensor([0])
    with pytest.raises(RuntimeError, match="without overflow"):
        target.scatter_(0, index.to(device), 300)


def test_a_mask_takes_one_row_for_each_true(device):
    target = torch.zeros(3, 2, device=device)
    target[torch.tensor([True, False, True])] = torch.tensor([[1.0, 2], [3, 4]], device=device)
    assert target.tolist() == [[1, 2], [0, 0], [3, 4]]


def test_a_source_inside_the_target_is_read_first(device):
    memory = torch.arange(2 * 5_000.0, device=device)
    index = torch.randperm(5_000, device=device)
    expected = memory[::2].scatter(0, index, memory[::2].clone())
    assert_same_bytes(memory[::2].scatter_(0, index, memory[::2]), expected)


@pytest.mark.parametrize("count", [512, 513, 1_300])
@pytest.mark.parametrize("workers", [1, 3])
def test_cpu_threads_divide_slices_or_columns(count, workers):
    target, index = make_data((5, 40, 7, 2), torch.float32), make_index((count,), 40)
    source = make_data((5, count, 7, 2), torch.float32)
    full = make_index(source.shape, 40)
    with threads(workers), must_run("assign_in_order"):
        copied, scattered = target.index_copy(1, index, source), target.scatter(1, full, source)
    assert_same_bytes(copied, assigned(target, lambda x: x.index_select(1, index), source))
    assert_same_bytes(scattered, assigned(target, lambda x: x.gather(1, full), source))


@pytest.mark.parametrize(("width", "is_in_order"), [(63, True), (64, False)])
def test_the_cpu_groups_wide_rows_that_are_not_contiguous(width, is_in_order):
    target, new = torch.ones(90, width, dtype=torch.int8), torch.ones(width, 200, dtype=torch.int8)
    index = make_index((200, 1), 90).expand(-1, width)
    plan = torchops.explain("det_scatter_", target, 0, index, new.T, "set")
    assert (plan.strategy == "assign_in_order", plan.scratch_bytes == 0) == (is_in_order,) * 2


# Updates, bytes in a row, threads, and whether they are handed to the owners of pages.
@pytest.mark.parametrize(
    ("count", "width", "workers", "is_by_page"),
    [
        (8_191, 15, 4, False),
        (8_192, 15, 4, True),
        (8_192, 15, 3, False),
        (2**17 + 1, 4, 5, True),
        (1_023, 512, 2, False),
        (1_024, 512, 2, True),
    ],
)
@pytest.mark.parametrize("pattern", ["uniform", "skewed", "equal"])
def test_cpu_threads_own_pages(count, width, workers, is_by_page, pattern):
    target, new = make_data((3_000, width), torch.int8), make_data((count, width), torch.int8)
    rows = make_index((count,), 3_000, pattern)
    last = torch.full((3_000,), -1).scatter_reduce(0, rows, torch.arange(count), "amax")
    index = rows[:, None].expand_as(new)
    with threads(workers):
        plan = torchops.explain("det_scatter_", target, 0, index, new, "set")
        result = target.scatter(0, index, new)
    assert (plan.strategy, plan.scratch_bytes > 0) == ("assign_in_order", is_by_page)
    assert_same_bytes(result, new[last].where(last[:, None] >= 0, target))


@pytest.mark.parametrize("strategy", ["", "assign_in_order"])
@given(lay_out=layouts(), dim=st.integers(0, 2), dtype=dtypes)
def test_the_cpu_copies_adjacent_columns_together(strategy, lay_out, dim, dtype):
    target, index = make_data((4, 6, 64), dtype), make_index((9,), 4)
    source = make_data(target.index_select(dim, index).shape, dtype)
    with force_strategy(strategy):
        result = lay_out(target, "cpu").index_copy_(dim, index, lay_out(source, "cpu"))
    assert_same_bytes(result, assigned(target, lambda x: x.index_select(dim, index), source))


@pytest.mark.parametrize("bad", [-51, 50, 2**32 + 1, -(2**63)])
@pytest.mark.parametrize("place", [0, 39_998])
def test_the_cpu_names_the_first_bad_index_and_writes_nothing(bad, place):
    target, columns = torch.ones(4, 50), make_index((40_000,), 50)
    columns[place], columns[-1] = bad, 99
    message = rf"index {bad} at position {place} is out of range \[-50, 50\)"
    with pytest.raises(IndexError, match=message), must_run("assign_in_order"):
        target[columns.remainder(4), columns] = torch.zeros(40_000)
    assert target.eq(1).all()


@pytest.mark.cuda
@pytest.mark.sanitize
@pytest.mark.parametrize("strategy", strategies("assign", "cuda"))
@pytest.mark.parametrize("bad", [-51, 50, 2**32 + 1, -(2**63)])
def test_the_first_bad_index_is_named_and_nothing_is_written(strategy, bad):
    target = torch.ones(4, 50, 3, device="cuda")
    rows, columns = torch.arange(4, device="cuda")[:, None], make_index((700,), 50).cuda()
    columns[[600, 650]] = torch.tensor([bad, 99], device="cuda")
    alike = strategy == "assign_checked"
    values = torch.zeros(() if alike else (4, 700, 3), device="cuda")
    message = rf"index_put\(\): index {bad} at position 600 is out of range \[-50, 50\)"
    with raises_index_error(message), must_run(strategy):
        target[rows, columns] = values
    assert target.cpu().eq(1).all()
    with raises_index_error(rf"index {bad} at position 600 .* \[0, 50\)"), must_run(strategy):
        result = target.index_copy(1, columns, values.expand(4, 700, 3))
    assert all(map(math.isnan, result.flatten().tolist()))


@pytest.mark.cuda
def test_a_small_write_is_one_launch_without_scratch():
    cache = torch.zeros(64, 2, 9_000, 4, device="cuda")[:, :, ::2].transpose(0, 1)
    for count, strategy in [(4_096, "assign_local"), (4_097, "assign_by_update")]:
        index = make_index((count,), 4_500).cuda()
        new = torch.ones(2, 64, count, 4, device="cuda")
        plan = torchops.explain("det_scatter_", cache, 2, index[:, None].expand_as(new), new, "set")
        assert (plan.strategy, plan.launches) == (strategy, 1)
        assert (plan.scratch_bytes == 0) == (strategy == "assign_local")
