"""Bytes and time of torchops.distributed, beside PyTorch's local call and a plain all-reduce.

torchrun --nproc-per-node 2 bench/distributed_cost.py [--device cuda]
"""

import argparse
import os
import statistics
import sys
from unittest import mock

import torch
import torch.distributed as dist

from torchops import distributed
from torchops._tools import timing

MOST_BYTES_OVER_PLAIN = 6
BATCHES = 5


def plain(local):
    dist.all_reduce(local)
    return local


def workloads(device):
    """Yields a name, our call and PyTorch's, on normal float32 data."""
    scale = 10 if device == "cuda" else 1
    bucket = torch.randn(6_553_600, device=device)  # DDP's default of 25 MiB
    yield (
        f"all_reduce {len(bucket):,}",
        lambda: distributed.all_reduce(bucket.clone()),
        lambda: plain(bucket.clone()),
    )
    x = torch.randn(100_000 * scale, 128, device=device)
    yield f"sum {len(x):,} × 128", lambda: distributed.reduce_axis(x, 0), lambda: plain(x.sum(0))
    for rows, width, slots in [(10**6 * scale, 10, 100), (100_000 * scale, 128, 10_000 * scale)]:
        src = torch.randn(rows, width, device=device)
        index = torch.randint(slots, (rows, 1), device=device).expand_as(src)
        arguments = (src.new_zeros(slots, width), 0, index, src)
        yield (
            f"scatter_add {rows:,} × {width} → {slots:,}",
            lambda arguments=arguments: distributed.scatter_add(*arguments),
            lambda arguments=arguments: plain(torch.scatter_add(*arguments)),
        )


def measure(call):
    """The result, the bytes that this rank hands to collectives, and the median µs."""
    with (
        mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as reduced,
        mock.patch.object(dist, "all_gather", wraps=dist.all_gather) as gathered,
    ):
        result = call()
    sent = sum(each.args[0].nbytes for each in reduced.call_args_list)
    sent += sum(each.args[1].nbytes for each in gathered.call_args_list)
    # Every rank must make the same number of calls, so no time budget picks it.
    return result, sent, statistics.median(timing.batch_micros(call, 1) for _ in range(BATCHES))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    device = parser.parse_args().device
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    torch.manual_seed(dist.get_rank())
    show = print if dist.get_rank() == 0 else lambda _: None
    show(f"{dist.get_backend()}, {dist.get_world_size()} ranks, {timing.device_name(device)}")
    show(f"{'':44}{'bytes':>12}{'plain':>12}{'ratio':>7}{'µs':>10}{'plain':>10}{'ratio':>7}")
    worst = 0
    for name, ours, theirs in workloads(device):
        result, sent, micros = measure(ours)
        estimate, plain_sent, plain_micros = measure(theirs)
        assert (result - estimate).norm() < 1e-4 * estimate.norm(), name
        worst = max(worst, sent / plain_sent)
        show(
            f"{name:44}{sent:12,}{plain_sent:12,}{sent / plain_sent:7.2f}"
            f"{micros:10,.0f}{plain_micros:10,.0f}{micros / plain_micros:7.2f}"
        )
    dist.destroy_process_group()
    if worst > MOST_BYTES_OVER_PLAIN:
        sys.exit(f"sent {worst:.2f} times the bytes of a plain all-reduce")


if __name__ == "__main__":
    main()
