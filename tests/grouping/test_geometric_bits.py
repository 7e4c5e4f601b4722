"""Fused PyTorch Geometric layers give the bits of the unfused ones."""

import contextlib
import warnings

import pytest
import torch
from exact import assert_same_bytes
from optional_parts import import_geometric
from scatter_reference import make_index, name_of

import torchops
from torchops._patching.geometric import extremes

gnn = import_geometric("torch_geometric.nn")

WIDTH = 12


class DefaultMessage(gnn.MessagePassing):
    def __init__(self, **options):
        super().__init__(**options)
        self.scale = torch.nn.Parameter(torch.randn(WIDTH))

    def forward(self, x, edge_index):
        return self.propagate(edge_index, x=x, scale=self.scale)

    def update(self, inputs, scale):
        return inputs * scale


LAYERS = {
    "gcn": lambda **options: gnn.GCNConv(WIDTH, 16, **options),
    "sage": lambda **options: gnn.SAGEConv(WIDTH, 16, **options),
    "gin": lambda **options: gnn.GINConv(torch.nn.Linear(WIDTH, 16), train_eps=True, **options),
    "graph": lambda **options: gnn.GraphConv(WIDTH, 16, **options),
    "gat": lambda channels=8, **options: gnn.GATConv(WIDTH, channels, 3, **options),
    "gatv2": lambda channels=8, **options: gnn.GATv2Conv(WIDTH, channels, 3, **options),
    "transformer": lambda channels=8, **options: gnn.TransformerConv(WIDTH, channels, 3, **options),
    "default": DefaultMessage,
}
ATTENTION = ["gat", "gatv2", "transformer"]
PRECISIONS = {
    "float32": (torch.float32, None),
    "float64": (torch.float64, None),
    "bfloat16": (torch.bfloat16, None),
    "float16": (torch.float16, None),
    "autocast-bfloat16": (torch.float32, torch.bfloat16),
    "autocast-float16": (torch.float32, torch.float16),
    "bfloat16-under-autocast": (torch.bfloat16, torch.bfloat16),
}
mixed = pytest.mark.parametrize("precision", ["float32", "autocast-bfloat16"])


def make_edges(device, count=700, sources=40, targets=40):
    """One node has over 256 edges, a count that bfloat16 rounds, and the last has none."""
    ends = make_index((count,), sources), make_index((count,), targets - 1)
    ends[1][: count // 2 - 7] = 3
    return torch.stack(ends).to(device)


def flatten(value):
    if isinstance(value, torch.Tensor):
        return [value]
    values = value.values() if isinstance(value, dict) else value
    return [tensor for each in values for tensor in flatten(each)]


def assert_fusing_changes_nothing(layer, call, shapes, device, precision="float32", unfused=()):
    """`call` takes an input of each shape. Half of their elements are small integers, which tie."""
    dtype, autocast = PRECISIONS[precision]
    layer.to(device, dtype)
    inputs = [torch.randn(shape) * 2 for shape in shapes]
    inputs = [torch.where(torch.rand_like(x) < 0.5, x.round(), x) for x in inputs]
    inputs = [x.to(device, dtype).requires_grad_() for x in inputs]

    def run(fuse):
        torch.manual_seed(1)
        with torchops.patch(fuse=fuse) as patch, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The usage of `scatter")
            with torch.autocast(device, autocast) if autocast else contextlib.nullcontext():
                outputs = flatten(call(*inputs))
            floats = [out for out in outputs if out.is_floating_point()]
            leaves = [*inputs, *layer.parameters()]
            upstream = [torch.randn_like(out) for out in floats]
            gradients = torch.autograd.grad(floats, leaves, upstream, materialize_grads=True)
        return patch, [*outputs, *gradients]

    (plain, expected), (patch, results) = run(False), run(True)
    assert not plain.fused and not plain.unfused
    assert set(patch.unfused) == set(unfused)
    assert patch.fused or unfused
    for result, wanted in zip(results, expected, strict=True):
        assert_same_bytes(result, wanted)
        assert result.stride() == wanted.stride()


def check_layer(layer, device, precision="float32", edges=None, nodes=40, **more):
    edges = make_edges(device) if edges is None else edges
    shapes = [(nodes, WIDTH)]
    assert_fusing_changes_nothing(
        layer, lambda x: layer(x, edges), shapes, device, precision, **more
    )


@pytest.mark.sanitize
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("name", LAYERS)
def test_each_layer(device, name, precision):
    check_layer(LAYERS[name](), device, precision)


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "autocast-bfloat16"])
@pytest.mark.parametrize("name", LAYERS)
def test_mean(device, name, precision):
    check_layer(LAYERS[name](aggr="mean"), device, precision)


@pytest.mark.parametrize("precision", ["float32", "float64", "bfloat16", "float16"])
@pytest.mark.parametrize("aggr", ["max", "min"])
@pytest.mark.parametrize("name", ["sage", "gin", "graph", "default"])
def test_extremes_with_ties_and_zeros(device, name, aggr, precision):
    layer, edges = LAYERS[name](aggr=aggr), make_edges(device)
    for limit in (0, 1):
        assert_fusing_changes_nothing(
            layer, lambda x, n=limit: layer(x.clamp(-n, n), edges), [(40, WIDTH)], device, precision
        )
    check_layer(layer, device, precision, make_edges(device, 90))


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "autocast-bfloat16"])
@pytest.mark.parametrize("slice_elements", [1, extremes.SLICE_ELEMENTS])
@pytest.mark.parametrize("name", ["gcn", *ATTENTION])
def test_extremes_of_weighted_messages(device, monkeypatch, name, slice_elements, precision):
    monkeypatch.setattr(extremes, "SLICE_ELEMENTS", slice_elements)
    channels = [20] if name in ATTENTION else []
    check_layer(LAYERS[name](*channels, aggr="max"), device, precision)


@mixed
@pytest.mark.parametrize("aggr", ["sum", "mean", "max", "min"])
@pytest.mark.parametrize("name", ["gcn", "graph"])
def test_learned_edge_weights(device, name, aggr, precision):
    layer, edges = LAYERS[name](aggr=aggr), make_edges(device)
    shapes = [(40, WIDTH), (700,)]
    assert_fusing_changes_nothing(
        layer, lambda x, w: layer(x, edges, w.abs() + 1), shapes, device, precision
    )


@mixed
@pytest.mark.parametrize("name", [name for name in LAYERS if name != "gcn"])
def test_bipartite_graphs(device, name, precision):
    layer, edges = LAYERS[name](), make_edges(device, sources=25)
    shapes = [(25, WIDTH), (40, WIDTH)]
    assert_fusing_changes_nothing(layer, lambda *x: layer(x, edges), shapes, device, precision)


@pytest.mark.parametrize("name", ["sage", "gin", "graph", "gat"])
def test_targets_without_features(device, name):
    layer, edges = LAYERS[name](), make_edges(device, sources=25)
    assert_fusing_changes_nothing(
        layer, lambda x: layer((x, None), edges, size=(25, 40)), [(25, WIDTH)], device
    )


@pytest.mark.parametrize("name", ["gcn", "sage", "gin", "default"])
def test_the_other_flow(device, name):
    check_layer(LAYERS[name](flow="target_to_source"), device)


@mixed
@pytest.mark.parametrize("name", ATTENTION)
def test_dropout_and_returned_attention(device, name, precision):
    layer, edges = LAYERS[name](dropout=0.4, concat=False), make_edges(device)

    def call(x):
        return layer(x, edges, return_attention_weights=True), layer(x, edges)

    assert_fusing_changes_nothing(layer, call, [(40, WIDTH)], device, precision)


@mixed
@pytest.mark.parametrize("channels", [1, 5, 72])
@pytest.mark.parametrize("name", ATTENTION)
def test_numbers_of_channels(device, name, channels, precision):
    check_layer(LAYERS[name](channels), device, precision)


@mixed
def test_three_gradients_reach_shared_weights_in_order(device, precision):
    check_layer(LAYERS["gatv2"](share_weights=True, negative_slope=0.3), device, precision)


@mixed
@pytest.mark.parametrize(
    ("name", "unfused"),
    [
        ("gat", []),
        ("gatv2", ["GATv2Conv.edge_updater (edge features)"]),
        ("transformer", ["TransformerConv (edge features)"]),
    ],
)
def test_edge_features(device, name, unfused, precision):
    layer, edges = LAYERS[name](edge_dim=3), make_edges(device)
    shapes = [(40, WIDTH), (700, 3)]
    assert_fusing_changes_nothing(
        layer, lambda x, features: layer(x, edges, features), shapes, device, precision, unfused
    )


@pytest.mark.parametrize("aggr", ["sum", "max"])
def test_one_feature_keeps_the_sign_of_a_zero_gradient(device, aggr):
    layer, edges = gnn.GraphConv(1, 1, aggr), make_edges(device)
    assert_fusing_changes_nothing(layer, lambda x, w: layer(x, edges, w), [(40, 1), (700,)], device)


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("aggr", ["sum", "max"])
def test_infinities_and_nans(device, name, aggr):
    layer, edges = LAYERS[name](aggr=aggr), make_edges(device, 60)
    spoil = torch.zeros(40, WIDTH, device=device)
    spoil[1, 2], spoil[5, 0], spoil[7, 7] = torch.inf, -torch.inf, torch.nan
    assert_fusing_changes_nothing(layer, lambda x: layer(x + spoil, edges), [(40, WIDTH)], device)


def test_heterogeneous_graphs(device):
    edges = {
        ("a", "to", "b"): make_edges(device, 90, 25, 40),
        ("b", "to", "a"): make_edges(device, 70, 40, 25),
        ("a", "to", "a"): make_edges(device, 50, 25, 25),
    }
    convs = gnn.GATConv(WIDTH, 8, 2, add_self_loops=False), LAYERS["sage"](), LAYERS["graph"]()
    model = gnn.Sequential("x, edges", [(LAYERS["sage"](), "x, edges -> x")])
    for layer in (
        gnn.HeteroConv(dict(zip(edges, convs, strict=True))),
        gnn.to_hetero(model, (["a", "b"], list(edges))),
    ):
        assert_fusing_changes_nothing(
            layer,
            lambda a, b, layer=layer: layer({"a": a, "b": b}, edges),
            [(25, WIDTH), (40, WIDTH)],
            device,
        )


@pytest.mark.parametrize("name", ["gin", "gatv2"])
def test_any_layout_of_the_edges(device, name):
    layer, edges = LAYERS[name](), make_edges(device)
    for layout in (edges.t().contiguous().t(), edges[:, ::3]):
        check_layer(layer, device, edges=layout)


def test_int32_edges(device):
    """Against int64, since PyTorch's CPU gather misreads an expanded int32 index."""
    layer, edges = LAYERS["sage"]().to(device), make_edges(device)
    x = torch.randn(40, WIDTH, device=device, requires_grad=True)
    with torchops.patch() as patch:
        outputs = layer(x, edges.int()), layer(x, edges)
        assert_same_bytes(*outputs)
        assert_same_bytes(*(torch.autograd.grad(out, x, out)[0] for out in outputs))
    assert patch.fused == {"SAGEConv": 2}


@pytest.mark.parametrize(("count", "nodes"), [(4096, 4096), (4097, 50), (900, 9000)])
def test_graphs_that_one_block_or_several_group(device, count, nodes):
    edges = make_edges(device, count, nodes, nodes)
    check_layer(LAYERS["transformer"](4), device, edges=edges, nodes=nodes)


@pytest.mark.cuda
@pytest.mark.parametrize(("count", "nodes"), [(2**22, 2**19), (2**22 + 1, 50), (900, 2**22 + 1)])
def test_graphs_that_are_counted_or_sorted(count, nodes):
    edges = make_edges("cuda", count, nodes, nodes)
    check_layer(LAYERS["transformer"](2), "cuda", edges=edges, nodes=nodes)


@pytest.mark.cuda
@pytest.mark.parametrize("precision", ["float32", "autocast-bfloat16"])
@pytest.mark.parametrize("name", ["gcn", "sage", *ATTENTION])
def test_a_large_graph(name, precision):
    layer = LAYERS[name](64) if name in ATTENTION else LAYERS[name]()
    check_layer(layer, "cuda", precision, make_edges("cuda", 200_000, 9000, 9000), 9000)


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=name_of)
@pytest.mark.parametrize("name", ["gcn", "sage", "max", *ATTENTION])
@pytest.mark.unsanitized(
    "racecheck",
    when=lambda name, dtype: name in ("sage", "max") and dtype == torch.bfloat16,
    reason="it crashes in a cuBLAS kernel here",
)
def test_no_pass_stores_a_row_for_each_edge(name, dtype):
    count, width = 600_000, 384
    makers = {
        "gcn": lambda: gnn.GCNConv(WIDTH, width),
        "sage": lambda: gnn.SAGEConv(width, 4),
        "max": lambda: gnn.SAGEConv(width, 4, "max"),
    }
    layer = (makers[name]() if name in makers else LAYERS[name](width // 3)).cuda()
    edges = make_edges("cuda", count, 2000, 2000)
    x = torch.randn(2000, layer.in_channels, device="cuda", requires_grad=True)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with torchops.patch():
        with torch.autocast("cuda", torch.bfloat16, enabled=dtype == torch.bfloat16):
            out = layer(x, edges)
        out.sum().backward()
    assert torch.cuda.max_memory_allocated() - before < count * width * 2 / 2
