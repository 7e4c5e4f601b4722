"""Times eager calls back to back, as a model makes them: host time counts."""

import contextlib
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from .._compat.runtime import set_eager_deterministic

Call = Callable[[], Any]

BATCHES = 5
MAX_CALLS_PER_BATCH = 200
# A call that alone takes this many budgets is timed once: its noise is far below its length.
BUDGETS_FOR_ONE_CALL = 3


class Schedule(NamedTuple):
    batches: int
    calls: int
    trial_micros: float


def clock() -> float:
    """Seconds, read once the GPU has finished all that was queued."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def batch_micros(call: Call, calls: int) -> float:
    start = clock()
    for _ in range(calls - 1):
        call()
    last = call()
    if hasattr(last, "block_until_ready"):  # JAX keeps its own queue
        last.block_until_ready()
    return (clock() - start) / calls * 1e6


def schedule(call: Call, budget_ms: float) -> Schedule:
    """Batches of a warmed-up call that fill about `budget_ms`."""
    trial = batch_micros(call, 1)
    budget = budget_ms * 1e3
    if trial > BUDGETS_FOR_ONE_CALL * budget:
        return Schedule(1, 1, trial)
    return Schedule(BATCHES, max(1, min(MAX_CALLS_PER_BATCH, int(budget / BATCHES / trial))), trial)


def warm_micros(call: Call, budget_ms: float) -> float:
    """`micros` for a call that has run before."""
    batches, calls, trial = schedule(call, budget_ms)
    if batches == 1:
        return trial
    return statistics.median(batch_micros(call, calls) for _ in range(batches))


def micros(call: Call, budget_ms: float = 60.0) -> float:
    """Microseconds per call: the median of five batches."""
    batch_micros(call, 1)
    return warm_micros(call, budget_ms)


def run_with_scratch(call: Call, device: str) -> tuple[Any, int | None]:
    """One call's result, and its peak GPU memory beyond that result (None on the CPU)."""
    if device == "cpu":
        return call(), None
    torch.cuda.reset_peak_memory_stats()
    result = call()
    requested = torch.cuda.memory_stats_as_nested_dict()["requested_bytes"]["all"]
    return result, requested["peak"] - requested["current"]


@contextlib.contextmanager
def torch_deterministic() -> Iterator[None]:
    """PyTorch's deterministic mode at its fastest: without filling new memory."""
    settings: Any = torch.utils.deterministic
    previous = torch.are_deterministic_algorithms_enabled(), settings.fill_uninitialized_memory
    set_eager_deterministic(True)
    settings.fill_uninitialized_memory = False
    try:
        yield
    finally:
        set_eager_deterministic(previous[0])
        settings.fill_uninitialized_memory = previous[1]


def copy_bytes_per_micro(device: str) -> float:
    """Bytes read plus bytes written per microsecond by a copy far larger than any cache."""
    size = 1 << 28 if device == "cpu" else min(1 << 31, torch.cuda.mem_get_info()[0] // 4)
    source = torch.ones(size // 4, device=device)
    target = torch.empty_like(source)
    return 2 * source.nbytes / micros(lambda: target.copy_(source))


def device_name(device: str) -> str:
    if device == "cpu":
        return f"CPU, {torch.get_num_threads()} threads"
    return torch.cuda.get_device_name()
