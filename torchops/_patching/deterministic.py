"""``patch(deterministic=True)``: PyTorch's settings for repeatable convolutions and attention."""

import contextlib
import sys
from collections.abc import Iterator

import torch
import torch.utils.deterministic

from .._compat.cudnn import benchmark_setters
from .hooks import replaced

_undo: list[contextlib.ExitStack] = []


def set_enabled(enabled: bool) -> None:
    if enabled and not _undo:
        with contextlib.ExitStack() as stack:
            stack.enter_context(_deterministic_algorithms())
            stack.enter_context(_without_benchmarking())
            _undo.append(stack.pop_all())
    elif _undo and not enabled:
        _undo.pop().close()


@contextlib.contextmanager
def _deterministic_algorithms() -> Iterator[None]:
    mode = torch.get_deterministic_debug_mode()
    fills = torch.utils.deterministic.fill_uninitialized_memory  # type: ignore[attr-defined]
    # Unlike use_deterministic_algorithms, this does not import Inductor, which takes seconds.
    # Attention repeats only in "error" mode.
    torch.set_deterministic_debug_mode("error")
    # Filling new tensors costs a pass over each, and matters only to code that reads them unset.
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    yield
    torch.utils.deterministic.fill_uninitialized_memory = fills  # type: ignore[attr-defined]
    if "torch._inductor.config" in sys.modules:  # Compiling copies the mode into that module.
        torch.use_deterministic_algorithms(mode > 0)
    torch.set_deterministic_debug_mode(mode)


@contextlib.contextmanager
def _without_benchmarking() -> Iterator[None]:
    """Benchmarking picks algorithms by their timing, so two processes may pick different ones."""
    benchmarks = torch.backends.cudnn.benchmark
    torch.backends.cudnn.benchmark = False
    with contextlib.ExitStack() as stack:
        for owner, name in benchmark_setters():
            stack.enter_context(replaced(owner, name, lambda _enabled: None))
        yield
    torch.backends.cudnn.benchmark = benchmarks
