"""Measures a call's memory on either device, and shrinks what it may take."""

import contextlib
import itertools

import torch

from torchops import _C

MB = 1 << 20


@contextlib.contextmanager
def short_of_memory(route):
    """With "pieces", copies are cut to 256 bytes. With "passes", no scatter gets its scratch."""
    previous, before = _C.forced_strategy(), _C.forced_runs().get(route, 0)
    _C.force_strategy(route)
    try:
        yield
    finally:
        _C.force_strategy(previous)
    assert route != "passes" or _C.forced_runs().get(route, 0) > before, "nothing ran in passes"


def peak_bytes(call, device):
    """The most that `call` holds at once, its result included."""
    if device == "cuda":
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        call()
        return torch.cuda.max_memory_allocated() - before
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        call()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events), default=0)


@contextlib.contextmanager
def gpu_with_room_for(spare_bytes):
    """Makes PyTorch's allocator refuse more than `spare_bytes` beyond what it holds now."""
    torch.cuda.empty_cache()
    total = torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + spare_bytes) / total)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
