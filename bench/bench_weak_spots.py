"""Calls that the manual lists as slower than PyTorch's. They have no target, only a figure."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from bench_images import Workload, backward_call, check_gradient, inputs_of
from bench_sampling import warp
from everyday import add_rows, select_backward

import torchops

SCATTERS = {
    "500k x 3 into 500k": partial(add_rows, count=500_000, slots=500_000, tail=(3,)),
    "1M x 2 into 1M": partial(select_backward, count=1_000_000, slots=1_000_000, width=2),
}
IMAGES = {
    "pad of one plane": Workload((1, 1, 4096, 4096), lambda x: F.pad(x, (3,) * 4, "reflect"), 0),
    "max pool 3d, channels last": Workload(
        (4, 64, 32, 56, 56),
        lambda x: F.max_pool3d(x, 3, 2, 1),
        0,
        memory_format=torch.channels_last_3d,
    ),
}

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize("name", SCATTERS)
def test_an_update_for_each_slot(compare_patched, device, name):
    call = SCATTERS[name](device)
    compare_patched(call.run, check=call.check)


@pytest.mark.parametrize("name", IMAGES)
def test_image_layouts(compare_patched, device, name):
    forward = IMAGES[name].forward
    x, grad = inputs_of(IMAGES[name], device)
    compare_patched(
        backward_call(forward, x, grad), check=partial(check_gradient, forward, x, grad)
    )


def test_nearest_grid_sample(compare_patched, device):
    x = torch.randn(8, 3, 512, 512, device=device)
    forward = partial(
        F.grid_sample, grid=warp(x.shape, device), mode="nearest", align_corners=False
    )
    call = backward_call(forward, x, torch.randn_like(x))
    compare_patched(call, check=lambda result: torch.testing.assert_close(result[0], call()[0]))


@pytest.mark.parametrize(
    ("shape", "dim"), [((1 << 26,), 0), ((16_384, 4096), 0), ((16_384, 4096), 1)], ids=str
)
def test_product(compare, device, shape, dim):
    x = 1 + torch.randn(shape, device=device) / 10_000
    compare(
        lambda: torchops.reduce_axis(x, dim, "prod"),
        check=lambda result: torch.testing.assert_close(result, x.double().prod(dim).float()),
        default=lambda: x.prod(dim),
    )
