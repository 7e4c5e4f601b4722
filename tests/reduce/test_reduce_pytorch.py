"""How reduce_axis and argreduce fit into PyTorch: shapes, errors, gradients and tracing."""

import math

import pytest
import torch
from exact import COMPLEX, FLOATS, INTEGERS, assert_same_bytes, make_data
from reduce_reference import ARGREDUCE, REDUCE_AXIS, run, unprovable
from torch.func import grad, jacfwd, jacrev, vmap

import torchops

EVERY_REDUCE = [*REDUCE_AXIS, *ARGREDUCE]
DIFFERENTIABLE = [name for name in EVERY_REDUCE if name not in ("any", "all")]


def by_pytorch(x, dim, reduce, **options):
    result = getattr(torch, reduce)(x, dim, **options)
    return tuple(result) if reduce in ARGREDUCE else (result,)


@pytest.mark.parametrize("reduce", EVERY_REDUCE)
def test_shapes_types_and_errors_are_pytorchs(device, reduce):
    for dtype in [*FLOATS, *COMPLEX, *INTEGERS, torch.bool]:
        if dtype.is_complex and reduce == "nansum":
            continue  # PyTorch has it on the GPU alone.
        for shape, dim in [((), 0), ((), -1), ((2, 0, 3), 0), ((2, 0, 3), 1), ((4, 2, 1), -2)]:
            x = torch.ones(shape, dtype=dtype)
            for keepdim in (False, True):
                try:
                    expected = by_pytorch(x, dim, reduce, keepdim=keepdim)
                except (IndexError, RuntimeError, TypeError) as error:
                    # For a dtype that it refuses, PyTorch's exception changes with its version.
                    with pytest.raises(
                        (IndexError, RuntimeError)
                        if dtype in COMPLEX
                        else IndexError
                        if isinstance(error, IndexError)
                        else RuntimeError
                    ):
                        run(x.to(device), dim, reduce, keepdim=keepdim)
                    continue
                if dtype.is_complex and reduce in ["amax", "amin", *ARGREDUCE]:
                    continue  # PyTorch lets an empty one pass.
                results = run(x.to(device), dim, reduce, keepdim=keepdim)
                for result, wanted in zip(results, expected, strict=True):
                    torch.testing.assert_close(result.cpu(), wanted, rtol=0, atol=0, equal_nan=True)
                    assert result.is_contiguous()


def test_no_dims_means_all(device):
    x = torch.ones(2, 3, device=device)
    assert torchops.reduce_axis(x, []).tolist() == 6
    assert torchops.reduce_axis(x, (), keepdim=True).tolist() == [[6]]
    assert torchops.reduce_axis(x, [], "any").tolist() is True


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: torchops.reduce_axis(x, [1, -1]), RuntimeError, "dim 1 appears multiple times"),
        (lambda x: torchops.reduce_axis(x, [0, 2]), IndexError, r"\[-2, 1\], but got 2"),
        (lambda x: torchops.argreduce(x, -3), IndexError, r"\[-2, 1\], but got -3"),
        (lambda x: torchops.reduce_axis(x, 0, "max"), RuntimeError, "reduce must be .* got 'max'"),
        (lambda x: torchops.argreduce(x, 0, "amax"), RuntimeError, "max or min, but got 'amax'"),
        (lambda x: torchops.reduce_axis(x.long(), 0, "mean"), RuntimeError, "mean needs .* Long"),
        (lambda x: torchops.reduce_axis(x, 0, "mean", dtype=torch.int), RuntimeError, "got Int"),
        (lambda x: torchops.reduce_axis(x, 0, "amax", dtype=x.dtype), RuntimeError, "not for amax"),
        (lambda x: torchops.argreduce(x[:, :0], 1), IndexError, "dim 1 to have non-zero size"),
        (lambda x: torchops.reduce_axis(x[:0], [], "amin"), RuntimeError, "dim to be specified"),
        (lambda x: torchops.argreduce(x.cfloat(), 0), RuntimeError, "does not support complex"),
        (lambda x: torchops.reduce_axis(x.to(torch.float8_e5m2), 0), NotImplementedError, "Float8"),
    ],
)
def test_bad_arguments_are_named(device, call, error, message):
    for where in (device, "meta"):
        with pytest.raises(error, match=message):
            call(torch.ones(2, 3, device=where))


def test_unusual_arguments_take_the_operators_own_way(device):
    class Marked(torch.Tensor):
        pass

    x = torch.tensor([[2.0, 9, 9]], device=device)
    for tensor, dim, keepdim in ((x.as_subclass(Marked), 1, False), (x, torch.tensor(1), 0)):
        total = torchops.reduce_axis(tensor, [dim], "sum", keepdim, dtype=torch.float64)
        best = torchops.argreduce(tensor, dim, "max", keepdim)
        assert (total.item(), best.values.item(), best.indices.item()) == (20, 9, 1)
        assert (type(total), type(best.values)) == (type(tensor), type(tensor))
    with pytest.raises(RuntimeError, match="dim"):
        torchops.reduce_axis(x, [0.5])


def test_dims_from_numpy():
    np = pytest.importorskip("numpy")
    x = torch.tensor([[2.0, 9, 9]])
    for dims in (np.int64(1), (np.int32(1),), range(2)):
        assert torchops.reduce_axis(x, dims).item() == 20
    assert torchops.argreduce(x, np.int64(1)).indices.item() == 1


def test_float8_is_read_where_pytorch_reads_it(device):
    x = torch.tensor([[448, 2**-9], [0, 0]], device=device).to(torch.float8_e4m3fn)
    assert torchops.reduce_axis(x, 1, dtype=torch.float32).tolist() == [448 + 2**-9, 0]
    assert torchops.reduce_axis(x, 1, "any").tolist() == [True, False]


def test_lazy_conjugates_and_negations(device):
    x = torch.tensor([1 + 2j, 3 + 4j], device=device).conj()
    assert torchops.reduce_axis(x, 0).item() == 4 - 6j
    assert torchops.argreduce(x.imag, 0).values.item() == -2


@pytest.mark.parametrize("reduce", DIFFERENTIABLE)
def test_first_and_second_derivatives(device, reduce):
    dtypes = [torch.float64] + [torch.complex128] * (reduce in ("sum", "mean", "prod"))
    several = [] if reduce in ARGREDUCE else [((2, 2, 2), [0, 2], False), ((2, 2), [], False)]
    for dtype in dtypes:
        for shape, dim, keepdim in [
            ((2, 3), 0, False),
            ((2, 3), -1, True),
            ((), 0, True),
            *several,
        ]:
            x = torch.randn(shape, dtype=dtype, device=device, requires_grad=True)

            def call(x, dim=dim, keepdim=keepdim):
                return run(x, dim, reduce, keepdim=keepdim)[0]

            assert torch.autograd.gradcheck(call, x, check_forward_ad=True, fast_mode=True)
            assert torch.autograd.gradgradcheck(call, x, check_fwd_over_rev=True, fast_mode=True)


def test_derivatives_of_a_product_with_zeros(device):
    x = torch.tensor([[0, 6, 2], [0, 0, 5], [0, 0, 0]], dtype=torch.float64, device=device)
    x.requires_grad_()
    assert torch.autograd.gradcheck(lambda x: run(x, 1, "prod"), x, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(lambda x: run(x, 1, "prod"), x)


@pytest.mark.parametrize("reduce", ["nansum", "amax", "amin", *ARGREDUCE])
def test_ties_and_nans_get_pytorchs_gradient(device, reduce):
    x = torch.tensor([[6, 1, 6, 1], [0.0, -0.0, 0, 0], [2, math.nan, 3, math.nan]], device=device)
    ours, theirs = (grad(lambda x, f=f: f(x, 1, reduce)[0].sum())(x) for f in (run, by_pytorch))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True)


def test_the_gradient_of_a_mean_is_rounded_once(device):
    x = torch.zeros(1000, 49, device=device, requires_grad=True)
    upstream = torch.randn(1000)
    torchops.reduce_axis(x, 1, "mean").backward(upstream.to(device))
    assert_same_bytes(x.grad[:, 7], (upstream.double() / 49).float())


def test_gradients_have_the_inputs_type(device):
    x = torch.ones(2, 3, dtype=torch.bfloat16, device=device, requires_grad=True)
    torchops.reduce_axis(x, [], dtype=torch.float32).backward()
    torchops.reduce_axis(x, [], dtype=torch.complex64).real.backward()
    assert_same_bytes(x.grad, torch.full_like(x, 2))
    assert not torchops.reduce_axis(x, 0, dtype=torch.int64).requires_grad
    assert not torchops.reduce_axis(x, 0, "any").requires_grad
    assert not torchops.argreduce(x, 0).indices.requires_grad


def test_a_tangent_is_an_exact_sum(device):
    terms = torch.tensor([1e8, 1, -1e8], device=device)
    assert torch.func.jvp(lambda x: torchops.reduce_axis(x, 0), (terms,), (terms,))[1] == 1


@pytest.mark.parametrize("reduce", EVERY_REDUCE)
@pytest.mark.filterwarnings("error")
def test_vmap(device, reduce):
    several = [] if reduce in ARGREDUCE else [((3, 4, 5), [], False)]
    for shape, dim, keepdim in [
        ((3, 4, 5), -1, False),
        ((3, 4), 0, True),
        ((3,), 0, True),
        *several,
    ]:
        x = torch.randn(shape, device=device)

        def call(x, dim=dim, keepdim=keepdim):
            return run(x, dim, reduce, keepdim=keepdim)

        looped = zip(*map(call, x.unbind(-1)), strict=True)
        for result, parts in zip(vmap(call, in_dims=-1)(x), looped, strict=True):
            assert_same_bytes(result, torch.stack(parts))


@pytest.mark.parametrize("reduce", DIFFERENTIABLE)
def test_jacobians(device, reduce):
    x = torch.randn(2, 3, dtype=torch.float64, device=device)
    expected = jacrev(lambda x: by_pytorch(x, 1, reduce)[0])(x)
    for jacobian in (jacrev, jacfwd):
        torch.testing.assert_close(jacobian(lambda x: run(x, 1, reduce)[0])(x), expected)


@pytest.mark.slow
@pytest.mark.parametrize("reduce", ["sum", "mean", "prod", "amax", "any", "min"])
def test_opcheck(device, reduce):
    x = torch.randn(3, 4, 5, device=device, requires_grad=True)
    if reduce in ARGREDUCE:
        torch.library.opcheck(torch.ops.detops.argreduce.default, (x, 1, reduce))
    else:
        torch.library.opcheck(torch.ops.detops.reduce_axis.default, (x, [0, 2], reduce))


@pytest.mark.slow
def test_compiled_calls_give_the_same_bytes(device):
    backend = "inductor" if device == "cuda" else "aot_eager"  # Compiling C++ takes far longer.

    def call(x):
        return torchops.reduce_axis(x, 0, "mean"), torchops.argreduce(x, 1).values

    compiled = torch.compile(call, backend=backend, fullgraph=True, dynamic=True)
    for shape in ((50, 7), (9, 30)):
        x = make_data(shape, torch.float32, "cancelling").to(device).requires_grad_()
        upstream = [torch.randn(size, device=device) for size in reversed(shape)]
        results = [(*ys, *torch.autograd.grad(ys, x, upstream)) for ys in (compiled(x), call(x))]
        for result, wanted in zip(*results, strict=True):
            assert_same_bytes(result, wanted)


@pytest.mark.cuda
def test_cuda_graphs_replay_on_new_data():
    x = torch.zeros(2, 300_001, device="cuda")

    def call():
        return *run(x, 1, "sum"), *run(x, 0, "mean"), *run(x, 1, "max"), *run(x, 1, "prod")

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = call()
    for data in (
        unprovable(*x.shape, x.dtype),
        torch.randn(x.shape),
        unprovable(*x.shape, x.dtype),
    ):
        x.copy_(data)
        graph.replay()
        for result, wanted in zip(captured, call(), strict=True):
            assert_same_bytes(result, wanted)


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int64], ids=str)
def test_views_and_casts_are_read_in_place(dtype):
    x = torch.ones(2000, 2001, dtype=torch.bfloat16, device="cuda")[1:, 1::2].T
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    assert torchops.reduce_axis(x, [], dtype=dtype).item() == x.numel()
    assert torch.cuda.max_memory_allocated() - before < x.nbytes // 20
