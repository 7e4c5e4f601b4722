"""Many mixed calls at once, with failures among them, leave no wrong byte and no leak."""

import contextlib
import gc
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from exact import BITS, make_data

import torchops

detops = torch.ops.detops

CALLS, THREADS, STREAMS_PER_THREAD = 10_000, 4, 2
BAD_INDEX = (1 << 40) + 3
# (updates, width, slots): small, few slots, wide rows, many scalars, few updates in a large target
SCATTERS = [(50, 1, 7), (20_000, 3, 10), (3000, 64, 500), (30_000, 1, 9000), (8, 16, 4000)]
DATA = [(torch.float32, "normal"), (torch.float32, "cancelling"), (torch.bfloat16, "wide")]
DATA += [(torch.float64, "normal"), (torch.int64, "normal")]


def in_place(target, *arguments):
    return detops.scatter_add_(target.clone(), *arguments)


def gradient(target, dim, index, src):
    src = src.detach().requires_grad_()
    result = detops.det_scatter(target, dim, index, src, "mean")
    return torch.autograd.grad(result, src, target)[0]


def through_grouping(target, dim, index, src):
    return torchops.Grouping(index[:, 0], len(target)).reduce(src, "sum")


def make_cases(scale):
    """(function, CPU arguments) pairs, with an index still to be expanded."""
    for updates, width, slots in SCATTERS:
        updates = updates * scale if updates > 1000 else updates
        for dtype, kind in DATA:
            index = torch.randint(slots, (updates, 1))
            target = make_data((slots, width), dtype, kind)
            src = make_data((updates, width), dtype, kind)
            scatters = [detops.scatter_add, in_place, through_grouping]
            scatters += [partial(detops.det_scatter, reduce=r) for r in ("mean", "amax", "set")]
            scatters += [gradient] if dtype.is_floating_point else []
            yield from ((function, (target, 0, index, src)) for function in scatters)
            for dim in (0, 1):
                yield detops.reduce_axis, (src, dim)
                yield (lambda *arguments: detops.argreduce(*arguments)[1]), (src, dim)


def bind(function, arguments, device, copies):
    def move(value):
        if not isinstance(value, torch.Tensor):
            return value
        if id(value) not in copies:
            copies[id(value)] = value.to(device)
        return copies[id(value)]

    moved = [move(value) for value in arguments]
    if len(moved) == 4:
        moved[2] = moved[2].expand_as(moved[3])
    return partial(function, *moved)


def shuffle(device):
    return torchops.Permutation(100_000, seed=7, device=device)[500:3000]


def bits(tensor):
    return tensor.view(BITS[tensor.element_size()])


def oversized_calls(device):
    one = torch.ones(1, device=device)
    slot = torch.zeros(1, dtype=torch.int64, device=device)
    huge = 1 << 48  # beyond any address space, so that overcommit cannot grant it
    yield lambda: detops.scatter_add(one.expand(huge), 0, slot, one)
    yield lambda: detops.reduce_axis(one.expand(huge, 2), 1)
    yield lambda: detops.randperm(huge, device=device)


def work(seed, calls, cases, oversized, device):
    """One thread's share. It waits for the GPU only at its end, so that the streams overlap."""
    draw, seen = random.Random(seed), Counter()
    scatters = [call for call, _ in cases if call.func is in_place]
    streams = [torch.cuda.Stream() if device == "cuda" else None for _ in range(STREAMS_PER_THREAD)]
    verdicts = []

    def despite_others_faults(call):
        # A recorded fault is raised by whichever call on the device next sees it.
        while True:
            try:
                return call()
            except IndexError as error:
                assert device == "cuda" and str(BAD_INDEX) in str(error)
                seen["raised"] += 1

    def scatter_out_of_range():
        target, dim, index, src = draw.choice(scatters).args
        rows = index[:, :1].clone()
        rows[draw.randrange(len(rows))].fill_(BAD_INDEX)
        result = target.clone()
        call = partial(detops.scatter_add_, result, dim, rows.expand_as(src), src)
        if device == "cuda":
            despite_others_faults(call)
        else:
            with pytest.raises(IndexError, match=str(BAD_INDEX)):
                call()
            seen["raised"] += 1
        seen["bad"] += 1
        return result, target

    for _ in range(calls):
        stream, chance = draw.choice(streams), draw.random()
        with torch.cuda.stream(stream) if stream else contextlib.nullcontext():
            if chance < 0.005:
                with pytest.raises(RuntimeError, match=r"out of memory|can't allocate memory"):
                    despite_others_faults(draw.choice(oversized))
                seen["out of memory"] += 1
                continue
            if chance < 0.015:
                result, expected = scatter_out_of_range()
            else:
                call, expected = draw.choice(cases)
                result = despite_others_faults(call)
            verdicts.append((bits(result) != bits(expected)).any())
    if device == "cuda":
        torch.cuda.synchronize()
    seen["wrong"] = int(torch.stack(verdicts).sum())
    return seen


def run_threads(calls, cases, device):
    oversized = list(oversized_calls(device))
    with ThreadPoolExecutor(THREADS) as pool:
        shares = [
            pool.submit(work, seed, calls // THREADS, cases, oversized, device)
            for seed in range(THREADS)
        ]
        seen = sum((share.result() for share in shares), Counter())
    try:
        torchops.raise_pending_errors()
    except IndexError:
        seen["raised"] += 1
    return seen


@pytest.mark.slow
def test_ten_thousand_mixed_calls(device):
    # The other tests hold the CPU kernels, run one call at a time, to exact arithmetic.
    originals, copies = list(make_cases(scale=10 if device == "cuda" else 1)), {}
    cases = [
        (bind(*case, device, copies), bind(*case, "cpu", {})().to(device)) for case in originals
    ]
    cases.append((partial(shuffle, device), shuffle("cpu").to(device)))

    def memory_held():
        gc.collect()
        on_gpu = torch.cuda.memory_allocated() if device == "cuda" else 0
        return on_gpu, [tensor._use_count() for tensor in copies.values()]

    if device == "cuda":
        torch.cuda.synchronize()  # The inputs were made on the default stream.
    before = memory_held()
    seen = run_threads(CALLS, cases, device)

    assert seen["wrong"] == 0
    assert seen["out of memory"] > 20 and seen["bad"] > 50
    # While one fault waits to be raised, the GPU records no other.
    assert (1 if device == "cuda" else seen["bad"]) <= seen["raised"] <= seen["bad"]
    assert memory_held() == before
    for call, expected in cases:
        assert torch.equal(bits(call()), bits(expected))
