"""Models that call our operators export to standard ONNX, and compile under TorchScript."""

import numpy
import onnx
import onnxruntime
import pytest
import torch
from exact import assert_same_bytes
from optional_parts import needs_torchscript

import torchops
from torchops import Grouping, torch_scatter

EDGES = torch.tensor([[0, 2, 2, 1, 0, 2], [1, 0, 3, 3, 2, 2]])


class Scatters(torch.nn.Module):
    def forward(self, src, index):
        target, full = src[:4] * 2, index.unsqueeze(1).expand_as(src)
        return (
            torchops.scatter_add(target, 0, full, src),
            *(
                torchops.det_scatter(target, 0, full, src, reduce, include_self=included)
                for reduce in ("sum", "mean", "prod", "amax", "amin")
                for included in (False, True)
            ),
            torchops.det_scatter(target, 0, full[:2], src, "set"),
            torchops.index_add(target, 0, index, src, alpha=2),
            torchops.index_reduce(target, 0, index, src, "amax", include_self=False),
            torchops.index_put(target, [index], src, accumulate=True),
        )


class Reductions(torch.nn.Module):
    def forward(self, src, index):
        names = ["sum", "nansum", "mean", "prod", "amax", "amin", "var", "std", "norm", "logsumexp"]
        return (
            *(torchops.reduce_axis(src, 0, name) for name in names),
            torchops.reduce_axis(src > 0, [], "any", True),
            *torchops.argreduce(src, 1, "min"),
            torchops.cumsum(src, 0),
        )


class Groupings(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.by_source = Grouping(EDGES[1], 4)

    def forward(self, src, index):
        by_target, nodes, sources = Grouping(index, 4), src[:4], self.by_source
        scores = by_target.dot(nodes, nodes, gather=sources)
        return (
            by_target.reduce(nodes, gather=sources, weights=by_target.softmax(scores)),
            *(by_target.reduce(src, name) for name in ("mean", "prod", "amin")),
            by_target.additive_score(nodes, nodes, src[5], gather=sources),
        )


class TorchScatter(torch.nn.Module):
    def forward(self, src, index):
        indptr = torch.stack([index[0] + 1, index[1], index[1], index[1] + 3])
        return (
            torch_scatter.scatter_sum(src, index, 0, dim_size=4),
            torch_scatter.scatter_sum(src, index, 0, out=src[:4].clone()),
            torch_scatter.scatter_mean(src, index, 0, dim_size=4),
            *torch_scatter.scatter_max(src, index, 0, dim_size=4),
            torch_scatter.scatter_softmax(src, index, 0, dim_size=4),
            torch_scatter.segment_coo(src, index.sort().values, dim_size=4, reduce="min"),
            torch_scatter.segment_csr(src, indptr, reduce="mean"),
            *torch_scatter.segment_max_csr(src, indptr),
        )


class SizedByTheIndex(torch.nn.Module):
    def forward(self, src, index):
        return torch_scatter.scatter_sum(src, index), torch_scatter.scatter_max(src, index)[0]


def exported(model, inputs, path, dynamo):
    torch.onnx.export(model.eval(), inputs, path, dynamo=dynamo, opset_version=18, verbose=False)
    assert {node.domain for node in onnx.load(path).graph.node} == {""}
    session = onnxruntime.InferenceSession(path)
    names = [given.name for given in session.get_inputs()]
    return lambda *given: session.run(None, dict(zip(names, map(numpy.array, given), strict=False)))


@pytest.mark.slow
@pytest.mark.parametrize("dynamo", [True, False])
@pytest.mark.parametrize("model", [Scatters, Reductions, Groupings, TorchScatter])
def test_onnx_runtime_gives_our_results(model, dynamo, tmp_path):
    run = exported(model(), (torch.randn(6, 3), EDGES[0]), tmp_path / "model.onnx", dynamo)
    inputs = torch.randn(6, 3), torch.tensor([0, 1, 3, 3, 0, 1])
    results = [torch.from_numpy(result) for result in run(*inputs)]
    torch.testing.assert_close(results, list(model()(*inputs)))


@pytest.mark.slow
def test_the_index_may_set_the_size(tmp_path):
    inputs = torch.tensor([1.0, 2, 4]), torch.tensor([0, 0, 1])
    run = exported(SizedByTheIndex(), inputs, tmp_path / "model.onnx", dynamo=True)
    assert [result.tolist() for result in run(*inputs)] == [[3, 4], [2, 4]]
    wider = run(inputs[0], torch.tensor([2, 0, 2]))
    assert [result.tolist() for result in wider] == [[2, 0, 5], [2, 0, 4]]


def every_wrapper(src, index):
    target, full = src[:4] * 2, index.unsqueeze(1).expand_as(src)
    return [
        torchops.scatter_add(target, 0, full, src),
        torchops.det_scatter(target, 0, full, src, "mean", include_self=False),
        torchops.index_add(target, 0, index, src, alpha=0.5),
        torchops.index_add(target, 0, index, src, out=torch.empty_like(target)),
        torchops.index_reduce(target, 0, index, src, "amin"),
        torchops.index_put(target, [index], src, True),
        torchops.reduce_axis(src, 0),
        torchops.reduce_axis(src, [0, 1], "mean", dtype=torch.float64),
        torchops.reduce_axis(src, 1, "var", correction=0),
        torchops.argreduce(src, 1).indices,
        torchops.cumsum(src, 0),
        torchops.randperm(1, device=src.device),
    ]


@needs_torchscript
def test_the_wrappers_compile_under_torchscript(device):
    inputs = torch.randn(6, 3, device=device), EDGES[0].to(device)
    for pair in zip(torch.jit.script(every_wrapper)(*inputs), every_wrapper(*inputs), strict=True):
        assert_same_bytes(*pair)
    assert_same_bytes(
        torch.jit.script(torchops.cumsum)(inputs[0], 1), torchops.cumsum(inputs[0], 1)
    )


def test_the_replacement_has_the_submodules_of_torch_scatter():
    with torchops.patch(torch_scatter=True):
        from torch_scatter.composite.logsumexp import scatter_logsumexp
        from torch_scatter.composite.softmax import scatter_softmax
        from torch_scatter.composite.std import scatter_std
        from torch_scatter.segment_csr import gather_csr
        from torch_scatter.utils import broadcast
    for function in (scatter_logsumexp, scatter_softmax, scatter_std, gather_csr):
        assert function is getattr(torch_scatter, function.__name__)
    assert broadcast is torch_scatter.utils.broadcast
