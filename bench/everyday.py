"""Calls as ordinary models make them, for timing patched and stock.

A kind of call is a function of (device, count, slots, ...) that returns a Call. `count` and `slots`
are the two sizes that the CPU runs cut down and that the sweep varies.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from checks import check_scatter, check_sums
from inputs import ascending, distinct, expanded, uniform, zipf
from torch import bfloat16, float16, float32

aten = torch.ops.aten


class Call(NamedTuple):
    run: Callable
    check: Callable  # takes the first result; runs without the patch


class Workload:
    def __init__(self, kind, count, slots, **options):
        self.kind, self.count, self.slots, self.options = kind, count, slots, options

    def resized(self, count, slots):
        return Workload(self.kind, max(count, 1), max(slots, 2), **self.options)

    def make(self, device):
        return self.kind(device, self.count, self.slots, **self.options)


def normal(device, *shape, dtype=float32):
    return torch.randn(shape, device=device, dtype=dtype)


def same_as_stock(run, target=None):
    """For a call that has one right result, and that is the same if it is repeated."""
    before = None if target is None else target.clone()

    def check(result):
        result = [part.clone() for part in (result if isinstance(result, tuple) else [result])]
        if target is not None:
            target.copy_(before)
        expected = run()
        expected = expected if isinstance(expected, tuple) else [expected]
        assert all(map(torch.equal, result, expected))

    return Call(run, check)


def summed_rows(run, slots, rows, terms, reduce="sum"):
    """For a call whose result is terms() reduced into `slots` rows of zeros."""

    def check(result):
        src = terms()
        zeros = src.new_zeros(slots, *src.shape[1:])
        check_scatter(result, zeros, 0, expanded(rows, src), src, reduce)

    return Call(run, check)


# ---- Assignments


def one_hot(device, count, slots, dtype=float32):
    labels = uniform(count, slots, device)[:, None]
    return same_as_stock(
        lambda: torch.zeros(count, slots, device=device, dtype=dtype).scatter_(1, labels, 1.0)
    )


def top_k_mask(device, count, slots, k):
    values, chosen = normal(device, count, slots).topk(min(k, slots))
    return same_as_stock(lambda: values.new_zeros(count, slots).scatter_(1, chosen, values))


def cache_positions(device, count, slots, heads):
    cache = torch.zeros(*heads, slots, 128, device=device, dtype=bfloat16)
    positions = torch.arange(slots, device=device)[-count:]
    new = normal(device, *heads, len(positions), 128, dtype=bfloat16)
    return same_as_stock(lambda: cache.index_copy_(2, positions, new), cache)


def set_rows(device, count, slots, tail, dtype=float32):
    table = torch.zeros(slots, *tail, device=device, dtype=dtype)
    rows = distinct(count, slots, device)
    new = normal(device, len(rows), *tail, dtype=dtype)

    def run():
        table[rows] = new
        return table

    return same_as_stock(run, table)


def unsort(device, count, slots):
    values = normal(device, count, slots)
    order = normal(device, count, slots).argsort(1)
    return same_as_stock(lambda: values.scatter(1, order, values))


def invert(device, count, _slots):
    permutation = torch.randperm(count, device=device)
    numbers = torch.arange(count, device=device)
    inverse = torch.zeros_like(numbers)

    def run():
        inverse[permutation] = numbers
        return inverse

    return same_as_stock(run, inverse)


def mark(device, count, slots):
    seen = torch.zeros(slots, device=device, dtype=torch.bool)
    ids = uniform(count, slots, device)

    def run():
        seen[ids] = True
        return seen

    return same_as_stock(run, seen)


def paint(device, count, slots, width, channels):
    """Points fall on an image of `slots` rows, some of them on the same pixel."""
    image = torch.zeros(slots, width, channels, device=device)
    rows, columns = uniform(count, slots, device), uniform(count, width, device)
    colours = normal(device, count, channels)

    def run():
        image[rows, columns] = colours
        return image

    def check(result):
        last = rows.new_full((slots * width,), -1)
        last.scatter_reduce_(0, rows * width + columns, torch.arange(count, device=device), "amax")
        assert torch.equal(result.view(-1, channels), colours[last].where(last[:, None] >= 0, 0))

    return Call(run, check)


# ---- Lookups and their backward passes. Backward operators are called directly, since autograd's
# host time would hide them.


def bags(device, count, slots, ids, width, weighted=False):
    table, rows = normal(device, slots, width), zipf(count * ids, slots, device)
    offsets = torch.arange(count, device=device) * ids
    weights = normal(device, count * ids) if weighted else None
    return summed_rows(
        lambda: F.embedding_bag(rows, table, offsets, mode="sum", per_sample_weights=weights),
        count,
        torch.arange(count * ids, device=device) // ids,
        lambda: table[rows] * weights[:, None] if weighted else table[rows],
    )


def bags_backward(device, count, slots, ids, width):
    grad, rows = normal(device, count, width), zipf(count * ids, slots, device)
    bag = torch.arange(count * ids, device=device) // ids
    sizes, none = bag.new_full((count,), ids), bag.new_empty(0)
    arguments = grad, rows, bag, sizes, none, slots, False, 0, None
    return summed_rows(
        lambda: aten._embedding_bag_dense_backward(*arguments), slots, rows, lambda: grad[bag]
    )


def embedding_backward(device, count, slots, width, dtype=float32):
    grad, ids = normal(device, count, width, dtype=dtype), zipf(count, slots, device)
    return summed_rows(
        lambda: aten.embedding_dense_backward(grad, ids, slots, -1, False), slots, ids, lambda: grad
    )


def select_backward(device, count, slots, width):
    """Of `table.index_select(0, rows)`."""
    grad, rows = normal(device, count, width), uniform(count, slots, device)
    return summed_rows(
        lambda: grad.new_zeros(slots, width).index_add_(0, rows, grad), slots, rows, lambda: grad
    )


def index_backward(device, count, slots, width):
    """Of `table[rows]`."""
    grad, rows = normal(device, count, width), uniform(count, slots, device)
    return summed_rows(
        lambda: grad.new_zeros(slots, width).index_put_((rows,), grad, accumulate=True),
        slots,
        rows,
        lambda: grad,
    )


def gather_backward(device, count, slots):
    """Of picking each row's label."""
    grad, labels = normal(device, count, 1), uniform(count, slots, device)[:, None]
    return same_as_stock(lambda: grad.new_zeros(count, slots).scatter_add_(1, labels, grad))


# ---- Scattered sums and sparse products


def add_rows(device, count, slots, tail=(), draw=uniform, dtype=float32):
    target = torch.zeros(slots, *tail, device=device, dtype=dtype)
    src, rows = normal(device, count, *tail, dtype=dtype), draw(count, slots, device)
    return summed_rows(lambda: target.index_add_(0, rows, src), slots, rows, lambda: src)


def pool_rows(device, count, slots, width, reduce, draw=uniform):
    src, rows = normal(device, count, width), draw(count, slots, device)
    index = expanded(rows, src)
    return summed_rows(
        lambda: src.new_zeros(slots, width).scatter_reduce_(0, index, src, reduce),
        slots,
        rows,
        lambda: src,
        reduce,
    )


def sparse_product(device, count, slots, tail=()):
    """A square CSR matrix of `count` entries, times a vector or a matrix."""
    rows, columns = ascending(count, slots, device), uniform(count, slots, device)
    columns = (rows * slots + columns).sort().values % slots
    values, dense = normal(device, count), normal(device, slots, *tail)
    offsets = torch.searchsorted(rows, torch.arange(slots + 1, device=device))
    matrix = torch.sparse_csr_tensor(
        offsets, columns, values, (slots, slots), check_invariants=False
    )
    return summed_rows(
        lambda: matrix @ dense,
        slots,
        rows,
        lambda: dense[columns] * values.view(-1, *[1] * len(tail)),
    )


# ---- Reductions, of a tensor of shape (count, *between, slots)


def total(device, count, slots, dim, between=(), dtype=float32, mean=False):
    x = normal(device, count, *between, slots, dtype=dtype)
    return Call(
        lambda: x.mean(dim) if mean else x.sum(dim),
        lambda result: check_sums(result, x, dim, mean=mean),
    )


def largest(device, count, slots, dim, between=(), dtype=float32):
    x = normal(device, count, *between, slots, dtype=dtype)
    return same_as_stock(lambda: x.max(dim))


# Each with its least speed-up over stock PyTorch.
TABLE = {
    "one-hot": (Workload(one_hot, 4096, 1000), 0.85),
    "cache-position": (Workload(cache_positions, 1, 4096, heads=(16, 8)), 0.85),
    "cache-rows": (Workload(set_rows, 512, 200_000, tail=(8, 128), dtype=bfloat16), 0.8),
    "unsort": (Workload(unsort, 32, 151_936), 0.7),
    "invert": (Workload(invert, 3_000_000, 3_000_000), 0.55),
    "paint": (Workload(paint, 500_000, 1080, width=1920, channels=3), 0.45),
    "bags": (Workload(bags, 16_384, 2_000_000, ids=20, width=64), 0.9),
    "add-3": (Workload(add_rows, 1_200_000, 200_000, tail=(3,)), 0.65),
    "add-4": (Workload(add_rows, 150_000, 60_000, tail=(4,)), 0.65),
    "add-1": (Workload(add_rows, 2_500_000, 170_000), 0.8),
    "csr-mv": (Workload(sparse_product, 5_000_000, 500_000), 0.8),
    "sum-experts": (Workload(total, 8192, 2048, dim=1, between=(8,), dtype=bfloat16), 1),
}

# With the table: 12 assignments, 8 lookups, 10 scattered sums and sparse products, 10 reductions.
OTHERS = {
    "router-mask": Workload(top_k_mask, 8192, 64, k=8),
    "cache-prefill": Workload(cache_positions, 512, 2048, heads=(4, 8)),
    "image-tokens": Workload(set_rows, 2304, 8192, tail=(4096,), dtype=bfloat16),
    "memory-bank": Workload(set_rows, 256, 65_536, tail=(128,)),
    "visited-nodes": Workload(mark, 200_000, 2_400_000),
    "pillars": Workload(paint, 30_000, 496, width=432, channels=64),
    "bags-weighted": Workload(bags, 4096, 500_000, ids=40, width=128, weighted=True),
    "bags-backward": Workload(bags_backward, 16_384, 1_000_000, ids=20, width=64),
    "tokens-backward": Workload(embedding_backward, 8192, 50_257, width=768),
    "tokens-backward-bf16": Workload(
        embedding_backward, 16_384, 32_000, width=2048, dtype=bfloat16
    ),
    "hash-grid-backward": Workload(select_backward, 2_097_152, 524_288, width=2),
    "neighbours-backward": Workload(index_backward, 500_000, 40_000, width=32),
    "labels-backward": Workload(gather_backward, 2048, 32_000),
    "messages": Workload(add_rows, 1_166_243, 169_343, tail=(128,)),
    "experts-combine": Workload(add_rows, 16_384, 8192, tail=(2048,), dtype=bfloat16),
    "rays": Workload(add_rows, 1_000_000, 16_384, tail=(3,), draw=ascending),
    "voxel-max": Workload(pool_rows, 120_000, 30_000, width=64, reduce="amax"),
    "graph-mean": Workload(pool_rows, 30_000, 1024, width=300, reduce="mean", draw=ascending),
    "csr-mm": Workload(sparse_product, 1_166_243, 169_343, tail=(64,)),
    "bias-gradient": Workload(total, 16_384, 3072, dim=0, dtype=bfloat16),
    "row-mean": Workload(total, 8192, 4096, dim=1, mean=True),
    "loss": Workload(total, 32, 2048, dim=(0, 1), mean=True),
    "average-pool": Workload(total, 256 * 2048, 49, dim=1, dtype=float16, mean=True),
    "token-mean": Workload(total, 64, 768, dim=1, between=(197,), mean=True),
    "channel-sum": Workload(total, 64, 3136, dim=(0, 2), between=(128,)),
    "dot-products": Workload(total, 1_000_000, 64, dim=1),
    "greedy-token": Workload(largest, 64, 151_936, dim=1, dtype=bfloat16),
    "point-max": Workload(largest, 32, 1024, dim=1, between=(1024,)),
}

MIX = {name: workload for name, (workload, _) in TABLE.items()} | OTHERS


def varied(workload, draw):
    """The same kind of call, with each of the two sizes between an eighth and twice as large."""
    count, slots = (size * 2 ** draw.uniform(-3, 1) for size in (workload.count, workload.slots))
    return workload.resized(math.ceil(count), math.ceil(slots))
