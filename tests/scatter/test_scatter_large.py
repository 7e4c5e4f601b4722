"""Offsets and counts past 2^31. The inputs are built so that the right sums are known."""

import pytest
import torch
from exact import raises_index_error
from scatter_reference import routes

import torchops
from torchops._routing import force_strategy

pytestmark = pytest.mark.large
detops = torch.ops.detops
PAST = 2**31 + 2**16


@pytest.fixture(autouse=True)
def memory_returned():
    yield
    torch.cuda.empty_cache()


@routes([torch.float16], devices=["cuda"])
def test_src_past_2_31_elements(device, strategy, dtype, reduce):
    width = 32
    src = torch.zeros(PAST // width, width, dtype=dtype, device=device)
    src[0], src[-1] = 3, torch.arange(width)
    index = torch.arange(len(src), dtype=torch.int32, device=device).remainder_(7)
    expected = src.new_zeros(7, width)
    expected[0] += src[0]
    expected[index[-1]] += src[-1]
    with force_strategy(strategy):
        result = torchops.index_add(torch.zeros_like(expected), 0, index, src)
    assert torch.equal(result, expected)


@routes([torch.bfloat16], ["sum", "set"], ["cuda"])
@pytest.mark.parametrize("width", [1, 64])
def test_target_past_2_31_elements(device, strategy, dtype, reduce, width):
    check_large_target(device, strategy, dtype, reduce, width)


@pytest.mark.parametrize("width", [1, 64])
def test_target_past_2_31_elements_on_the_cpu(width):
    check_large_target("cpu", "auto", torch.bfloat16, "sum", width)


def check_large_target(device, strategy, dtype, reduce, width):
    target = torch.zeros(PAST // width, width, dtype=dtype, device=device)
    index = torch.tensor([len(target) - 1, 0, len(target) - 1], device=device)
    src = torch.tensor([[1], [2], [4]], dtype=dtype, device=device).expand(3, width)
    with force_strategy(strategy):
        detops.det_scatter_(target, 0, index[:, None].expand(src.shape), src, reduce)
    assert (target[0] == 2).all() and (target[-1] == (5 if reduce == "sum" else 4)).all()
    assert not target[1:-1].any()
    assert torch.equal(detops._take(target, 0, index[:, None].expand(src.shape), ""), target[index])


@pytest.mark.cuda
@pytest.mark.parametrize(("slots", "reduce"), [(4, "sum"), (4, "mean"), (2**16, "sum")])
def test_past_2_31_updates(slots, reduce):
    index = torch.arange(slots, dtype=torch.int32, device="cuda").repeat(PAST // slots)
    src = torch.ones(1, dtype=torch.float64, device="cuda").expand(PAST)
    target = src.new_zeros(slots)
    result = torchops.det_scatter(target, 0, index, src, reduce, include_self=False)
    assert (result == (PAST // slots if reduce == "sum" else 1)).all()
    index[-1] = -1
    with raises_index_error(f"index -1 at position {PAST - 1} "):
        detops.scatter_add_(target, 0, index, src)
    assert not target.any()


@pytest.mark.cuda
def test_the_last_of_more_than_2_31_updates_wins():
    index = torch.zeros(1, dtype=torch.int32, device="cuda").expand(PAST)
    src = torch.zeros(PAST, dtype=torch.uint8, device="cuda")
    src[-1] = 9
    assert torchops.det_scatter(src.new_zeros(2), 0, index, src, "set").tolist() == [9, 0]


def test_index_put_past_2_31_elements(device):
    target = torch.zeros(2, PAST // 2, dtype=torch.uint8, device=device)
    last = torch.tensor([-1, -1], device=device)
    result = torchops.index_put(target, (last, last), target.new_tensor([3, 4]), accumulate=True)
    assert result[-1, -1] == 7
    assert not result.view(-1)[:-1].any()
