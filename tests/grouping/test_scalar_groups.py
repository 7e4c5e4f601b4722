"""A CSR matrix times a vector, whose short rows are summed many at a time."""

import pytest
import torch
from exact import DATA_KINDS, FLOATS, assert_same_bytes, make_data, raises_index_error
from scatter_reference import reference_scatter

import torchops

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")

COLUMNS = 50
# Rows that are empty, that end a warp's batch of loads, and that are too long for one thread.
LENGTHS = {
    "short": [0, 3, 1, 0, 12] * 61,
    "mixed": [700, 300, 2, 0, 32, 33] + [5] * 90 + [192, 257, 0, 1] + [0] * 40 + [400],
}


def multiply(lengths, columns, values, vector, index_dtype=torch.int64):
    offsets = torch.tensor([0, *lengths]).cumsum(0)
    indices = (part.to(vector.device, index_dtype) for part in (offsets, columns))
    shape = len(lengths), COLUMNS
    matrix = torch.sparse_csr_tensor(
        *indices, values.to(vector.device), shape, check_invariants=False
    )
    with torchops.patch(strict=True):
        return matrix @ vector


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("rows", LENGTHS)
def test_each_row_is_exact(device, dtype, rows):
    lengths = LENGTHS[rows]
    row_of = torch.repeat_interleave(torch.tensor(lengths))
    columns = torch.randint(COLUMNS, row_of.shape)
    vector = (2.0 ** torch.randint(2, (COLUMNS,))).to(dtype)
    for turn, kind in enumerate(DATA_KINDS):
        values = make_data(row_of.shape, dtype, kind)
        zeros = torch.zeros(len(lengths), dtype=dtype)
        expected = reference_scatter(zeros, 0, row_of, values * vector[columns])
        index_dtype = (torch.int64, torch.int32)[turn % 2]
        result = multiply(lengths, columns, values, vector.to(device), index_dtype)
        assert_same_bytes(result, expected)


@pytest.mark.cuda
@pytest.mark.parametrize(("rows", "place"), [("short", 975), ("mixed", 1001), ("mixed", 500)])
def test_a_bad_column_is_found_in_any_row(rows, place):
    columns = torch.zeros(sum(LENGTHS[rows]), dtype=torch.int64)
    columns[place] = 2**32 + 1
    with raises_index_error(f"index {2**32 + 1} at position {place} "):
        result = multiply(
            LENGTHS[rows], columns, torch.ones(len(columns)), torch.ones(COLUMNS, device="cuda")
        )
    assert result.isnan().all()
