"""Sums of computed terms, through their first user: the derivatives of amax and amin."""

import pytest
import torch
from exact import DATA_KINDS, FLOATS, assert_same_bytes, make_data, raises_index_error
from rounding_edges import threads
from scatter_reference import make_index, name_of, reference_scatter

from torchops import Grouping

match = torch.ops.detops._group_match
floats = pytest.mark.parametrize("dtype", FLOATS, ids=name_of)


def tensors_of(index, size, device):
    return torch.ops.detops._group_index(index.to(device), size)


def labels(shape, dtype):
    """Values that often tie; zeros of both signs are equal, and a NaN equals nothing."""
    choices = torch.tensor([0.0, -0.0, 0.0, 0.0, 1.0, torch.nan], dtype=dtype)
    return choices[torch.randint(len(choices), shape)]


def spread(tensor):
    return torch.stack([tensor, tensor], -1)[..., 0]


def misalign(tensor):
    return torch.cat([tensor[:, :1], tensor], 1)[:, 1:]


def check(device, dtype, kind, count, width, *, slots=5, layout=torch.clone, gathers=True):
    sources = 50 if gathers else count
    target = make_index((count,), slots - 1, "skewed")  # the last group stays empty
    source = make_index((count,), sources) if gathers else torch.arange(count)
    values = make_data((sources, width), dtype, kind)
    own, other = labels((slots, width), dtype), labels((sources, width), dtype)
    terms = values[source] * (other[source] == own[target])
    groups = tensors_of(target, slots, device)
    gather = tensors_of(source, sources, device) if gathers else []
    result = match(layout(values.to(device)), own.to(device), other.to(device), groups, gather)
    if terms.numel() <= 10_000:
        index = target[:, None].expand_as(terms)
        expected = reference_scatter(torch.zeros_like(own), 0, index, terms, include_self=False)
    else:  # Too many for Python's arithmetic; sums of stored terms have their own tests.
        expected = Grouping(target, slots).reduce(terms)
    assert_same_bytes(result, expected)


@pytest.mark.sanitize
@floats
@pytest.mark.parametrize("kind", DATA_KINDS)
def test_short_groups(device, dtype, kind):
    for width, gathers in [(1, True), (3, False), (8, True), (16, False)]:
        check(device, dtype, kind, 40, width, gathers=gathers)


@pytest.mark.sanitize
@floats
@pytest.mark.parametrize("layout", [spread, misalign])
def test_rows_that_cannot_move_as_vectors(device, dtype, layout):
    check(device, dtype, "cancelling", 60, 16, layout=layout)
    check(device, dtype, "cancelling", 20_000, 64, layout=layout)


@floats
@pytest.mark.parametrize("kind", ["normal", "cancelling", "wide"])
@pytest.mark.parametrize(("count", "width"), [(3000, 8), (300, 520), (150_000, 3)])
def test_long_groups_and_wide_rows(device, dtype, kind, count, width):
    with threads(4):
        check(device, dtype, kind, count, width)


@pytest.mark.cuda
@floats
def test_a_redo_that_is_shared_among_blocks(dtype):
    check("cuda", dtype, "cancelling", 1 << 20, 16)


def test_no_updates(device):
    groups = tensors_of(torch.zeros(0, dtype=torch.long), 3, device)
    none, own = torch.ones(0, 4, device=device), torch.ones(3, 4, device=device)
    assert_same_bytes(match(none, own, none, groups, []), torch.zeros(3, 4))


@pytest.mark.cuda
def test_a_bad_source_row_is_never_read():
    groups = tensors_of(torch.tensor([0, 1]), 2, "cuda")
    with raises_index_error("out of"):
        gather = tensors_of(torch.tensor([0, 1 << 30]), 2, "cuda")
    rows = torch.ones(2, 4, device="cuda")
    assert match(rows, rows, rows, groups, gather).isnan().all()
