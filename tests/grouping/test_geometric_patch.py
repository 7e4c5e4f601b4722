"""When PyTorch Geometric's layers are fused, and that all else about them keeps working."""

import copy
import pickle
import subprocess
import sys

import pytest
import torch
from exact import assert_same_bytes, raises_index_error
from optional_parts import import_geometric

import torchops

geometric = import_geometric("torch_geometric")
gnn = geometric.nn


def graph(device="cpu"):
    return torch.randn(9, 4, device=device), torch.randint(9, (2, 40), device=device)


class Doubling(gnn.SAGEConv):
    def message(self, x_j):
        return 2 * x_j


class Halving(gnn.GCNConv):
    def propagate(self, edge_index, x, edge_weight):
        return super().propagate(edge_index, x=x, edge_weight=edge_weight) / 2


def hooked():
    layer = gnn.SAGEConv(4, 4)
    layer.register_message_forward_hook(lambda layer, inputs, out: out * 3)
    return layer


def with_instance_message():
    layer = gnn.SAGEConv(4, 4)
    layer.message = lambda x_j: -x_j
    return layer


def explained():
    layer = gnn.SAGEConv(4, 4)
    layer.explain, layer._edge_mask = True, torch.linspace(-1, 1, 40)
    return layer


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: Doubling(4, 4), "Doubling (its own message)"),
        (with_instance_message, "SAGEConv (its own message)"),
        (hooked, "SAGEConv (hooks)"),
        (explained, "SAGEConv (explain)"),
        (lambda: gnn.GCNConv(4, 4, decomposed_layers=2), "GCNConv (decomposed_layers)"),
        (lambda: gnn.SAGEConv(4, 4, "std"), "SAGEConv (StdAggregation)"),
    ],
)
def test_a_layer_that_is_not_understood_runs_its_own_code(make, reason):
    x, edges = graph()
    with torchops.patch(strict=True) as patch:
        layer = make()
        result = layer(x, edges)
        with torchops.patch(fuse=False):
            assert_same_bytes(result, layer(x, edges))
    assert (patch.fused, patch.unfused, patch.passed) == ({}, {reason: 1}, {})


@pytest.mark.filterwarnings("ignore:Sparse")
def test_calls_that_are_not_understood():
    (x, edges), layer = graph(), gnn.SAGEConv(4, 4)
    # The library generates a class's sparse product only if its first instance could use it.
    layer.fuse = False
    with torchops.patch() as patch:
        layer(x, geometric.utils.to_torch_coo_tensor(edges, size=9))
        layer(x, geometric.EdgeIndex(edges))
        layer(x.expand(2, 9, 4), edges)
        layer(x, edges[:, :0])
        torch.func.vmap(lambda x: layer(x, edges))(x.expand(2, 9, 4))
    assert list(patch.unfused) == [
        "SAGEConv (a sparse adjacency)",
        "SAGEConv (edges of type EdgeIndex)",
        "SAGEConv (nodes that are not the first dim)",
        "SAGEConv (fewer than two edges)",
        "SAGEConv (torch.func or forward mode)",
    ]


def test_an_unknown_version_is_not_fused(monkeypatch):
    monkeypatch.setattr(geometric, "__version__", "9.0.0")
    with torchops.patch() as patch:
        gnn.SAGEConv(4, 4)(*graph())
    assert patch.unfused == {"SAGEConv (untested version 9.0.0 of PyTorch Geometric)": 1}


def test_a_layer_is_fused_through_super_and_after_an_explanation():
    with torchops.patch() as patch:
        Halving(4, 4)(*graph())
        layer = explained()
        layer.explain = False
        layer(*graph())
    assert (patch.fused, patch.unfused) == ({"Halving": 1, "SAGEConv": 1}, {})


def test_unpatching_restores_every_class():
    before = gnn.GATConv(4, 4)
    classes = gnn.MessagePassing, gnn.GATConv
    attributes = [dict(vars(each)) for each in classes]
    with torchops.patch() as patch:

        class Late(gnn.GINConv):
            pass

        during = Late(torch.nn.Identity())
        for layer in (before, during, copy.deepcopy(before)):
            layer(*graph())
    assert patch.fused == {"GATConv": 2, "Late": 1}
    assert [dict(vars(each)) for each in classes] == attributes
    assert not any(hasattr(value, "__wrapped__") for value in vars(Late).values())


def test_a_pickle_names_nothing_of_ours():
    with torchops.patch():
        model = gnn.GAT(4, 4, 2)
        model(*graph())
        model.convs[0].explain = True
        model.convs[0].explain = False
        stored = pickle.dumps(model)
    assert b"torchops" not in stored
    pickle.loads(stored)(*graph())


def test_a_class_that_was_reset_generates_its_method_again():
    # A direct subclass, since a library layer has generated its method if another test used it.
    class Reset(gnn.MessagePassing):
        def forward(self, x, edge_index):
            return self.propagate(edge_index, x=x)

    with torchops.patch() as patch:
        stored = copy.copy(Reset())
        generated = Reset.propagate
        Reset.propagate = Reset._orig_propagate
        copy.copy(stored)(*graph())
        assert Reset.propagate.__wrapped__ is generated.__wrapped__
    assert patch.fused == {"Reset": 1}


@pytest.mark.slow
def test_the_package_may_be_imported_after_the_patch():
    program = (
        "import sys, torch, torchops\n"
        "patch = torchops.patch()\n"
        "assert 'torch_geometric' not in sys.modules\n"
        "from torch_geometric.nn import GCNConv\n"
        "GCNConv(2, 2)(torch.ones(3, 2), torch.tensor([[0, 1], [1, 2]]))\n"
        "assert patch.fused == {'GCNConv': 1}"
    )
    finished = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert finished.returncode == 0 and "Exception ignored" not in finished.stderr, finished.stderr


@pytest.mark.parametrize("make", [gnn.GCNConv, gnn.GATv2Conv])
def test_scripting_tracing_and_compiling(make):
    x, edges = graph()
    with torchops.patch():
        layer = make(4, 4)
        expected = layer(x, edges)
        if make is gnn.GCNConv:  # The attention layers of 2.8 cannot be scripted alone.
            assert_same_bytes(torch.jit.script(layer)(x, edges), expected)
        with pytest.warns((torch.jit.TracerWarning, DeprecationWarning, FutureWarning)):
            traced = torch.jit.trace(layer, (x, edges), check_trace=False)
        assert "detops" not in str(traced.inlined_graph)
        layer = make(4, 4, add_self_loops=False)
        compiled = torch.compile(layer, backend="eager", fullgraph=True)
        assert_same_bytes(compiled(x, edges), layer(x, edges))


def test_a_propagate_that_calls_super_compiles_whole():
    x, edges = graph()
    with torchops.patch():
        layer = Halving(4, 4, add_self_loops=False)
        compiled = torch.compile(layer, backend="eager", fullgraph=True)
        assert_same_bytes(compiled(x, edges), layer(x, edges))


@pytest.mark.parametrize("make", [gnn.SAGEConv, gnn.GATv2Conv])
def test_an_index_that_changes_unseen_is_grouped_again(device, make):
    (x, edges), layer = graph(device), make(4, 4).to(device)
    with torchops.patch():
        first = layer(x, edges)
        edges.data.copy_(edges.flip(0))
        assert_same_bytes(layer(x, edges), layer(x, edges.clone()))
        assert not torch.equal(layer(x, edges), first)


@pytest.mark.parametrize("aggr", ["sum", "mean", "max"])
@pytest.mark.parametrize("learns", [None, False, True])
def test_a_residual_may_be_added_in_place(device, aggr, learns):
    x, edges = graph(device)
    x.requires_grad_()
    weights = None if learns is None else torch.rand(40, device=device, requires_grad=learns)
    layer = gnn.GraphConv(4, 4, aggr).to(device)
    gradients = []
    for fuse in (False, True):
        with torchops.patch(fuse=fuse):
            h = x * 2
            h += layer((h, None), edges, weights)
            gradients.append(torch.autograd.grad(h.square().sum(), x)[0])
    assert_same_bytes(*gradients)


@pytest.mark.parametrize("make", [gnn.GCNConv, gnn.GATv2Conv, gnn.TransformerConv])
@pytest.mark.parametrize("aggr", ["sum", "max"])
def test_second_and_batched_derivatives(device, make, aggr):
    x, edges = graph(device)
    x, layer = x.double().requires_grad_(), make(4, 4, aggr=aggr).to(device).double()
    with torchops.patch() as patch:
        assert torch.autograd.gradgradcheck(lambda x: layer(x, edges), x, fast_mode=True)
        jacobians = [
            torch.autograd.functional.jacobian(lambda x: layer(x, edges)[:2], x, vectorize=each)
            for each in (False, True)
        ]
    torch.testing.assert_close(*jacobians)
    assert patch.fused and not patch.unfused


@pytest.mark.cuda
@pytest.mark.filterwarnings("ignore:The usage of")
def test_torch_scatters_rule_for_ties_is_left_to_it(monkeypatch):
    monkeypatch.setattr(geometric.typing, "WITH_TORCH_SCATTER", True)
    monkeypatch.setattr(geometric.utils._scatter, "torch_scatter", torchops.torch_scatter)
    x = torch.ones(3, 1, device="cuda", requires_grad=True)
    with torchops.patch() as patch:
        layer = gnn.GINConv(torch.nn.Identity(), aggr="max").cuda()
        layer((x, None), torch.tensor([[0, 1], [2, 2]], device="cuda")).sum().backward()
    assert patch.unfused == {"GINConv (torch_scatter's rule for ties)": 1}
    assert sorted(x.grad.flatten().tolist()) == [0, 0, 1]


def test_a_bad_index_on_the_cpu_gets_the_layers_own_error():
    x, edges = graph()
    edges[0, 5] = 9
    with torchops.patch(), pytest.raises(IndexError, match="larger than 8"):
        gnn.SAGEConv(4, 4)(x, edges)


@pytest.mark.cuda
@pytest.mark.sanitize
@pytest.mark.parametrize("count", [40, 40_000, 2**22 + 1])
@pytest.mark.parametrize("end", [0, 1])
def test_a_bad_index_on_cuda_is_reported(count, end):
    x, edges = torch.ones(9, 4, device="cuda"), torch.randint(9, (2, count), device="cuda")
    edges[end, 5] = 2**32 + 1
    layer = gnn.SAGEConv(4, 4).cuda()
    with torchops.patch():
        with raises_index_error(rf"index {2**32 + 1} at position 5 is out of range \[0, 9\)"):
            layer(x, edges)
        assert layer(x, edges.clamp(max=8)).isfinite().all()
