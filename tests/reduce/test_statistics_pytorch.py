"""var, std, norm and logsumexp with autograd, the transforms, torch.compile and CUDA graphs."""

from functools import partial

import pytest
import torch
from derivative_checks import check_derivatives, leaves
from exact import assert_same_bytes
from statistics_reference import STATISTICS, tied_norms

import torchops

BY_PYTORCH = {
    "var": torch.var,
    "std": torch.std,
    "norm": torch.linalg.vector_norm,
    "logsumexp": torch.logsumexp,
}
each_statistic = pytest.mark.parametrize("reduce", STATISTICS)


@pytest.mark.parametrize(
    ("dtype", "arguments", "error", "message"),
    [
        (torch.int64, {"reduce": "var"}, RuntimeError, "var needs a floating point input"),
        (torch.float32, {"reduce": "norm", "dtype": torch.int32}, RuntimeError, "point dtype"),
        (torch.complex64, {"reduce": "std"}, NotImplementedError, "complex"),
        (torch.float32, {"reduce": "norm", "correction": 0}, RuntimeError, "for var and std"),
        (torch.float32, {"reduce": "var", "correction": torch.nan}, RuntimeError, "real number"),
        (torch.float32, {"reduce": "var", "correction": 1j}, RuntimeError, "real number"),
        (torch.float32, {"reduce": "norm of order 1"}, RuntimeError, "reduce must be"),
    ],
)
def test_bad_arguments_are_named(device, dtype, arguments, error, message):
    for place in (device, "meta"):
        with pytest.raises(error, match=message):
            torchops.reduce_axis(torch.ones(3, dtype=dtype, device=place), 0, **arguments)


@each_statistic
def test_first_and_second_derivatives(device, reduce):
    options = {"correction": 0.5} if reduce in ("var", "std") else {}
    for dim, keepdim in [([0, 2], False), (1, True)]:
        function = partial(torchops.reduce_axis, dim=dim, reduce=reduce, keepdim=keepdim, **options)
        check_derivatives(function, leaves(device, (2, 3, 2)))


def test_derivatives_of_a_complex_norm(device):
    function = partial(torchops.reduce_axis, dim=1, reduce="norm")
    check_derivatives(function, leaves(device, (2, 3), dtype=torch.complex128))


@each_statistic
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_gradients_are_pytorchs_also_where_a_root_is_zero(device, reduce, dtype):
    x = torch.randn(3, 8, device=device).to(dtype).index_fill(0, torch.tensor(1, device=device), 0)
    wide = x.double().requires_grad_()
    (ours,) = torch.autograd.grad(torchops.reduce_axis(x.requires_grad_(), 1, reduce).sum(), x)
    (theirs,) = torch.autograd.grad(BY_PYTORCH[reduce](wide, dim=1).sum(), wide)
    torch.testing.assert_close(ours, theirs.to(dtype))


@each_statistic
@pytest.mark.filterwarnings("error")
def test_vmap(device, reduce):
    x = torch.randn(4, 5, 6, device=device)
    options = {"correction": 2} if reduce in ("var", "std") else {}
    batched = torch.vmap(lambda row: torchops.reduce_axis(row, 0, reduce, **options), in_dims=2)
    assert_same_bytes(batched(x), torchops.reduce_axis(x, 0, reduce, **options).T)


@pytest.mark.slow
@each_statistic
def test_opcheck(device, reduce):
    x = torch.randn(3, 4, device=device, requires_grad=True)
    options = {"correction": 0} if reduce == "var" else {}
    torch.library.opcheck(torch.ops.detops.reduce_axis.default, (x, [1], reduce), options)


def all_statistics(x, dim):
    return torch.stack([torchops.reduce_axis(x, dim, reduce) for reduce in STATISTICS])


@pytest.mark.slow
def test_one_compiled_graph_serves_every_size(device):
    compiled = torch.compile(all_statistics, backend="aot_eager", fullgraph=True, dynamic=True)
    for number, shape in enumerate([(5, 9), (7, 30)]):
        x = torch.randn(shape, device=device, requires_grad=True)
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            results = [compiled(x, 1), all_statistics(x, 1)]
        assert_same_bytes(*results)
        torch.testing.assert_close(*(torch.autograd.grad(r.sum(), x) for r in results))


def test_explain_counts_the_search_for_the_maxima(device):
    x = torch.ones(8, 64, device=device)
    plans = [torchops.explain("reduce_axis", x, 0, reduce) for reduce in STATISTICS]
    assert [plan.launches for plan in plans] == [1, 1, 1, 2]
    assert {plan.strategy for plan in plans} == {"columns"}


@pytest.mark.cuda
@pytest.mark.parametrize(("shape", "dim"), [((1, 1 << 20), 1), ((4, 5000), 1), ((4, 5000), 0)])
def test_cuda_graphs_replay_on_new_data(shape, dim):
    x = torch.randn(shape, device="cuda")
    all_statistics(x, dim)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = all_statistics(x, dim)
    for data in (tied_norms(*shape, torch.float32), torch.randn(shape)):
        x.copy_(data)
        graph.replay()
        assert_same_bytes(results, all_statistics(data, dim))
