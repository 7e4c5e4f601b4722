"""A reused Grouping, and its fused gather and sum, on the graph workloads."""

import warnings

import pytest
import torch
from checks import check_near, check_scatter
from inputs import SCATTERS, expanded, uniform

from torchops import Grouping

GRAPHS = ["gnn-uniform", "gnn-zipf", "gnn-sorted", "gnn-bf16", "gnn-arxiv"]
# A grouping keeps its order and its offsets as int32.
INDEX_BYTES = 4


def check_group_sums(result, rows, src):
    check_scatter(result, torch.zeros_like(result), 0, expanded(rows, src), src)


@pytest.mark.parametrize("name", GRAPHS)
def test_reused_grouping(compare, device, scaled, name):
    target, rows, src = SCATTERS[name].scaled(scaled).make(device)
    grouping = Grouping(rows, len(target))
    peers = {
        "mean": lambda: grouping.reduce(src, "mean"),
        "amax": lambda: grouping.reduce(src, "amax"),
        "Grouping()": lambda: Grouping(rows, len(target)),
    }
    if name == "gnn-sorted":
        lengths = torch.bincount(rows, minlength=len(target))
        peers["segment_reduce"] = lambda: torch.segment_reduce(
            src, "sum", lengths=lengths, unsafe=True
        )
    row = compare(
        lambda: grouping.reduce(src),
        check=lambda result: check_group_sums(result, rows, src),
        default={
            "scatter_reduce": lambda: target.scatter_reduce(0, expanded(rows, src), src, "sum")
        },
        peers=peers,
        floor_bytes=src.nbytes + target.nbytes + INDEX_BYTES * (len(rows) + len(target)),
    )
    row.require("time over the floor", row.over_floor, at_most=1.25)


class Graph:
    """A workload's index as the targets of edges with uniform sources."""

    def __init__(self, workload, device):
        nodes, edges = workload.slots, workload.updates
        self.x = torch.randn(nodes, *workload.tail, device=device, dtype=workload.dtype)
        self.targets, self.sources = (
            workload.draw(edges, nodes, device),
            uniform(edges, nodes, device),
        )
        self.by_target, self.by_source = (
            Grouping(self.targets, nodes),
            Grouping(self.sources, nodes),
        )

    def fused(self, weights=None):
        return self.by_target.reduce(self.x, gather=self.by_source, weights=weights)

    def stock(self, weights=None):
        messages = self.x.index_select(0, self.sources)
        if weights is not None:
            messages = messages * weights[:, None]
        return torch.zeros_like(self.x).scatter_add_(0, expanded(self.targets, messages), messages)

    def matrix(self):
        edges = torch.stack([self.targets, self.sources])
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that sparse CSR is in beta
            ones = self.x.new_ones(edges.size(1))
            return torch.sparse_coo_tensor(edges, ones, (len(self.x),) * 2).to_sparse_csr()


@pytest.mark.parametrize("name", ["gnn-uniform", "gnn-zipf"])
def test_fused_gather(compare, device, scaled, name):
    graph = Graph(SCATTERS[name].scaled(scaled), device)
    matrix = graph.matrix()
    row = compare(
        graph.fused,
        check=lambda result: check_group_sums(result, graph.targets, graph.x[graph.sources]),
        default={"index_select+scatter_add": graph.stock},
        peers={"sparse.mm": lambda: torch.sparse.mm(matrix, graph.x)},
        required=2,
    )
    if device == "cuda":
        # Both peaks count the result, and ours the two groupings as well.
        groupings = 2 * INDEX_BYTES * (2 * len(graph.targets) + len(graph.x))
        ours = row.scratch["torchops"] + graph.x.nbytes + groupings
        stock = row.scratch["index_select+scatter_add"] + graph.x.nbytes
        row.strategy = f"peak {ours / 1e6:.0f} MB against {stock / 1e6:.0f}"
        row.require("share of the peak memory", ours / stock, at_most=0.2)


def test_weighted_forward_and_backward(compare, device, scaled):
    graph = Graph(SCATTERS["gnn-uniform"].scaled(scaled), device)
    upstream = torch.randn_like(graph.x)
    weights = torch.randn(len(graph.targets), device=device, requires_grad=True)
    inputs = (graph.x.requires_grad_(), weights)

    @torch.no_grad()
    def check(gradients):
        sent_back = upstream[graph.targets]
        check_group_sums(gradients[0], graph.sources, sent_back * weights[:, None])
        products = sent_back.mul_(graph.x[graph.sources])
        estimate = products.sum(1, dtype=torch.float64)
        magnitude = products.abs_().sum(1, dtype=torch.float64)
        check_near(gradients[1], estimate, magnitude, products.size(1))

    compare(
        lambda: torch.autograd.grad(graph.fused(weights), inputs, upstream),
        check=check,
        default=lambda: torch.autograd.grad(graph.stock(weights), inputs, upstream),
    )
