"""Training steps of unchanged PyTorch Geometric layers, patched and stock."""

import contextlib
import functools
import itertools
import warnings

import pytest
import torch
import torch.nn.functional as F

import torchops

gnn = pytest.importorskip("torch_geometric.nn")

HEADS, CLASSES = 4, 40
LAYERS = {
    "gcn": lambda width: gnn.GCNConv(width, width),
    "sage": lambda width: gnn.SAGEConv(width, width),
    "gin": lambda width: gnn.GINConv(torch.nn.Linear(width, width)),
    "gat": lambda width: gnn.GATConv(width, width // HEADS, HEADS),
    "gatv2": lambda width: gnn.GATv2Conv(width, width // HEADS, HEADS),
    "transformer": lambda width: gnn.TransformerConv(width, width // HEADS, HEADS),
}
# On the large graph: the least speed-up, and the most peak memory in GB.
TARGETS = {
    "gcn": (3, 2.2),
    "sage": (2, 2.2),
    "gin": (2.4, 2.2),
    "gat": (3.5, 3.5),
    "gatv2": (4, 5),
    "transformer": (3.3, 5),
}
layers = pytest.mark.parametrize("layer", LAYERS)
unfused = functools.partial(torchops.patch, fuse=False)


def citation_graph(device, scaled):
    """ogbn-arxiv's size: undirected, with a largest degree near 11,000."""
    nodes, pairs = scaled(169_343), scaled(1_166_243)
    popular = (torch.rand(pairs, device=device) ** (1 / 0.28) * nodes).long().clamp_(max=nodes - 1)
    names = torch.randperm(nodes, device=device)
    edges = torch.stack([names[popular], torch.randint(nodes, (pairs,), device=device)])
    return nodes, torch.cat([edges, edges.flip(0)], 1)


def molecules(device, count=128, atoms=26, rings=2):
    """Trees with a few more bonds, as many and as large as a batch of ogbg-molhiv."""
    later = torch.arange(1, atoms).expand(count, -1)
    trees = torch.stack([(torch.rand(count, atoms - 1) * later).long(), later])
    bonds = torch.cat([trees, torch.randint(atoms, (2, count, rings))], 2)
    bonds = (bonds + torch.arange(count)[:, None] * atoms).flatten(1)
    return count * atoms, torch.cat([bonds, bonds.flip(0)], 1).to(device)


def neighbourhoods(device, seeds=512, fanouts=(10, 10, 5)):
    """Each hop draws neighbours for the nodes that the last one found. Half of the draws repeat."""
    first, nodes, hops = 0, seeds, []
    for fanout in fanouts:
        targets = torch.arange(first, nodes).repeat_interleave(fanout)
        first, nodes = nodes, nodes + len(targets) // 2
        hops.append(torch.stack([torch.randint(first, nodes, targets.shape), targets]))
    return nodes, torch.cat(hops, 1).to(device)


class Training:
    """Three layers and Adam. Each step takes the next of `graphs`, which are equally large."""

    def __init__(self, layer, width, graphs):
        nodes, self.edges = graphs[0]
        device = self.edges.device
        self.graphs = itertools.cycle([edges for _, edges in graphs])
        self.layers = torch.nn.ModuleList(LAYERS[layer](width) for _ in range(3)).to(device)
        self.optimizer = torch.optim.Adam(self.layers.parameters(), 1e-4)
        self.x = torch.randn(nodes, width, device=device)
        self.labels = torch.randint(CLASSES, (nodes,), device=device)

    def forward(self, edges):
        x = self.x
        for layer in self.layers:
            x = layer(x, edges).relu()
        return x

    def step(self, forward=None, edges=None):
        self.optimizer.zero_grad()
        edges = next(self.graphs) if edges is None else edges
        F.cross_entropy((forward or self.forward)(edges), self.labels).backward()
        self.optimizer.step()

    def check(self, _):
        """Fusing changes no bit of a gradient."""
        gradients = []
        for mode in (torchops.patch, unfused):
            with mode() as patch:
                loss = F.cross_entropy(self.forward(self.edges), self.labels)
                gradients.append(torch.autograd.grad(loss, list(self.layers.parameters())))
            assert not patch.unfused
        assert all(torch.equal(a, b) for a, b in zip(*gradients, strict=True))

    def adjacency(self):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that sparse CSR is in beta
            ones = self.x.new_ones(self.edges.size(1))
            matrix = torch.sparse_coo_tensor(self.edges.flip(0), ones, (len(self.x),) * 2)
            return matrix.to_sparse_csr()

    def peak_gigabytes(self):
        """Of a step, with the inputs, the model and the optimizer."""
        torch.cuda.reset_peak_memory_stats()
        self.step()
        return torch.cuda.max_memory_allocated() / 1e9


@pytest.mark.slow
@layers
def test_large_graph(compare, call_in, device, scaled, pytestconfig, layer):
    training = Training(layer, 256, [citation_graph(device, scaled)])
    speedup, gigabytes = TARGETS[layer]
    peaks = []
    for mode in (torchops.patch, contextlib.nullcontext) if device == "cuda" else ():
        with mode():
            peaks.append(training.peak_gigabytes())

    stock = functools.partial(call_in, contextlib.nullcontext)
    peers = {"unfused": call_in(unfused, training.step)}
    if layer in ("gcn", "sage", "gin"):
        peers["CSR"] = stock(functools.partial(training.step, edges=training.adjacency()))
    if pytestconfig.option.peers:
        torch.compiler.reset()
        peers["compiled"] = stock(functools.partial(training.step, torch.compile(training.forward)))
    row = compare(
        call_in(torchops.patch, training.step),
        check=training.check,
        default=stock(training.step),
        deterministic=stock(training.step),
        peers=peers,
        required=speedup,
    )
    row.require("speedup over torch.compile", row.ratios().get("compiled"), at_least=1)
    if peaks:
        row.strategy = "peak {:.2f} GB against {:.1f}".format(*peaks)
        row.require("peak GB", peaks[0], at_most=gigabytes)


def compare_batches(compare, call_in, training):
    compare(
        call_in(torchops.patch, training.step),
        check=training.check,
        default=call_in(contextlib.nullcontext, training.step),
        peers={"unfused": call_in(unfused, training.step)},
        required=1,
    )


@layers
def test_molecules(compare, call_in, device, layer):
    compare_batches(compare, call_in, Training(layer, 128, [molecules(device) for _ in range(8)]))


@layers
def test_sampled_neighbourhoods(compare, call_in, device, layer):
    graphs = [neighbourhoods(device) for _ in range(8)]
    compare_batches(compare, call_in, Training(layer, 128, graphs))
