"""Counts with ncu the float64 instructions of sums: python bench/float64_count.py

For a GPU that sums in float32, or a build with TORCHOPS_SUM_BITS=32. It fails on a sum that takes
0.1 or more for each term. A warp's instruction counts as 32, however many of its lanes are active.
"""

import csv
import functools
import subprocess
import sys

import torch
import torch.nn.functional as F
from inputs import expanded, uniform, zipf

import torchops

LIMIT = 0.1
METRIC = "smsp__inst_executed_pipe_fp64.sum"
TERMS = 1 << 24
SEPARATOR = "spin_kernel"  # what torch.cuda._sleep launches


def sums(dtype):
    """Calls of TERMS terms each, by name."""
    x = torch.randn(TERMS, device="cuda", dtype=dtype)
    calls = {"sum": x.sum, "cumsum": lambda: x.cumsum(0)}
    calls["cumsum of rows"] = lambda: x.view(-1, 256).cumsum(1)
    for shape, dim in [((-1, 4), 1), ((-1, 4096), 1), ((-1, 128), 0), ((8, -1), 0), ((2, -1), 0)]:
        calls[f"sum {shape}, dim {dim}"] = functools.partial(x.view(shape).sum, dim)
    calls["mean of rows"] = lambda: x.view(-1, 64).mean(1)
    for width, slots in [(1, 256), (1, 1 << 20), (1, TERMS), (4, 100_000), (128, 10_000)]:
        src = x.view(-1, width)
        target, rows = src.new_zeros(slots, width), zipf(len(src), slots, "cuda")
        for reduce in ("sum", "mean"):
            arguments = (target, 0, expanded(rows, src), src, reduce)
            calls[f"scattered {reduce}, × {width} → {slots:,}"] = lambda arguments=arguments: (
                torch.scatter_reduce(*arguments)
            )
    table, count = x.view(-1, 64), TERMS // 64
    ids, weights = uniform(count, len(table), "cuda").view(-1, 16), x[:count].view(-1, 16)
    calls["weighted bags"] = lambda: F.embedding_bag(
        ids, table, mode="sum", per_sample_weights=weights
    )
    edges = [torchops.Grouping(uniform(count, 10_000, "cuda"), 10_000) for _ in range(2)]
    nodes = table[:10_000].view(-1, 4, 16)
    calls["weights for each head"] = lambda: edges[0].reduce(
        nodes, gather=edges[1], weights=x[: 4 * count].view(-1, 4)
    )
    calls["dot products"] = lambda: edges[0].dot(nodes, nodes, gather=edges[1])
    calls["bilinear backward"] = lambda: torch.ops.aten.upsample_bilinear2d_backward(
        x[: TERMS // 4].view(4, 64, 128, 128), (128, 128), (4, 64, 64, 64), False
    )
    return {f"{name}, {str(dtype)[6:]}": call for name, call in calls.items()}


def run_sums():
    calls = sums(torch.float32) | sums(torch.bfloat16) | sums(torch.float16)
    with torchops.patch(strict=True), torch.cuda.profiler.profile():
        for name, call in calls.items():
            print("call:", name)
            torch.cuda._sleep(1)
            call()


def main():
    command = ["ncu", "--csv", "--profile-from-start", "off", "--metrics", METRIC]
    command += ["--clock-control", "none", "--cache-control", "none"]
    lines = subprocess.check_output([*command, sys.executable, __file__, "run"], text=True)
    names = [line[6:] for line in lines.splitlines() if line.startswith("call: ")]
    counts = []
    for kernel in csv.DictReader(line for line in lines.splitlines() if line.startswith('"')):
        if SEPARATOR in kernel["Kernel Name"]:
            counts.append(0)
        else:
            counts[-1] += 32 * float(kernel["Metric Value"].replace(",", "")) / TERMS
    for name, count in zip(names, counts, strict=True):
        print(f"{name:50}{count:8.4f}")
    if max(counts) >= LIMIT:
        sys.exit(f"a sum takes {max(counts):.2f} float64 instructions for each term")


if __name__ == "__main__":
    run_sums() if sys.argv[1:] == ["run"] else main()
