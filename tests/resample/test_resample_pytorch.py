"""The image operators under the patch work with the rest of PyTorch as they did without it."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from exact import assert_same_bytes
from image_operators import CASES, channels_last, output_of
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

import torchops

aten = torch.ops.aten

ONE_OF_EACH = {case.backward: case for case in CASES.values()}


def inputs(case, device, dtype=torch.float32, batch=(2, 3)):
    x = torch.randn(*batch, *case.size, device=device, dtype=dtype)
    return x, torch.randn_like(output_of(case, x))


def gradient(case, x, grad):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(output_of(case, x), x, grad)[0]


class BackwardCall(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if "backward" in op.name():
            self.op, self.args = op, args
        return op(*args, **(kwargs or {}))


def backward_call(case, x, grad):
    with BackwardCall() as call:
        gradient(case, x, grad)
    return call.op, call.args


@pytest.mark.parametrize("name", CASES)
@pytest.mark.unsanitized("initcheck", reason="PyTorch copies unwritten memory here")
def test_values_and_layouts_are_pytorchs(name, device):
    case = CASES[name]
    x, grad = inputs(case, device, torch.float64)
    for x_layout, grad_layout in itertools.product([torch.clone, channels_last], repeat=2):
        expected = gradient(case, x_layout(x), grad_layout(grad))
        with torchops.patch() as patch:
            result = gradient(case, x_layout(x), grad_layout(grad))
        assert patch.served[case.backward] == 1
        torch.testing.assert_close(result, expected)
        assert result.is_contiguous() == expected.is_contiguous()


# PyTorch cannot compile the one that is left out.
@pytest.mark.parametrize("name", sorted(set(ONE_OF_EACH) - {"fractional_max_pool3d_backward"}))
def test_fake_results_have_the_real_strides(name, device):
    x, grad = inputs(ONE_OF_EACH[name], device)
    for x_layout, grad_layout in itertools.product([torch.clone, channels_last], repeat=2):
        with torchops.patch(deterministic=True):
            op, args = backward_call(ONE_OF_EACH[name], x_layout(x), grad_layout(grad))
            real = op(*args)
            with FakeTensorMode() as mode:
                fake = op(*(mode.from_tensor(a) if torch.is_tensor(a) else a for a in args))
        assert (fake.shape, fake.dtype, fake.device) == (real.shape, real.dtype, real.device)
        assert torch._prims_common.check_significant_strides(fake, real, only_cuda=False)[0]


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_deterministic_mode_reaches_the_same_kernels(name, device):
    case = ONE_OF_EACH[name]
    x, grad = inputs(case, device)
    with torchops.patch():
        expected = gradient(case, x, grad)
    with torchops.patch(strict=True, deterministic=True) as patch:
        assert_same_bytes(gradient(case, x, grad), expected)
    assert patch.served[name] == 1


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_double_backward_and_vmap(name, device):
    case = ONE_OF_EACH[name]
    x, grad = inputs(case, device, torch.float64, (1, 1))
    with torchops.patch(deterministic=True):
        assert torch.autograd.gradgradcheck(
            lambda x: output_of(case, x), x.requires_grad_(), fast_mode=True
        )
        grads = torch.stack([grad, 3 * grad])
        batched = torch.autograd.grad(output_of(case, x), x, grads, is_grads_batched=True)[0]
        assert_same_bytes(batched[1], gradient(case, x, grads[1]))


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_without_a_batch_with_an_empty_one_and_into_out(name, device):
    case = ONE_OF_EACH[name]
    x, grad = inputs(case, device)
    with torchops.patch():
        expected = gradient(case, x, grad)
        if "upsample" not in name and "fractional" not in name:
            assert_same_bytes(gradient(case, x[1], grad[1]), expected[1])
        if "_aa" not in name:  # whose forward pass fails on CUDA
            assert gradient(case, x[:0], grad[:0]).shape == x[:0].shape
        op, args = backward_call(case, x, grad)
        out = x.new_empty(0)
        with torch.no_grad():
            op.overloadpacket(*args, **{"out" if "adaptive_avg" in name else "grad_input": out})
    assert_same_bytes(out, expected)


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_a_gradient_of_another_shape_or_type_is_refused(name, device):
    case = ONE_OF_EACH[name]
    op, (grad, *rest) = backward_call(case, *inputs(case, device))
    with torchops.patch():
        with pytest.raises(RuntimeError, match=rf"{name}\(\): expected grad_output of shape"):
            op(grad[:, 1:], *rest)
        if "upsample" not in name:
            with pytest.raises(RuntimeError, match="expected dtype float for grad_output"):
                op(grad.double(), *rest)


def test_a_bad_index_in_max_unpool(device):
    values, indices = torch.ones(1, 1, 1, device=device), torch.tensor([[[4]]], device=device)
    error = RuntimeError if device == "cpu" else IndexError
    with torchops.patch(), pytest.raises(error, match=r"max_unpool2d\(\): index 4 "):
        F.max_unpool2d(values, indices, 2)
        torchops.raise_pending_errors()


def test_complex_padding_goes_to_pytorch_even_when_strict(device):
    x = torch.ones(1, 2, dtype=torch.complex64, device=device, requires_grad=True)
    with torchops.patch(strict=True) as patch:
        out = F.pad(x, (1, 0), "replicate")
        out.backward(torch.ones_like(out))
    assert x.grad.tolist() == [[2, 1]]
    assert patch.passed == {"replication_pad1d_backward (ComplexFloat)": 1}


@pytest.mark.parametrize("name", ["bilinear x2", "reflect 2d", "adaptive average 2d", "max"])
def test_autocast(name, device):
    case = CASES[name]
    x = torch.randn(2, 3, *case.size, device=device, dtype=torch.bfloat16, requires_grad=True)
    with torchops.patch():
        with torch.autocast(device, torch.bfloat16):
            out = output_of(case, x)
        grad = torch.randn_like(out)
        out.backward(grad)
        assert_same_bytes(x.grad, gradient(case, x.to(out.dtype), grad).bfloat16())


@pytest.mark.cuda
def test_cuda_graphs():
    cases = [(case, *inputs(case, "cuda")) for case in ONE_OF_EACH.values()]
    calls = [backward_call(*each) for each in cases]
    graph = torch.cuda.CUDAGraph()
    with torchops.patch():
        with torch.cuda.graph(graph):
            results = [op(*args) for op, args in calls]
        for _, args in calls:
            args[0].normal_()
        graph.replay()
        for result, (op, args) in zip(results, calls, strict=True):
            assert_same_bytes(result, op(*args))


def check_compiled(cases, device, layout=torch.clone, **options):
    """Each case's compiled gradient has the bits of the eager one, in deterministic mode."""

    def model(*images):
        return [output_of(case, x) for case, x in zip(cases, images, strict=True)]

    pairs = [[layout(t) for t in inputs(case, device)] for case in cases]
    images, grads = [x.requires_grad_() for x, _ in pairs], [grad for _, grad in pairs]
    with torchops.patch(deterministic=True):
        outputs = torch.compile(model, **options)(*images)
        with torchops.patch() as patch:
            results = torch.autograd.grad(outputs, images, grads)
        for case, (x, grad), out, result in zip(cases, pairs, outputs, results, strict=True):
            torch.testing.assert_close(out, output_of(case, x))
            assert_same_bytes(result, gradient(case, x, grad))
            assert case.backward in patch.served


@pytest.mark.slow
def test_inductor_calls_the_kernels(device):
    names = ["bilinear by factors", "reflect 2d", "average"]
    if device == "cuda":  # These take long to compile for the CPU.
        names += ["bicubic up", "replicate 2d, cropped", "max", "adaptive average 2d"]
    check_compiled([CASES[name] for name in names], device, channels_last)


def test_resizing_with_symbolic_sizes(device):
    names = ["linear up", "antialiased bicubic"]
    check_compiled([CASES[name] for name in names], device, backend="aot_eager", dynamic=True)


def test_max_unpool_compiles_in_deterministic_mode(device):
    values = torch.tensor([[[1.0, 2, 3]]], device=device)
    indices = torch.tensor([[[5, 0, 5]]], device=device)
    with torchops.patch(deterministic=True):
        unpool = torch.compile(aten.max_unpool2d, backend="aot_eager", fullgraph=True)
        assert unpool(values, indices, (2, 3)).tolist() == [[[2, 0, 0], [0, 0, 3]]]


def test_unpatching_restores_pytorchs_decompositions():
    def state():
        decompositions = torch._decomp.decompositions
        return (
            dict(aten.upsample_bilinear2d.vec.py_kernels),
            dict(torch._subclasses.fake_impls.op_implementations_dict),
            decompositions._upsample_linear_vec,
            torch._prims_common.alert_not_deterministic,
        )

    before = state()
    with torchops.patch():
        assert all(ours != theirs for ours, theirs in zip(state(), before, strict=True))
    assert state() == before
