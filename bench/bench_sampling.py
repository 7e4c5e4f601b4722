"""The backward passes of grid_sample and roi_align, through the patch."""

import contextlib
import functools

import pytest
import torch
import torch.nn.functional as F
from checks import check_exact

import torchops

SCRATCH_BYTES = 64 * 10**6


def warp(shape, device):
    """A smooth warp with a little noise, as in registration and optical flow."""
    dims = len(shape) - 2
    theta = torch.eye(dims, dims + 1) + 0.05 * torch.randn(shape[0], dims, dims + 1)
    grid = F.affine_grid(theta.to(device), shape, align_corners=False)
    return grid + 0.005 * torch.randn_like(grid)


def uniform(*points):
    return lambda shape, device: torch.rand(shape[0], *points, 2, device=device) * 2 - 1


# The input's shape, its grid, and the required speed-up.
GRIDS = {
    "warp-8x64x128x128": ((8, 64, 128, 128), warp, 0.8),
    "warp-8x3x512x512": ((8, 3, 512, 512), warp, 0.5),
    "warp-1x3x160x192x224": ((1, 3, 160, 192, 224), warp, 0.5),
    "deformable-16x32x100x150": ((16, 32, 100, 150), uniform(20_000, 4), 1.8),
    "planes-3x32x128x128": ((3, 32, 128, 128), uniform(1, 1 << 20), 1.8),
}


def grid_sample_backward(gradient, x, grid):
    aten = torch.ops.aten
    backward = aten.grid_sampler_2d_backward if x.dim() == 4 else aten.grid_sampler_3d_backward
    return backward.default(gradient, x, grid, 0, 0, False, [True, True])


def check_grid_sample(result, gradient, x, grid):
    """Both gradients are near PyTorch's, and the middle pixel is the exact sum of its terms."""
    for ours, theirs in zip(result, grid_sample_backward(gradient, x, grid), strict=True):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-4 * theirs.abs().max().item())
    middle = (0, 0, *(size // 2 for size in x.shape[2:]))
    pixel = torch.zeros_like(x[:1, :1])
    pixel[middle] = 1
    weights = F.grid_sample(pixel, grid[:1], align_corners=False)
    check_exact(result[0][middle], weights * gradient[:1, :1])


@pytest.mark.parametrize("name", GRIDS)
def test_grid_sample(compare, call_in, device, name):
    shape, make_grid, required = GRIDS[name]
    x, grid = torch.randn(shape, device=device), make_grid(shape, device)
    if device == "cpu":
        grid = grid[..., : max(grid.shape[-2] // 10, 1), :].contiguous()
    gradient = torch.randn(*shape[:2], *grid.shape[1:-1], device=device)
    one_pixel = torch.rand_like(grid) * 2 / grid.new_tensor(shape[:1:-1])
    backward = functools.partial(grid_sample_backward, gradient, x)
    inputs = gradient.nbytes + x.nbytes + grid.nbytes
    row = compare(
        call_in(torchops.patch, lambda: backward(grid)),
        check=lambda result: check_grid_sample(result, gradient, x, grid),
        default=call_in(contextlib.nullcontext, lambda: backward(grid)),
        peers={"one pixel": call_in(torchops.patch, lambda: backward(one_pixel))},
        floor_bytes=inputs + x.nbytes + grid.nbytes,
        required=required,
    )
    row.require("one pixel over spread", row.peers["one pixel"] / row.ours, at_most=3)
    if device == "cuda":
        limit = max(inputs, SCRATCH_BYTES)
        row.require("scratch over its limit", row.scratch["torchops"] / limit, at_most=1)


# The features' shape and stride, then the boxes and the bins a side, as in Mask R-CNN's heads.
BOXES = {
    "box-head": ((2, 256, 200, 304), 4, 1024, 7),
    "mask-head": ((2, 256, 100, 152), 8, 256, 14),
}


def roi_operands(name, device):
    shape, stride, count, bins = BOXES[name]
    sides = (14 + 14 * torch.rand(count, 2)) * stride
    corners = torch.rand(count, 2) * (torch.tensor(shape[:1:-1]) * stride - sides)
    rois = torch.cat([torch.randint(shape[0], (count, 1)), corners, corners + sides], 1)
    gradient = torch.randn(count, shape[1], bins, bins, device=device)
    return gradient, rois.to(device), 1 / stride, bins, bins, *shape, 2, False


@pytest.mark.parametrize("name", BOXES)
def test_roi_align(compare, device, name):
    pytest.importorskip("torchvision")
    arguments = roi_operands(name, device)
    stock = functools.partial(torch.ops.torchvision._roi_align_backward, *arguments)
    expected = stock()
    compare(
        lambda: torch.ops.detops.roi_align_backward(*arguments),
        check=lambda result: torch.testing.assert_close(result, expected, rtol=0, atol=1e-4),
        default=stock,
        floor_bytes=arguments[0].nbytes + expected.nbytes,
        required=1,
        required_on_cpu=None,
    )
