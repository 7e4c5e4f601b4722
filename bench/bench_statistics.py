"""var, norm and logsumexp through the patch, and gradient clipping, beside PyTorch."""

import contextlib
import math
import random

import pytest
import torch
from bench_reduce import BF16, F64, TALL, Workload, over, result_bytes
from checks import exact_total
from exact import assert_same_bytes, tensor_of
from inputs import whole_range, wide_range, with_nans
from statistics_reference import spread_from_sums, tied_norms

import torchops

CALLS = {"var": torch.var, "norm": torch.linalg.vector_norm, "logsumexp": torch.logsumexp}
# The required speed-up of each, in that order.
TARGETS = {
    Workload((1 << 28,), 0): (0.7, 0.85, 2.5),
    Workload(TALL, 0): (1.5, 1.3, 3),
    Workload((16_384, 4096), 1, BF16): (0.8, 0.7, 2.5),
    Workload((5_000_000, 100), 1): (2, 1.4, 4),
    Workload((4096, 151_936), 1, BF16): (0.7, 0.65, 2.5),
}
HARD = [Workload(TALL, 0), Workload(TALL, 1), Workload((1 << 28,), 0)]
HARD += [Workload(TALL, 0, F64), Workload(TALL, 1, F64)]
each_statistic = pytest.mark.parametrize("reduce", CALLS)


def check_statistic(result, x, dim, reduce):
    """Checks a few outputs: by bytes where float64 holds the squares, else against float64."""
    rows = x.movedim(dim, -1).reshape(-1, x.size(dim))
    for i in random.Random(0).sample(range(len(rows)), min(len(rows), 2)):
        actual, terms = result.flatten()[i], rows[i].double()
        if reduce == "logsumexp" or x.dtype == F64 or not terms.isfinite().all():
            scale = 1 if reduce == "logsumexp" else terms.abs().max()
            estimate = CALLS[reduce](terms / scale, dim=0) * scale
            estimate = estimate * scale if reduce == "var" else estimate
            torch.testing.assert_close(actual, estimate.to(x.dtype), equal_nan=True)
            continue
        sums = exact_total(terms), exact_total(terms * terms)
        expected = spread_from_sums(*sums, len(terms), reduce, x.dtype)
        assert_same_bytes(actual, tensor_of([expected], x.dtype)[0])


def compare_statistic(compare, ours, x, dim, reduce, **options):
    return compare(
        ours,
        check=lambda result: check_statistic(result, x, dim, reduce),
        floor_bytes=x.nbytes + result_bytes(x, dim, x.itemsize),
        strategy=torchops.explain("reduce_axis", x, dim, reduce).strategy,
        **options,
    )


@each_statistic
@over(TARGETS)
def test_statistic(compare, call_in, device, scaled, workload, reduce):
    x, dim = workload.make(device, scaled), workload.dim

    def call():
        return CALLS[reduce](x, dim=dim)

    compare_statistic(
        compare,
        call_in(torchops.patch, call),
        x,
        dim,
        reduce,
        default=call_in(contextlib.nullcontext, call),
        required=TARGETS[workload][list(CALLS).index(reduce)],
    )


def test_statistic_geometric_mean(require_mean):
    require_mean("statistic", count=len(TARGETS) * len(CALLS), at_least_on_cpu=0.7)


def all_tied(normal, dim):
    row = tied_norms(1, normal.size(dim), normal.dtype)[0].to(normal.device)
    return row.expand(normal.movedim(dim, -1).shape).movedim(-1, dim).contiguous()


# How to make each kind from normal data, and the most time that it may take over normal data's.
HARD_DATA = {
    "offset": (lambda normal, _: normal + 10_000, 1.5),
    "wide": (lambda normal, _: wide_range(normal), 1.5),
    "whole-range": (lambda normal, _: whole_range(normal), 10),
    "nan": (lambda normal, _: with_nans(normal), 10),
    "ties": (all_tied, 10),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", HARD_DATA)
@each_statistic
@over(HARD)
def test_hard_statistics(compare, device, scaled, workload, reduce, kind):
    normal, dim = workload.make(device, scaled), workload.dim
    harden, limit = HARD_DATA[kind]
    x = harden(normal, dim)
    peers = {"normal": lambda: torchops.reduce_axis(normal, dim, reduce)}
    row = compare_statistic(
        compare, lambda: torchops.reduce_axis(x, dim, reduce), x, dim, reduce, peers=peers
    )
    row.require("time over normal data's", row.ours / row.peers["normal"], at_most=limit, on=device)


@each_statistic
@over(HARD[:3])
def test_statistic_growth(compare, device, scaled, workload, reduce):
    x, dim = workload.make(device, scaled), workload.dim
    tenth = x[: len(x) // 10]
    peers = {"tenth": lambda: torchops.reduce_axis(tenth, dim, reduce)}
    row = compare_statistic(
        compare, lambda: torchops.reduce_axis(x, dim, reduce), x, dim, reduce, peers=peers
    )
    row.require("time over a tenth's", row.ours / row.peers["tenth"], at_most=12, on=device)
    if device == "cuda":
        row.require("scratch", row.scratch["torchops"], at_most=12 * row.scratch["tenth"])


@pytest.mark.parametrize(("layers", "width"), [(24, 256), (24, 1024)])
def test_clip_grad_norm(compare, call_in, device, scaled, layers, width):
    """The tensors of a GPT-2 with that many layers: 292."""
    matrices = [(3 * width, width), (width, width), (4 * width, width), (width, 4 * width)]
    vectors = [(rows,) for rows, _ in matrices] + [(width,)] * 4
    shapes = [(50_257, width), (1024, width), (width,), (width,), *(matrices + vectors) * layers]
    weights = [torch.empty(scaled(math.prod(shape)), device=device) for shape in shapes]
    for weight in weights:
        weight.grad = torch.randn_like(weight)
    total = math.sqrt(sum(weight.grad.double().square().sum().item() for weight in weights))

    def clip():
        return torch.nn.utils.clip_grad_norm_(weights, 2 * total)

    compare(
        call_in(torchops.patch, clip),
        check=lambda result: torch.testing.assert_close(result.item(), total, rtol=2e-7, atol=0),
        default=call_in(contextlib.nullcontext, clip),
        floor_bytes=3 * sum(weight.nbytes for weight in weights),
        required=1 / 1.2,
    )
