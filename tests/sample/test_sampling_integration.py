"""grid_sample under the patch, with PyTorch's other features and its own samples."""

import pytest
import torch
import torch.nn.functional as F
from exact import assert_same_bytes

import torchops
from torchops._tools.timing import run_with_scratch


def operands(device, dims=2, dtype=torch.float32):
    x = torch.randn(2, 6, *(3, 4, 5)[-dims:], device=device, dtype=dtype)
    grid = torch.rand(2, *(2, 9, 20)[-dims:], dims, device=device, dtype=dtype) * 2.4 - 1.2
    gradient = torch.randn(2, 6, *grid.shape[1:-1], device=device, dtype=dtype)
    return gradient, x.requires_grad_(), grid.requires_grad_()


def gradients(function, gradient, *inputs):
    return torch.autograd.grad(function(*inputs), inputs, gradient)


def aligned(x, grid):
    """On CUDA, PyTorch gives this call to cuDNN if it has two dims."""
    return F.grid_sample(x, grid, align_corners=True)


def assert_all_same_bytes(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        assert_same_bytes(ours, theirs)


@pytest.mark.cuda
def test_cudnn_is_served():
    arguments = operands("cuda")
    with torchops.patch() as patch:
        with_cudnn = gradients(aligned, *arguments)
        with torch.backends.cudnn.flags(enabled=False):
            assert_all_same_bytes(with_cudnn, gradients(aligned, *arguments))
    assert patch.served == {"cudnn_grid_sampler_backward": 1, "grid_sampler_2d_backward": 1}


def test_autocast(device):
    gradient, x, grid = operands(device)
    narrow = x.detach().bfloat16().requires_grad_()
    with torchops.patch():
        with torch.autocast(device, torch.bfloat16):
            out = aligned(narrow, grid)
        expected = gradients(aligned, gradient, narrow.float(), grid)
        actual = torch.autograd.grad(out, (narrow, grid), gradient)
    assert_all_same_bytes(actual, (expected[0].bfloat16(), expected[1]))


def test_gradients_for_each_sample(device):
    gradient, x, grid = operands(device)
    each = torch.func.vmap(torch.func.grad(lambda x, p, g: (aligned(x[None], p[None]) * g).sum()))
    with torchops.patch():
        assert_same_bytes(each(x, grid, gradient), gradients(aligned, gradient, x, grid)[0])


@pytest.mark.parametrize("dims", [2, 3])
def test_double_backward_where_pytorch_has_it(device, dims):
    gradient, x, grid = operands(device, dims, torch.float64)

    def second_derivatives():
        first = torch.autograd.grad(aligned(x, grid), (x, grid), gradient, create_graph=True)
        return torch.autograd.grad(sum(part.square().sum() for part in first), (x, grid))

    try:
        expected = second_derivatives()
    except RuntimeError as error:
        assert "not implemented" in str(error)
        with torchops.patch(), pytest.raises(RuntimeError, match="not implemented"):
            second_derivatives()
    else:
        with torchops.patch():
            torch.testing.assert_close(second_derivatives(), expected)


@pytest.mark.slow
def test_compiled(device):
    """The forward pass too must stay PyTorch's kernel, whose pixels the backward pass follows."""

    def both(x, grid, volume, points):
        return F.grid_sample(x, grid, "bicubic", "border", False), aligned(volume, points)

    plane, volume = operands(device), operands(device, dims=3)
    x = plane[1].detach().to(memory_format=torch.channels_last).requires_grad_()
    inputs, gradient = (x, plane[2], *volume[1:]), (plane[0], volume[0])
    compiled = torch.compile(both, fullgraph=True)
    with torchops.patch() as patch:
        actual = gradients(compiled, gradient, *inputs)
        assert patch.served == {"grid_sampler_2d_backward": 1, "grid_sampler_3d_backward": 1}
        assert_all_same_bytes(actual, gradients(both, gradient, *inputs))
        assert_all_same_bytes(compiled(*inputs), both(*inputs))


@pytest.mark.cuda
def test_cuda_graph():
    gradient, x, grid = (tensor.detach() for tensor in operands("cuda"))
    rois = torch.tensor([[0, 0, 0, 3, 3.0], [1, 1, 0, 4, 2]], device="cuda")

    def step():
        return (
            *torch.ops.aten.grid_sampler_2d_backward(gradient, x, grid, 0, 0, False, [True, True]),
            torch.ops.detops.roi_align_backward(gradient, rois, 1.0, 9, 20, *x.shape, -1, True),
        )

    graph = torch.cuda.CUDAGraph()
    with torchops.patch():
        with torch.cuda.graph(graph):
            captured = step()
        for scale in 1.0, 0.01:  # The second crowds the points.
            grid *= scale
            rois[:, 1:] *= scale
            graph.replay()
            assert_all_same_bytes(captured, step())


@pytest.mark.parametrize("images", [1, 3])
def test_a_call_is_cut_to_fit_its_scratch(device, images):
    """A copy of this gradient, with the list of points, would be larger than the inputs."""
    channels, points = 256, 66_000 // images
    x = torch.randn(images, channels, 2, 3, device=device)
    grid = torch.rand(images, 1, points, 2, device=device) * 2 - 1
    gradient = torch.randn(images, channels, 1, points, device=device)

    def backward(gradient, x):
        return torch.ops.aten.grid_sampler_2d_backward(
            gradient, x, grid, 0, 0, False, [True, False]
        )

    with torchops.patch():
        (result, _), scratch = run_with_scratch(lambda: backward(gradient, x), device)
        assert_same_bytes(result[:, 126:130], backward(gradient[:, 126:130], x[:, 126:130])[0])
    assert scratch is None or scratch <= gradient.nbytes + x.nbytes + grid.nbytes
