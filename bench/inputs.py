"""Index distributions, kinds of data and the named scatter workloads."""

import math
from typing import NamedTuple

import torch


def uniform(count, size, device):
    return torch.randint(size, (count,), device=device)


def zipf(count, size, device):
    """The k-th most common slot has weight 1/k; the slots are shuffled."""
    ranks = (float(size) ** torch.rand(count, device=device, dtype=torch.float64)).long() - 1
    return torch.randperm(size, device=device)[ranks.clamp_(0, size - 1)]


def ascending(count, size, device):
    return uniform(count, size, device).sort().values


def equal(count, size, device):
    return torch.full((count,), size // 2, device=device)


def distinct(count, size, device):
    return torch.randperm(size, device=device)[:count].clone()


def wide_range(normal):
    """Twelve decades of magnitudes."""
    return normal * 10.0 ** torch.empty_like(normal).uniform_(-6, 6)


def whole_range(normal):
    """Every exponent of the type, short of overflow in the terms."""
    info = torch.finfo(normal.dtype)
    low, high = torch.tensor([info.tiny, info.max / 16], dtype=torch.float64).log2().tolist()
    return normal * torch.empty_like(normal).uniform_(low, high).exp2_()


def with_nans(normal):
    """One term in a hundred is NaN."""
    return normal.masked_fill(torch.rand_like(normal) < 0.01, torch.nan)


class Scatter(NamedTuple):
    updates: int
    slots: int
    tail: tuple = ()
    draw: object = uniform
    dtype: torch.dtype = torch.float32

    def scaled(self, scale):
        """The same workload with fewer updates and slots, unless it is small already."""
        width = math.prod(self.tail)
        if self.updates * width < 10**6:
            return self
        return self._replace(updates=scale(self.updates * width) // width, slots=scale(self.slots))

    def make(self, device):
        """A target of zeros, a 1-D index and normal updates."""
        target = torch.zeros(self.slots, *self.tail, device=device, dtype=self.dtype)
        src = torch.randn(self.updates, *self.tail, device=device, dtype=self.dtype)
        return target, self.draw(self.updates, self.slots, device), src


def expanded(rows, src):
    """A 1-D index as the row index of `src`."""
    return rows.view(-1, *[1] * (src.dim() - 1)).expand_as(src)


SCATTERS = {
    "kmeans": Scatter(50_000_000, 100, (10,)),
    "kmeans-wide": Scatter(4_000_000, 1024, (128,)),
    "gnn-uniform": Scatter(10_000_000, 1_000_000, (128,)),
    "gnn-zipf": Scatter(10_000_000, 1_000_000, (128,), zipf),
    "gnn-sorted": Scatter(10_000_000, 1_000_000, (128,), ascending),
    "gnn-bf16": Scatter(10_000_000, 1_000_000, (128,), dtype=torch.bfloat16),
    "gnn-arxiv": Scatter(2_332_486, 169_343, (256,)),
    "gnn-small": Scatter(10_556, 2_708, (64,)),
    "forces-f64": Scatter(2_000_000, 50_000, (3,), dtype=torch.float64),
    "moe-combine": Scatter(131_072, 16_384, (4096,), dtype=torch.bfloat16),
    "embedding-grad": Scatter(65_536, 50_257, (768,), zipf),
    "histogram": Scatter(100_000_000, 256),
    "scalar-1m": Scatter(100_000_000, 1_000_000),
    "scalar-zipf": Scatter(100_000_000, 1_000_000, draw=zipf),
    "scalar-100m": Scatter(100_000_000, 100_000_000),
    "messages-f64": Scatter(200_000, 5_000, (128, 16), dtype=torch.float64),
}

GRID = {f"1e{u}->1e{s}": Scatter(10**u, 10**s) for s in range(1, 7) for u in range(1, 7)}
