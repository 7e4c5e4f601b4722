"""The time of an eager training step while it is recorded, over the time when it is not.

python bench/record_cost.py [--device cuda]
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import torch
from torch import nn

import torchops

MOST_SLOWDOWN = 3
ROUNDS = 3
SECONDS_PER_ROUND = 0.05


def mlp(width, batch):
    model = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 1))
    return model, torch.randn(batch, width)


def transformer(width, tokens):
    layer = nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True)
    return nn.TransformerEncoder(layer, 2), torch.randn(8, tokens, width)


def convolutions(channels, size):
    block = (nn.Conv2d(channels, channels, 3), nn.BatchNorm2d(channels), nn.ReLU())
    return nn.Sequential(*block, nn.Upsample(size)), torch.randn(8, channels, size, size)


def workloads(scale):
    """From steps that the host bounds to steps that memory bounds, which are the worst case."""
    yield "MLP, width 16", mlp(16, 8)
    yield f"MLP, width {1024 * scale}", mlp(1024 * scale, 32)
    yield f"convolutions, 32 × {64 * scale}²", convolutions(32, 64 * scale)
    yield "transformer, width 64", transformer(64, 32)
    yield f"transformer, width {128 * scale}", transformer(128 * scale, 64 * scale)


def step_times(model, x, trace):
    """The least seconds of a step, without and with recording."""
    optimizer = torch.optim.Adam(model.parameters())
    wait = torch.cuda.synchronize if x.is_cuda else lambda: None

    def seconds(steps):
        wait()
        start = time.perf_counter()
        for _ in range(steps):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
        wait()
        return (time.perf_counter() - start) / steps

    seconds(2)
    steps = max(2, int(SECONDS_PER_ROUND / seconds(2)))
    plain, recorded = [], []
    for _ in range(ROUNDS):
        plain.append(seconds(steps))
        with torchops.record(trace):
            recorded.append(seconds(steps))
    return min(plain), min(recorded)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    device = parser.parse_args().device
    ratios = []
    print("| Model | Step | Recorded | Ratio |\n|---|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        for name, (model, x) in workloads(1 if device == "cpu" else 8):
            plain, recorded = step_times(model.to(device), x.to(device), Path(folder, "trace"))
            ratios.append(recorded / plain)
            print(
                f"| {name} | {plain * 1e3:.2f} ms | {recorded * 1e3:.2f} ms | {ratios[-1]:.2f}× |"
            )
    if max(ratios) > MOST_SLOWDOWN:
        sys.exit(f"recording takes over {MOST_SLOWDOWN}× the time of a step")


if __name__ == "__main__":
    main()
