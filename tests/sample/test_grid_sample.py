"""Both gradients of grid_sample under the patch."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from exact import DATA_KINDS, FLOATS, assert_same_bytes, make_data
from sampling_reference import grid_sample_gradients

import torchops
from torchops._tools.timing import torch_deterministic

SHAPES = [(2, "bilinear"), (2, "nearest"), (2, "bicubic"), (3, "bilinear"), (3, "nearest")]
PADDINGS = ["zeros", "border", "reflection"]
every_shape = pytest.mark.parametrize(("dims", "mode"), SHAPES)
every_float = pytest.mark.parametrize("dtype", FLOATS, ids=str)


def gradients(gradient, x, grid, mode="bilinear", padding="zeros", align=False):
    x, grid = x.detach().requires_grad_(), grid.detach().requires_grad_()
    return torch.autograd.grad(F.grid_sample(x, grid, mode, padding, align), (x, grid), gradient)


def patched_gradients(*arguments):
    with torchops.patch() as patch:
        result = gradients(*arguments)
    assert sum(count for name, count in patch.served.items() if "grid_sampler" in name) == 1
    return result


def lattice(shape, dtype, reach=2.5):
    """Coordinates whose positions in a small image are exact, with many on ties and edges."""
    coarse = torch.randint(-int(8 * reach), int(8 * reach) + 1, shape) / 8
    fine = torch.randint(512, shape) * (torch.rand(shape) < 0.6) / 4096
    return (coarse + fine * (dtype.itemsize > 2)).to(dtype)


def check_exact(device, gradient, x, grid, *options):
    actual = patched_gradients(gradient.to(device), x.to(device), grid.to(device), *options)
    expected = grid_sample_gradients(gradient, x, grid, *options)
    for ours, exact in zip(actual, expected, strict=True):
        assert ours.is_contiguous()
        assert_same_bytes(ours, exact)


def operands(dims, dtype, images=2, channels=3, points=24, kind="normal", sizes=(2, 4, 5)):
    spread = (*[1] * (dims - 2), 2, points // 2)
    grid = lattice((images, *spread, dims), dtype)
    grid[:, ..., ::2, :] = lattice(grid[:, ..., ::2, :].shape, dtype, reach=1)
    x = make_data((images, channels, *sizes[-dims:]), dtype)
    return make_data((images, channels, *spread), dtype, kind), x, grid


def test_cancelling_samples_of_one_pixel(device):
    """pytorch#68959, which also raises in deterministic mode."""
    gradient = torch.tensor([[[[1e8, 1, -1e8]]]], device=device)
    x, grid = torch.ones(1, 1, 1, 1, device=device), torch.zeros(1, 1, 3, 2, device=device)
    with torch_deterministic():
        for align in False, True:  # With aligned corners, PyTorch chooses cuDNN.
            assert patched_gradients(gradient, x, grid, "bilinear", "zeros", align)[0].item() == 1


@every_shape
@every_float
def test_every_padding_is_exact(device, dims, mode, dtype):
    for padding, align in itertools.product(PADDINGS, [False, True]):
        check_exact(device, *operands(dims, dtype), mode, padding, align)


@every_shape
def test_images_of_one_or_two_pixels_a_side(device, dims, mode):
    for padding, align in itertools.product(PADDINGS, [False, True]):
        check_exact(device, *operands(dims, torch.float32, sizes=(1, 2, 1)), mode, padding, align)


@every_shape
@pytest.mark.parametrize("channels", [4, 5])
def test_long_rows_are_exact(device, dims, mode, channels):
    """The CPU takes 32 pixels of a row at a time, point by point if they have up to 4 channels."""
    for padding, points in zip(PADDINGS, [2, 60, 60], strict=True):
        gradient, x, grid = operands(dims, torch.float32, 1, channels, points, sizes=(2, 3, 128))
        grid[..., 0, :, 0] = torch.randint(-8, 9, (points // 2,)) / 256 - 0.5  # near pixel 32
        check_exact(device, gradient, x, grid, mode, padding, False)


@every_float
@pytest.mark.parametrize("kind", DATA_KINDS)
@pytest.mark.parametrize("channels", [2, 5])
def test_hard_sums_are_exact(device, dtype, kind, channels):
    for (dims, mode), points in zip(SHAPES[:4], [40, 300, 12, 20], strict=True):
        arguments = operands(dims, dtype, 1, channels, points, kind, sizes=(2, 2, 3))
        check_exact(device, *arguments, mode, "border", False)


@every_float
@pytest.mark.parametrize(
    ("points", "channels"), [(64, 1), (66, 4), (66, 37), (1024, 2), (1026, 9), (2100, 1)]
)
def test_crowded_pixels_are_exact(device, dtype, points, channels):
    """On both sides of the counts at which CUDA gives a pixel one warp, and several."""
    gradient, x, grid = operands(2, dtype, 1, channels, points, "wide", sizes=(2, 2))
    grid = lattice(grid.shape, dtype, reach=0.25)
    # The halves cancel but for one term, so no interval proves the first channel.
    grid[:, 1], gradient[:, 0, 1] = grid[:, 0], -gradient[:, 0, 0]
    gradient[:, 0, :, 0] = torch.finfo(dtype).tiny
    check_exact(device, gradient, x, grid, "bilinear", "zeros", False)


@every_float
def test_a_coordinate_whose_channels_cancel_is_exact(device, dtype):
    gradient, x, grid = operands(2, dtype, 1, 8, kind="wide")
    x, gradient = x.clamp(-0.1, 0.1), gradient / 4
    x, gradient = torch.cat([x, x[:, 1:]], 1), torch.cat([gradient, -gradient[:, 1:]], 1)
    check_exact(device, gradient, x, grid, "bilinear", "zeros", False)


@pytest.mark.parametrize("channels", [1, 4, 6, 8, 36, 70])
@pytest.mark.parametrize("dims", [2, 3])
def test_layouts_give_the_same_bytes(device, dims, channels):
    arguments = operands(dims, torch.float32, channels=channels, points=8)
    check_exact(device, *arguments, "bilinear", "zeros", False)
    arguments = [tensor.to(device) for tensor in arguments]

    def channels_last(t):
        return t.movedim(1, -1).contiguous().movedim(-1, 1)

    def misaligned(t):
        return channels_last(torch.cat([t[:, :1], t, *[t[:, :1]] * 3], 1))[:, 1:-3]

    def reversed_dims(t):
        order = list(range(t.dim()))[::-1]
        return t.permute(order).contiguous().permute(order)

    def one_image(t):
        return t[:1].expand_as(t)

    def one_value(t):
        return t.flatten()[0].clamp(-0.5, 0.5).expand_as(t)

    for layout in channels_last, misaligned, reversed_dims, one_image, one_value:
        laid_out = [layout(tensor) for tensor in arguments]
        expected = patched_gradients(*(tensor.contiguous() for tensor in laid_out))
        for ours, plain in zip(patched_gradients(*laid_out), expected, strict=True):
            assert_same_bytes(ours, plain)


@every_shape
def test_many_points_in_any_order(device, dims, mode):
    """Enough for every thread and block, and for the tiled copy that puts the channels last."""
    channels, points = (40, 30_000) if device == "cuda" else (5, 3000)
    x = torch.randn(2, channels, *(7, 33, 50)[-dims:], device=device)
    grid = torch.randn(2, *[1] * (dims - 1), points, dims, device=device) * 0.6
    gradient = torch.randn(2, channels, *grid.shape[1:-1], device=device)
    order = torch.randperm(points, device=device)
    options = mode, "border", False
    ours = patched_gradients(gradient, x, grid, *options)
    shuffled = patched_gradients(gradient[..., order], x, grid[..., order, :], *options)
    assert_same_bytes(shuffled[0], ours[0])
    assert_same_bytes(shuffled[1], ours[1][..., order, :])
    torch.testing.assert_close(ours, gradients(gradient, x, grid, *options), rtol=1e-3, atol=1e-2)


def near_ties(size, align, dtype):
    """Coordinates at, and next to, each whole and half pixel of five widths of an image."""
    positions = torch.arange(-4 * size, 6 * size, dtype=torch.float64) / 2
    ties = (2 * positions / (size - 1) - 1 if align else (2 * positions + 1) / size - 1).to(dtype)
    return torch.cat([ties, ties.nextafter(ties + 1), ties.nextafter(ties - 1)])


def forward_and_backward_weights(coordinates, size, dims, *options):
    """Two (pixel, point) matrices for an image of one row. Each point has an image of its own."""
    count, ones = len(coordinates), [1] * (dims - 1)
    grid = F.pad(coordinates[:, None], (0, dims - 1)).view(count, 1, *ones, dims)
    pixels = torch.eye(size, dtype=grid.dtype, device=grid.device).view(1, size, *ones, size)
    with torch.backends.cudnn.flags(enabled=False):
        forward = F.grid_sample(pixels, grid.view(1, *ones, count, dims), *options)
    x = grid.new_zeros(count, 1, *ones, size)
    backward = patched_gradients(grid.new_ones(count, 1, 1, *ones), x, grid, *options)[0]
    return forward.view(size, count), backward.view(count, size).T


@every_float
@pytest.mark.parametrize("dims", [2, 3])
def test_the_gradient_goes_to_the_pixels_that_the_forward_pass_read(device, dims, dtype):
    for padding, align, mode in itertools.product(PADDINGS, [False, True], ["nearest", "bilinear"]):
        coordinates = near_ties(23, align, dtype).to(device)
        forward, backward = forward_and_backward_weights(
            coordinates, 23, dims, mode, padding, align
        )
        # A weight within a rounding of zero shows on which side of a cell's edge a point fell.
        assert torch.equal(forward[1:] != 0, backward[1:] != 0), (padding, align, mode)
        torch.testing.assert_close(backward, forward, rtol=0, atol=torch.finfo(dtype).eps)


@every_shape
@pytest.mark.parametrize("padding", PADDINGS)
def test_coordinates_that_are_huge_or_not_finite(device, dims, mode, padding):
    values = [math.nan, math.inf, -math.inf, 3e38, -3e38, 1e12, -1e12, 2.0**24, 12345.678]
    if padding == "reflection" and dims == 2 and device == "cpu":
        values[3:8] = []  # The CPU's remainder is far from exact there, and depends on its build.
    coordinates = torch.tensor(values, device=device)
    forward, backward = forward_and_backward_weights(coordinates, 7, dims, mode, padding, False)
    if padding == "zeros":
        assert not backward.any()
    else:
        # A cubic's weights are NaN for an infinite position, and so is all of its output.
        is_number = ~forward.isnan().any(0)
        torch.testing.assert_close(backward[:, is_number], forward[:, is_number])
        assert backward[:, ~is_number].isnan().any(0).all()


@pytest.mark.parametrize("shape", [(0, 2, 3), (2, 0, 3), (2, 3, 0)])
def test_empty_operands(device, shape):
    images, channels, points = shape
    x = torch.ones(images, channels, 2, 2, device=device)
    grid = torch.zeros(images, 1, points, 2, device=device)
    ours = patched_gradients(torch.ones(images, channels, 1, points, device=device), x, grid)
    assert_same_bytes(ours[0], torch.zeros_like(x))
    assert_same_bytes(ours[1], torch.zeros_like(grid))


def test_one_gradient_alone(device):
    gradient, x, grid = (tensor.to(device) for tensor in operands(2, torch.float32))
    both = patched_gradients(gradient, x, grid)
    for wanted, expected in zip((x, grid), both, strict=True):
        wanted.requires_grad_()
        with torchops.patch():
            out = F.grid_sample(x, grid, align_corners=False)
            assert_same_bytes(torch.autograd.grad(out, wanted, gradient)[0], expected)
        wanted.requires_grad_(False)


def test_a_bad_call_gets_pytorchs_error(device):
    gradient, x, grid = (tensor.to(device) for tensor in operands(2, torch.float32))
    backward = torch.ops.aten.grid_sampler_2d_backward
    with torchops.patch(strict=True) as patch:
        with pytest.raises(RuntimeError, match="same batch size"):
            backward(gradient, x, grid[:1], 0, 0, False, [True, True])
        with pytest.raises(RuntimeError, match="scalar type"):
            backward(gradient, x, grid.double(), 0, 0, False, [True, True])
    assert set(patch.passed) == {
        "grid_sampler_2d_backward (shapes do not match)",
        "grid_sampler_2d_backward (mixed types or devices)",
    }
