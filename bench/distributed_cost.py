"""Bytes and time of torchops.distributed, beside PyTorch's local call and a plain all-reduce.

torchrun --nproc-per-node 2 bench/distributed_cost.py [--device cuda]

Bytes are counted on the loopback interface, so for gloo on one otherwise quiet machine.
"""

import argparse
import os
import statistics
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from torchops import distributed
from torchops._tools import timing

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


def training_steps(device, batch):
    """DDP steps of one model, with our hook and with none."""
    width = 2048 if device == "cuda" else 512
    x = torch.randn(batch, width, device=device)

    def step_of(hook):
        torch.manual_seed(0)
        layers = [torch.nn.Linear(width, width) for _ in range(12)]
        model = DistributedDataParallel(torch.nn.Sequential(*layers).to(device))
        if hook:
            model.register_comm_hook(None, hook)
        optimizer = torch.optim.SGD(model.parameters(), 1e-3)

        def step():
            optimizer.zero_grad()
            with torch.autocast(device, enabled=device == "cuda"):
                loss = model(x).float().square().mean()
            loss.backward()
            optimizer.step()
            return loss.detach()

        for _ in range(3):  # DDP makes its buckets anew after the first step.
            step()
        return step

    return step_of(distributed.all_reduce_hook), step_of(None)


def loopback_bytes():
    """What all ranks of this machine have sent each other through gloo."""
    dist.barrier()
    sent = int(Path("/sys/class/net/lo/statistics/tx_bytes").read_text())
    dist.barrier()
    return sent


def measure(call):
    """The result, the bytes that crossed the loopback interface, and the median µs."""
    before = loopback_bytes()
    result = call()
    sent = loopback_bytes() - before
    # Every rank must make the same number of calls, so no time budget picks it.
    return result, sent, statistics.median(timing.batch_micros(call, 3) for _ in range(BATCHES))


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
    misses = []
    on_loopback = device == "cpu" and dist.get_world_size() > 1
    batches = (4096, 32_768) if device == "cuda" else (64,)
    steps = [(f"DDP step, batch of {size:,}", *training_steps(device, size)) for size in batches]
    for name, ours, theirs in [*workloads(device), *steps]:
        result, sent, micros = measure(ours)
        estimate, plain_sent, plain_micros = measure(theirs)
        assert (result - estimate).norm() < 1e-3 * estimate.norm(), name
        traffic = f"{sent:12,}{plain_sent:12,}{sent / plain_sent:7.2f}" if on_loopback else " " * 31
        show(f"{name:44}{traffic}{micros:10,.0f}{plain_micros:10,.0f}{micros / plain_micros:7.2f}")
        sends_raw_values = name.startswith(("all_reduce", "DDP"))
        if on_loopback and sent > plain_sent * (1.1 if sends_raw_values else 6):
            misses.append(f"{name} sends {sent / plain_sent:.2f} times the bytes")
        if device == "cuda" and name.startswith("DDP") and micros > 1.1 * plain_micros:
            misses.append(f"{name} takes {micros / plain_micros:.2f} times as long")
    dist.destroy_process_group()
    if misses:
        sys.exit("; ".join(misses))


if __name__ == "__main__":
    main()
