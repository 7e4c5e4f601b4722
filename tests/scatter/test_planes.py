"""`planes` guesses the range of its terms from a sample. A wrong guess must not change a bit."""

import pytest
import torch
from exact import assert_same_bytes, make_data
from forcing import must_run
from scatter_reference import make_index, reference_scatter

import torchops

pytestmark = pytest.mark.cuda


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("reduce", ["sum", "mean"])
@pytest.mark.parametrize("usual", [0.0, 2.0**-10])
def test_a_few_terms_unlike_the_rest(dtype, reduce, usual):
    info = torch.finfo(dtype)
    smallest = info.tiny * info.eps
    target, index = torch.zeros(1_000, 3, dtype=dtype), make_index((4_000, 1), 999).repeat(1, 3)
    index[1:4] = 999
    for odd in [[info.max], [smallest], [info.max, smallest, -info.max], [torch.inf, -torch.inf]]:
        src = torch.full((4_000, 3), usual, dtype=dtype)
        src[1:4] = 0
        src[1 : 1 + len(odd), 2] = torch.tensor(odd, dtype=dtype)
        with must_run("planes"):
            result = torchops.det_scatter(
                target.cuda(), 0, index[:, :1].cuda().expand(-1, 3), src.cuda(), reduce
            )
        assert_same_bytes(result, reference_scatter(target, 0, index, src, reduce))


@pytest.mark.parametrize("bits", range(0, 120, 23))
def test_a_full_word_does_not_overflow(bits):
    """One tiny term refutes the guess, so the planes fit the others with no room to spare."""
    count = 2**16 - 1
    src = torch.full((count,), -(2.0**24 - 1) * 2.0 ** (bits - 40))
    src[1] = 2.0**-140
    index = torch.zeros(count, dtype=torch.int64)
    with must_run("planes"):
        result = torchops.scatter_add(torch.zeros(1).cuda(), 0, index.cuda(), src.cuda())
    assert_same_bytes(result, reference_scatter(torch.zeros(1), 0, index, src))


@pytest.mark.parametrize("kind", ["normal", "wide"])
def test_a_block_takes_several_chunks(kind):
    src = make_data((50_001,), torch.float32, kind).cuda().repeat(5, 40)
    arguments = src.new_zeros(5, 3_000), 1, torch.randint_like(src, 3_000, dtype=torch.int64), src
    with must_run("planes"):
        result = torchops.scatter_add(*arguments)
    with must_run("binned"):
        assert_same_bytes(result, torchops.scatter_add(*arguments))
