"""scatter_add beside PyTorch's two modes: the named workloads and a grid of small sizes."""

import pytest
import torch
from checks import check_scatter
from inputs import GRID, SCATTERS, Scatter, distinct, expanded

import torchops

detops = torch.ops.detops

REQUIRED = {
    "kmeans": 6,
    "kmeans-wide": 1.2,
    "gnn-uniform": 2,
    "gnn-zipf": 2,
    "gnn-sorted": 1.5,
    "gnn-bf16": 2.2,
    "gnn-arxiv": 2,
    "gnn-small": 0.7,
    "forces-f64": 0.4,
    "moe-combine": 3,
    "embedding-grad": 1.1,
    "histogram": 40,
    "scalar-1m": 0.65,
    "scalar-zipf": 1.5,
    "scalar-100m": 0.8,
    "messages-f64": 1,
}
IN_PLACE = {
    "expert": Scatter(2048, 16_384, (4096,), distinct, torch.bfloat16),
    "table": Scatter(65_536, 50_000_000, (128,)),
}
MEGABYTES_FOR_FEW_SLOTS = {"kmeans": 16, "histogram": 16}


def require_better_than_deterministic(row):
    row.require("speedup over deterministic", row.deterministic_speedup, at_least=1.2)
    if row.deterministic:
        allowed = max(row.scratch["deterministic"] / 1e6, 1)
        row.require("scratch MB", row.megabytes, at_most=allowed)


def compare_scatter_add(compare, target, dim, index, src, *, rows=None, **details):
    """`rows` is the 1-D index that `index` expands, if there is one."""
    default = {"scatter_add": lambda: target.scatter_add(dim, index, src)}
    if rows is not None:
        default["index_add"] = lambda: target.index_add(dim, rows, src)
    row = compare(
        lambda: detops.scatter_add(target, dim, index, src),
        check=lambda result: check_scatter(result, target, dim, index, src),
        default=default,
        # index_add takes the same path, but after a copy of `src`.
        deterministic=default["scatter_add"],
        floor_bytes=src.nbytes + (index if rows is None else rows).nbytes + 2 * target.nbytes,
        strategy=torchops.explain("scatter_add", target, dim, index, src).strategy,
        **details,
    )
    require_better_than_deterministic(row)
    return row


@pytest.mark.parametrize("name", REQUIRED)
def test_scatter_add(compare, device, scaled, name):
    target, rows, src = SCATTERS[name].scaled(scaled).make(device)
    index = expanded(rows, src)
    row = compare_scatter_add(compare, target, 0, index, src, rows=rows, required=REQUIRED[name])
    row.require("scratch MB", row.megabytes, at_most=MEGABYTES_FOR_FEW_SLOTS.get(name))


def test_per_element(compare, device):
    shape = (8192 if device == "cuda" else 819, 4096)
    index = torch.randint(4096, shape, device=device)
    target, src = torch.zeros(shape, device=device), torch.randn(shape, device=device)
    compare_scatter_add(
        compare, target, 1, index, src, required=1, name="per-element", group="scatter_add"
    )


@pytest.mark.parametrize("name", IN_PLACE)
def test_in_place(compare, device, scaled, name):
    workload = IN_PLACE[name].scaled(scaled)
    if device == "cuda" and name == "table" and torch.cuda.mem_get_info()[1] < 30e9:
        pytest.skip("the table takes 26 GB")
    target, rows, src = workload.make(device)
    index = expanded(rows, src)
    touched, compact_rows = rows.unique(return_inverse=True)

    def check(result):
        assert result is target
        part = result[touched]
        check_scatter(part, torch.zeros_like(part), 0, expanded(compact_rows, src), src)
        assert not result.any(1).index_fill_(0, touched, False).any(), "another row changed"

    row = compare(
        lambda: detops.scatter_add_(target, 0, index, src),
        check=check,
        default={
            "scatter_add_": lambda: target.scatter_add_(0, index, src),
            "index_add_": lambda: target.index_add_(0, rows, src),
        },
        deterministic=lambda: target.scatter_add_(0, index, src),
        floor_bytes=src.nbytes + rows.nbytes + 2 * len(touched) * target[0].nbytes,
        required=0.8,
        strategy=torchops.explain("scatter_add_", target, 0, index, src).strategy,
        name=f"{name}, in place",
        group="scatter_add",
    )
    require_better_than_deterministic(row)


def test_scatter_add_mean(require_mean):
    require_mean("scatter_add", count=len(REQUIRED) + 1 + len(IN_PLACE), at_least_on_cpu=0.7)


@pytest.mark.parametrize("cell", GRID)
def test_grid(compare, device, cell):
    target, index, src = GRID[cell].make(device)
    compare_scatter_add(compare, target, 0, index, src, rows=index, required=0.6)


def test_grid_mean(require_mean):
    require_mean("grid", count=len(GRID), at_least=1.3, at_least_on_cpu=0.7)
