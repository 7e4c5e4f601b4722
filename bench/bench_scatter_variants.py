"""Other reductions, the backward pass, hard data and growth, each against our own plain sum."""

import pytest
import torch
from checks import check_scatter
from inputs import SCATTERS, Scatter, equal, expanded, whole_range, wide_range, with_nans

import torchops

detops = torch.ops.detops

# Between them, these take every CUDA strategy that large inputs do.
REPRESENTATIVE = ["kmeans", "gnn-uniform", "gnn-zipf", "moe-combine", "histogram", "scalar-1m"]
# For `planes`.
NARROW = {"add-3": Scatter(1_200_000, 200_000, (3,)), "add-1": Scatter(2_500_000, 170_000)}
ALL_ROWS = [
    pytest.param(name, marks=() if name in [*REPRESENTATIVE, "gnn-sorted"] else pytest.mark.slow)
    for name in SCATTERS
]


def sum_of(target, rows, src):
    index = expanded(rows, src)
    return lambda: detops.scatter_add(target, 0, index, src)


def compare_sums(compare, target, rows, src, **peers):
    index = expanded(rows, src)
    return compare(
        sum_of(target, rows, src),
        check=lambda result: check_scatter(result, target, 0, index, src),
        peers=peers,
        floor_bytes=src.nbytes + rows.nbytes + 2 * target.nbytes,
        strategy=torchops.explain("scatter_add", target, 0, index, src).strategy,
    )


@pytest.mark.parametrize("reduce", ["mean", "amax", "amin"])
@pytest.mark.parametrize("name", ALL_ROWS)
def test_det_scatter(compare, device, scaled, name, reduce):
    target, rows, src = SCATTERS[name].scaled(scaled).make(device)
    index = expanded(rows, src)
    peers = {"sum": sum_of(target, rows, src)}
    if name == "gnn-sorted":
        lengths, kind = torch.bincount(rows, minlength=len(target)), reduce.removeprefix("a")
        peers["segment_reduce"] = lambda: torch.segment_reduce(
            src, kind, lengths=lengths, unsafe=True
        )
    row = compare(
        lambda: detops.det_scatter(target, 0, index, src, reduce),
        check=lambda result: check_scatter(result, target, 0, index, src, reduce),
        default={"scatter_reduce": lambda: target.scatter_reduce(0, index, src, reduce)},
        peers=peers,
        floor_bytes=src.nbytes + rows.nbytes + 2 * target.nbytes,
        strategy=torchops.explain("det_scatter", target, 0, index, src, reduce).strategy,
    )
    row.require("time over sum's", row.ours / row.peers["sum"], at_most=1.3)


@pytest.mark.parametrize("name", ALL_ROWS)
def test_backward(compare, device, scaled, name):
    target, rows, src = SCATTERS[name].scaled(scaled).make(device)
    index, upstream = expanded(rows, src), torch.randn_like(target)
    forward = sum_of(target, rows, src.detach())
    src.requires_grad_()

    def backward_of(result):
        return lambda: torch.autograd.grad(result, src, upstream, retain_graph=True)[0]

    def check(gradient):
        assert torch.equal(gradient, upstream[rows])

    row = compare(
        backward_of(detops.scatter_add(target, 0, index, src)),
        check=check,
        default={
            "scatter_add": backward_of(target.scatter_add(0, index, src)),
            "index_add": backward_of(target.index_add(0, rows, src)),
        },
        peers={"sum": forward},
        floor_bytes=src.nbytes + rows.nbytes + target.nbytes,
    )
    row.require("time over sum's", row.ours / row.peers["sum"], at_most=1.3)


def centred(target, rows, normal):
    sums = target.float().index_add(0, rows, normal.float())
    counts = torch.bincount(rows, minlength=len(target)).view(-1, *[1] * (normal.dim() - 1))
    return rows, normal - (sums / counts).to(normal.dtype)[rows]


def cancelling(target, rows, normal):
    """Terms of every size, each followed much later by its negative."""
    half = whole_range(normal[: len(normal) // 2])
    return rows[: len(half)].repeat(2), torch.cat([half, -half])


# How to make the index and the updates, and the most that they may slow a sum.
HARD_DATA = {
    "centred": (centred, 1.5),
    "wide": (lambda target, rows, normal: (rows, wide_range(normal)), 1.5),
    "all-exponents": (lambda target, rows, normal: (rows, whole_range(normal)), 10),
    "cancelling": (cancelling, 10),
    "nan": (lambda target, rows, normal: (rows, with_nans(normal)), 10),
}


@pytest.mark.parametrize("kind", HARD_DATA)
@pytest.mark.parametrize("name", [*REPRESENTATIVE, "forces-f64", *NARROW])
def test_hard_data(compare, device, scaled, name, kind):
    target, rows, normal = (SCATTERS | NARROW)[name].scaled(scaled).make(device)
    make, allowed = HARD_DATA[kind]
    row = compare_sums(
        compare, target, *make(target, rows, normal), normal=sum_of(target, rows, normal)
    )
    row.require(
        "time over normal data's", row.ours / row.peers["normal"], at_most=allowed, on=device
    )


@pytest.mark.parametrize("name", [*REPRESENTATIVE, "scalar-zipf", "scalar-100m"])
def test_growth(compare, device, scaled, name):
    whole = SCATTERS[name].scaled(scaled)
    slots = whole.slots // 10 if whole.slots > 1000 else whole.slots
    tenth = whole._replace(updates=whole.updates // 10, slots=slots)
    row = compare_sums(compare, *whole.make(device), tenth=sum_of(*tenth.make(device)))
    row.require("time over a tenth's", row.ours / row.peers["tenth"], at_most=12, on=device)
    if device == "cuda":
        row.require("scratch MB", row.megabytes, at_most=max(12 * row.scratch["tenth"] / 1e6, 1))


@pytest.mark.parametrize("tail", [(), (16,)], ids=["scalars", "rows"])
@pytest.mark.parametrize("slots", [1000, 1_000_000])
def test_one_slot(compare, device, scaled, slots, tail):
    target, spread, src = Scatter(10**7, slots, tail).scaled(scaled).make(device)
    rows = equal(len(src), len(target), device)
    row = compare_sums(compare, target, rows, src, spread=sum_of(target, spread, src))
    row.require("time over spread updates'", row.ours / row.peers["spread"], at_most=1)
