"""A short comparison with PyTorch on this machine. The full perf suite is in the source tree."""

import sys
from collections.abc import Callable
from functools import partial

import torch

from . import timing
from .timing import Call

detops = torch.ops.detops
BAR_WIDTH = 30

# Given a device, makes the inputs and returns our call and PyTorch's.
Workload = Callable[[str], tuple[Call, Call]]


def scatter(updates: int, width: int, slots: int, device: str) -> tuple[Call, Call]:
    tail = (width,) if width > 1 else ()
    src = torch.randn(updates, *tail, device=device)
    target = src.new_zeros(slots, *tail)
    rows = torch.randint(slots, (updates,), device=device)
    arguments = target, 0, rows[:, None].expand_as(src) if tail else rows, src
    return partial(detops.scatter_add, *arguments), partial(torch.scatter_add, *arguments)


def total(rows: int, columns: int, dim: int, device: str) -> tuple[Call, Call]:
    x = torch.randn(rows, columns, device=device)
    return partial(detops.reduce_axis, x, dim), partial(torch.sum, x, dim)


def argmax(rows: int, columns: int, device: str) -> tuple[Call, Call]:
    x = torch.randn(rows, columns, device=device)
    return partial(detops.argreduce, x, 1), partial(torch.max, x, 1)


def shuffle(n: int, device: str) -> tuple[Call, Call]:
    where = torch.device(device)
    return partial(detops.randperm, n, device=where), partial(torch.randperm, n, device=where)


def workloads(n: int) -> dict[str, Workload]:
    scatters = [(5 * n, 10, 100), (n, 64, max(n // 10, 1)), (10_000, 64, 2500), (20 * n, 1, 256)]
    return {
        **{
            f"scatter_add {updates:,} × {width} → {slots:,}": partial(
                scatter, updates, width, slots
            )
            for updates, width, slots in [*scatters, (20 * n, 1, n)]
        },
        f"sum ({n:,}, 128) dim 0": partial(total, n, 128, 0),
        f"sum ({n:,}, 128) dim 1": partial(total, n, 128, 1),
        f"max with index ({n:,}, 100) dim 1": partial(argmax, n, 100),
        f"randperm {10 * n:,}": partial(shuffle, 10 * n),
    }


def show_progress(done: int, count: int) -> None:
    if sys.stderr.isatty():
        bar = "#" * (BAR_WIDTH * done // count)
        print(f"[{bar:{BAR_WIDTH}}] {done}/{count}", end="\r", file=sys.stderr, flush=True)


def main(device: str, size: int | None, budget_ms: float) -> int:
    chosen = workloads(size or (100_000 if device == "cpu" else 1_000_000))
    print(f"{timing.device_name(device)}, torch {torch.__version__}; float32, µs per call\n")
    print(f"{'':42}{'torchops':>9}{'PyTorch':>10}{'speed-up':>9}{'determ.':>10}{'speed-up':>9}")
    for done, (name, workload) in enumerate(chosen.items()):
        show_progress(done, len(chosen))
        exact, stock = workload(device)
        ours, default = timing.micros(exact, budget_ms), timing.micros(stock, budget_ms)
        with timing.torch_deterministic():
            deterministic = timing.micros(stock, budget_ms)
        rivals = "".join(f"{time:10,.0f}{time / ours:8.2f}×" for time in (default, deterministic))
        print(f"{name:42}{ours:9,.0f}{rivals}", flush=True)  # covers the progress bar
    print("\ndeterm. is PyTorch under torch.use_deterministic_algorithms(True).")
    return 0
