"""The scatters under PyTorch's transforms, compiler, streams and graphs."""

import itertools

import pytest
import torch
from derivative_checks import assert_same_results_and_gradients
from exact import assert_same_bytes, make_data, raises_index_error
from scatter_reference import REDUCES, make_index, routes
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode

import torchops
from torchops._routing import force_strategy

detops = torch.ops.detops


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def inputs_of(device, length=7, width=3, slots=4, requires_grad=True):
    target, src = (
        torch.randn(rows, width, device=device, requires_grad=requires_grad)
        for rows in (slots, length)
    )
    return target, make_index((length, 1), slots).to(device), src


@pytest.mark.parametrize(
    ("name", "more"),
    [
        ("scatter_add", ()),
        ("scatter_add_", ()),
        ("det_scatter", ("mean",)),
        ("det_scatter_", ("amax",)),
    ],
)
def test_opcheck(device, name, more):
    target, index, src = inputs_of(device)
    target = target.detach() if name.endswith("_") else target
    torch.library.opcheck(
        getattr(detops, name).default, (target, 0, index.expand(-1, 3), src, *more)
    )


def test_opcheck_of_the_internal_operators(device):
    target, index, src = inputs_of(device)
    torch.library.opcheck(detops._take.default, (target, 0, index.expand(-1, 3), "take"))
    torch.library.opcheck(detops._rescale.default, (src, index + 1, 1.0))


def test_fake_tensors_get_the_real_metadata(device):
    target, index, src = inputs_of(device)
    arguments = (target.T, 1, index.T.expand(3, -1), src.T)
    real = torchops.scatter_add(*arguments)
    with FakeTensorMode() as mode:
        fake = torchops.scatter_add(
            *(mode.from_tensor(x) if torch.is_tensor(x) else x for x in arguments)
        )
    for attribute in ("shape", "dtype", "device", "requires_grad"):
        assert getattr(fake, attribute) == getattr(real, attribute)
    assert fake.stride() == real.stride()


@pytest.mark.parametrize("reduce", REDUCES)
@pytest.mark.slow
def test_one_compiled_graph_serves_every_size(device, reduce):
    def function(target, index, src):
        index = index.expand(-1, src.shape[1])
        return torchops.det_scatter(target, 0, index, src, reduce, include_self=reduce == "prod")

    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(function, backend=counter, fullgraph=True, dynamic=True)
    for sizes in [(7, 3, 4), (20, 5, 9)]:
        assert_same_results_and_gradients(compiled, function, inputs_of(device, *sizes))
    assert counter.frame_count == 1


def in_place_on_views(target, index, src):
    base = torch.cat([target, target])
    detops.scatter_add_(base[::2], 0, index.expand(src.shape), src)
    detops.det_scatter_(base.T[1:], 1, index.T.expand(2, -1), src.T, "mean")
    return base


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.unsanitized("initcheck", reason="PyTorch copies unwritten memory here")
def test_compiled_in_place_calls_on_views(device, backend):
    compiled = torch.compile(in_place_on_views, backend=backend, fullgraph=True, dynamic=True)
    assert_same_results_and_gradients(compiled, in_place_on_views, inputs_of(device))


def test_a_compiled_call_mutates_its_input(device):
    target, index, src = inputs_of(device, requires_grad=False)
    index = index.expand(src.shape)
    expected = torchops.scatter_add(target, 0, index, src)
    compiled = torch.compile(
        lambda x: detops.scatter_add_(x, 0, index, src), backend="aot_eager", fullgraph=True
    )
    assert compiled(target) is target
    assert_same_bytes(target, expected)


def test_functionalize(device):
    inputs = inputs_of(device, requires_grad=False)
    functional = torch.func.functionalize(in_place_on_views)
    assert_same_bytes(functional(*inputs), in_place_on_views(*inputs))


def test_compiled_autograd(device):
    target, index, src = inputs_of(device)

    def gradient():
        scaled = torchops.index_add(target, 0, index[:, 0], src, alpha=-0.3)
        result = torchops.det_scatter(scaled, 0, index.expand(src.shape), src, "amax")
        return torch.autograd.grad(result.sum(), src)[0]

    expected = gradient()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
        assert_same_bytes(gradient(), expected)


@pytest.mark.filterwarnings("error:There is a performance drop")
@pytest.mark.parametrize("reduce", ["sum", "prod"])
def test_vmap_with_any_arguments_batched(device, reduce):
    samples = [inputs_of(device, requires_grad=False) for _ in range(3)]

    def functional(target, index, src):
        return torchops.det_scatter(target, -2, index.expand(src.shape), src, reduce)

    def in_place(target, index, src):
        return detops.det_scatter_(target.clone(), -2, index.expand(src.shape), src, reduce)

    for in_dims in itertools.product([0, 2, None], repeat=3):
        if in_dims == (None,) * 3:
            continue
        calls = [
            [samples[0 if d is None else i][k] for k, d in enumerate(in_dims)] for i in range(3)
        ]
        expected = torch.stack([functional(*call) for call in calls])
        batched = [
            calls[0][k] if d is None else torch.stack([call[k] for call in calls], d)
            for k, d in enumerate(in_dims)
        ]
        assert_same_bytes(torch.vmap(functional, in_dims)(*batched), expected)
        if in_dims[0] is None:
            with pytest.raises(RuntimeError, match="self must be batched"):
                torch.vmap(in_place, in_dims)(*batched)
        else:
            assert_same_bytes(torch.vmap(in_place, in_dims)(*batched), expected)


def test_nested_vmap_and_scalars(device):
    targets, sources = torch.randn(2, device=device), torch.randn(3, device=device)
    index = torch.tensor(0, device=device)
    inner = torch.vmap(lambda x, src: torchops.scatter_add(x, 0, index, src), (None, 0))
    assert_same_bytes(torch.vmap(inner, (0, None))(targets, sources), targets[:, None] + sources)


@pytest.mark.filterwarnings("error:There is a performance drop")
@pytest.mark.parametrize("reduce", REDUCES)
def test_jacobians_and_hessians_of_torch_func(device, reduce):
    target, index, src = inputs_of(device, requires_grad=False)

    def function(src):
        return torchops.det_scatter(target.double(), 0, index.expand(src.shape), src, reduce) ** 2

    src = src.double()
    expected = torch.autograd.functional.jacobian(function, src)
    torch.testing.assert_close(torch.func.jacrev(function)(src), expected)
    torch.testing.assert_close(torch.func.jacfwd(function)(src), expected)
    torch.testing.assert_close(
        torch.func.hessian(lambda x: function(x).sum())(src),
        torch.autograd.functional.hessian(lambda x: function(x).sum(), src),
    )


def test_torch_function_sees_the_operator():
    seen = []

    class Watched(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            seen.append(func)
            return super().__torch_function__(func, types, args, kwargs)

    class Watching(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    target, index, src = inputs_of("cpu")
    assert type(torchops.scatter_add(target, 0, index, src.as_subclass(Watched))) is Watched
    with Watching():
        result = torchops.det_scatter(target, 0, index, src, "mean", include_self=False)
    assert seen == [detops.scatter_add.default, detops.det_scatter.default]
    assert_same_bytes(
        result, torchops.det_scatter(target, 0, index, src, "mean", include_self=False)
    )


def test_export_with_a_dynamic_length():
    class Model(torch.nn.Module):
        def forward(self, target, index, src):
            return torchops.index_add(in_place_on_views(target, index, src), 0, index[:, 0], src)

    length = {0: torch.export.Dim.DYNAMIC}
    example, other = (inputs_of("cpu", n, requires_grad=False) for n in (7, 12))
    exported = torch.export.export(Model(), example, dynamic_shapes=(None, length, length))
    assert_same_bytes(exported.module()(*other), Model()(*other))


def test_a_compiled_length_may_depend_on_the_data():
    def function(target, index, src):
        kept = (index[:, 0] > 0).nonzero()[:, 0]
        return torchops.index_reduce(target, 0, index[kept, 0], src[kept], "amax")

    compiled = torch.compile(function, backend="aot_eager", fullgraph=True)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert_same_results_and_gradients(compiled, function, inputs_of("cpu"))


def test_inference_mode(device):
    with torch.inference_mode():
        target, index, src = inputs_of(device, requires_grad=False)
        expected = torchops.scatter_add(target, 0, index.expand(src.shape), src)
        assert_same_bytes(detops.scatter_add_(target, 0, index.expand(src.shape), src), expected)


@pytest.mark.cuda
def test_autocast_promotes_as_for_pytorchs_operators():
    target, src = torch.ones(3, device="cuda"), torch.ones(3, dtype=torch.half, device="cuda")
    index = torch.arange(3, device="cuda")
    with torch.autocast("cuda"):
        for ours, stock, arguments in [
            (torchops.scatter_add, torch.scatter_add, (target, 0, index, src)),
            (torchops.scatter_add, torch.scatter_add, (src, 0, index, src)),
            (torchops.index_put, torch.index_put, (target, (index,), src)),
        ]:
            assert_same_bytes(ours(*arguments), stock(*arguments))


@routes(reduces=["sum", "amax"], devices=["cuda"])
def test_graph_replays_see_new_data_and_bad_indices(device, strategy, dtype, reduce):
    target, index, src = inputs_of(device, 40_001, 2, 300, requires_grad=False)
    arguments = (target, 0, index.expand(src.shape), src, reduce)
    graph = torch.cuda.CUDAGraph()
    with force_strategy(strategy), torch.cuda.graph(graph):
        result = torchops.det_scatter(*arguments)
    for kind in ("normal", "cancelling", "normal"):
        src.copy_(make_data(src.shape, dtype, kind))
        index.copy_(make_index(index.shape, 300, "skewed"))
        graph.replay()
        on_cpu = (x.cpu() if torch.is_tensor(x) else x for x in arguments)
        assert_same_bytes(result, torchops.det_scatter(*on_cpu))
        index[5] = 300
        with raises_index_error("index 300 at position 5"):
            graph.replay()


@pytest.mark.cuda
@pytest.mark.parametrize("reduce", REDUCES)
def test_neither_pass_waits_for_the_gpu(reduce):
    target, index, src = inputs_of("cuda")
    graph = torch.cuda.CUDAGraph()

    def gradients():
        leaves = [tensor.detach().requires_grad_() for tensor in (target, src)]
        result = torchops.det_scatter(leaves[0], 0, index.expand(src.shape), leaves[1], reduce)
        return torch.cat(torch.autograd.grad(result, leaves, result.detach()))

    expected = gradients()
    with torch.cuda.graph(graph):
        captured = gradients()
    graph.replay()
    assert_same_bytes(captured, expected)


@routes(devices=["cuda"])
def test_calls_follow_the_current_stream(device, strategy, dtype, reduce):
    target, index, src = inputs_of(device, 40_001, 2, 300, requires_grad=False)
    index = index.expand(src.shape)
    expected = torchops.scatter_add(target, 0, index, src)
    late = [torch.zeros_like(src) for _ in range(2)]
    torch.cuda.synchronize()
    results = []
    for copy in late:
        with torch.cuda.stream(torch.cuda.Stream()), force_strategy(strategy):
            torch.cuda._sleep(5_000_000)
            results.append(torchops.scatter_add(target, 0, index, copy.copy_(src)))
    torch.cuda.synchronize()
    for result in results:
        assert_same_bytes(result, expected)


@pytest.mark.cuda
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_device_other_than_the_current_one():
    target, index, src = inputs_of("cpu")
    expected = torchops.scatter_add(target, 0, index, src)
    result = torchops.scatter_add(target.to("cuda:1"), 0, index.to("cuda:1"), src.to("cuda:1"))
    assert (result.device.index, torch.cuda.current_device()) == (1, 0)
    assert_same_bytes(result, expected)
