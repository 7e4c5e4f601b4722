"""Offsets and counts past 2^31. The inputs are built so that the right sums are known."""

import pytest
import torch
from exact import raises_index_error
from forcing import must_run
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
    # `partition` counts elements in 30 bits, so it takes only some of the columns.
    for columns in (width, 8):
        arguments = src.new_zeros(7, columns), 0, index, src[:, :columns]
        if takes(strategy, "index_add", *arguments):
            with must_run(strategy):
                assert torch.equal(torchops.index_add(*arguments), expected[:, :columns])


def takes(strategy, op, *arguments):
    with force_strategy(strategy):
        return strategy in ("", torchops.explain(op, *arguments).strategy)


@routes([torch.bfloat16], ["sum", "set"], ["cuda"])
@pytest.mark.parametrize("width", [1, 32])
def test_target_past_2_31_elements(device, strategy, dtype, reduce, width):
    memory = torch.zeros(PAST, dtype=dtype, device=device)
    # No table holds 2^31 outputs, but it does hold three rows that lie as far apart.
    for target in (memory.view(-1, width), memory.as_strided((3, width), (2**30 + 2**10, 1))):
        check_large_target(target, strategy, reduce)
        target[0], target[-1] = 0, 0
        assert not memory.any()


@pytest.mark.parametrize("width", [1, 64])
def test_target_past_2_31_elements_on_the_cpu(width):
    target = torch.zeros(PAST // width, width, dtype=torch.bfloat16)
    check_large_target(target, "", "sum")
    assert not target[1:-1].any()


def check_large_target(target, strategy, reduce):
    rows = torch.tensor([len(target) - 1, 0, len(target) - 1], device=target.device)
    src = target.new_tensor([[1], [2], [4]]).expand(3, target.size(1))
    index = rows[:, None].expand(src.shape)
    if not takes(strategy, "det_scatter_", target, 0, index, src, reduce):
        return
    with must_run(strategy):
        detops.det_scatter_(target, 0, index, src, reduce)
    assert (target[0] == 2).all() and (target[-1] == (5 if reduce == "sum" else 4)).all()
    assert torch.equal(detops._take(target, 0, index, ""), target[rows])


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
