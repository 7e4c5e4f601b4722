"""Bags and CSR matrices, which a GPU checks in the launch that lists their long groups."""

import pytest
import torch
import torch.nn.functional as F
from exact import assert_same_bytes, raises_index_error
from memory_use import short_of_memory

import torchops

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")

ROWS = 50
# Empty, short and long groups, for one block and for several.
LENGTHS = {"few": [0, 3, 700, 1] * 3, "many": [0, 3, 1, 12] * 1_500 + [3_000, 2]}


@pytest.fixture(autouse=True)
def patched():
    with torchops.patch(strict=True):
        yield


def as_bags(offsets, rows, weights, table):
    return F.embedding_bag(rows, table, offsets[:-1], mode="sum", per_sample_weights=weights)


def as_matrix(offsets, rows, weights, table):
    shape = len(offsets) - 1, ROWS
    matrix = torch.sparse_csr_tensor(offsets, rows, weights, shape, check_invariants=False)
    return (matrix @ table.squeeze(1)).view(shape[0], -1)


def in_passes(*arguments):
    with short_of_memory("passes"):
        return as_matrix(*arguments)


def make_arguments(lengths, width, device):
    """Small integers, whose sums are exact in any order."""
    offsets = torch.tensor([0, *lengths]).cumsum(0)
    rows = torch.randint(ROWS, (sum(lengths),))
    weights, table = (torch.randint(-2, 3, shape).float() for shape in (rows.shape, (ROWS, width)))
    return [part.to(device) for part in (offsets, rows, weights, table)]


def expected_sums(*arguments):
    offsets, rows, weights, table = (part.cpu() for part in arguments)
    running = F.pad((table[rows] * weights[:, None]).long().cumsum(0), (0, 0, 1, 0))
    return running[offsets].diff(dim=0).float()


def assert_refused(call, message):
    """Passes may raise before they return; anything that is returned is NaN."""
    with raises_index_error(message):
        assert call().isnan().all()


each_call = pytest.mark.parametrize("call", [as_bags, as_matrix, in_passes])
each_width = pytest.mark.parametrize("width", [1, 8])


@pytest.mark.sanitize
@each_call
@each_width
@pytest.mark.parametrize("groups", LENGTHS)
def test_sums(device, call, width, groups):
    arguments = make_arguments(LENGTHS[groups], width, device)
    assert_same_bytes(call(*arguments), expected_sums(*arguments))


@pytest.mark.parametrize("ids", [2**20, 2**20 + 1])
def test_both_ways_to_sum_bags(device, ids):
    arguments = make_arguments([ids - 2**19, *[16] * 2**15], 2, device)
    assert_same_bytes(as_bags(*arguments), expected_sums(*arguments))


@pytest.mark.cuda
@each_call
@each_width
@pytest.mark.parametrize("groups", LENGTHS)
def test_bad_offsets_that_describe_many_long_groups(call, width, groups):
    offsets, rows, *rest = make_arguments(LENGTHS[groups], width, "cuda")
    offsets[1:-1:2], offsets[2:-1:2] = len(rows), 0
    assert_refused(lambda: call(offsets, rows, *rest), "offset 0 at position")


@pytest.mark.cuda
@each_call
@each_width
@pytest.mark.parametrize("place", [-1, -100])
def test_a_bad_row_in_a_short_or_a_long_group(call, width, place):
    offsets, rows, *rest = make_arguments(LENGTHS["many"], width, "cuda")
    rows[place] = ROWS
    message = f"index {ROWS} at position {len(rows) + place} "
    assert_refused(lambda: call(offsets, rows, *rest), message)


def test_a_matrix_with_too_few_offsets_is_refused(device):
    offsets, rows, weights, table = make_arguments([1, 2], 1, device)
    matrix = torch.sparse_csr_tensor(offsets, rows, weights, (9, ROWS), check_invariants=False)
    with pytest.raises(RuntimeError, match="9 rows has only 3 offsets"):
        matrix @ table
