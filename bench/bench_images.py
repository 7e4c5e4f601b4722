"""The backward passes of resizing, padding and pooling, patched and stock.

Each row times the backward operator itself, since autograd's host time would hide the shorter ones.
"""

import contextlib
from functools import partial
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import torchops

# No operator may take more scratch than its tables.
MAX_SCRATCH = 1 << 20


class Workload(NamedTuple):
    shape: tuple[int, ...]
    forward: object
    required: float
    dtype: torch.dtype = torch.float32
    memory_format: torch.memory_format = torch.contiguous_format


def resize(size, mode, **options):
    return partial(F.interpolate, size=size, mode=mode, **options)


WORKLOADS = {
    "bilinear x2": Workload((8, 256, 64, 64), resize(128, "bilinear"), 2.5),
    "bilinear x2, bf16, channels last": Workload(
        (8, 256, 64, 64), resize(128, "bilinear"), 3, torch.bfloat16, torch.channels_last
    ),
    "bilinear x8": Workload((8, 21, 64, 64), resize(512, "bilinear"), 8),
    "bilinear 1 to 64": Workload((8, 256, 1, 1), resize(64, "bilinear"), 100),
    "bicubic 37 to 64": Workload((1, 768, 37, 37), resize(64, "bicubic"), 15),
    "bicubic antialias 512 to 224": Workload(
        (16, 3, 512, 512), resize(224, "bicubic", antialias=True), 5
    ),
    "trilinear x2": Workload((2, 32, 48, 48, 48), resize(96, "trilinear"), 3),
    "reflection pad 3": Workload((8, 64, 256, 256), lambda x: F.pad(x, (3,) * 4, "reflect"), 2),
    "adaptive avg to 6": Workload((8, 2048, 64, 64), lambda x: F.adaptive_avg_pool2d(x, 6), 6),
    "adaptive max to 5": Workload((32, 256, 56, 56), lambda x: F.adaptive_max_pool2d(x, 5), 0.9),
    "max pool 3d": Workload((4, 64, 32, 56, 56), lambda x: F.max_pool3d(x, 3, 2, 1), 1),
    "avg pool 3d": Workload((4, 64, 32, 56, 56), lambda x: F.avg_pool3d(x, 3, 2, 1), 2),
}


class BackwardCall(TorchDispatchMode):
    """Records the backward operator that autograd calls, with its arguments."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if "backward" in op.name():
            self.call = partial(op, *args)
        return op(*args, **(kwargs or {}))


def backward_call(forward, x, grad):
    out = forward(x.requires_grad_())
    with BackwardCall() as recorded:
        torch.autograd.grad(out, x, grad)
    x.requires_grad_(False)
    return recorded.call


def inputs_of(workload, device):
    images, channels, *size = workload.shape
    shape = (images, channels, *size) if device == "cuda" else (1, min(channels, 64), *size)
    x = torch.randn(shape, device=device).to(workload.dtype, memory_format=workload.memory_format)
    return x, torch.randn_like(workload.forward(x))


def check_gradient(forward, x, grad, result):
    """Two planes have the bytes of a call on them alone, whose kernel the tests hold to exact
    arithmetic. The CPU will not do, since its antialiasing has other weights."""
    x, grad, result = (t[-1:, -2:].clone() for t in (x, grad, result))
    with torchops.patch():
        expected = backward_call(forward, x, grad)()
    assert torch.equal(result, expected)


@pytest.mark.parametrize("name", WORKLOADS)
def test_image_backward(compare, call_in, device, name):
    workload = WORKLOADS[name]
    x, grad = inputs_of(workload, device)
    call = backward_call(workload.forward, x, grad)
    row = compare(
        call_in(torchops.patch, call),
        check=partial(check_gradient, workload.forward, x, grad),
        default=call_in(contextlib.nullcontext, call),
        floor_bytes=x.nbytes + grad.nbytes,
        required=workload.required,
    )
    row.require("scratch bytes", row.scratch["torchops"], at_most=MAX_SCRATCH)


@pytest.mark.cuda
def test_trilinear_in_deterministic_mode(compare, call_in, device):
    """Forward and backward. Stock PyTorch decomposes this call in that mode."""
    x = torch.randn(2, 32, 24, 24, 24, device=device, requires_grad=True)
    forward = resize(48, "trilinear")
    grad = torch.randn_like(forward(x))

    def step():
        return torch.autograd.grad(forward(x), x, grad)[0]

    compare(
        call_in(partial(torchops.patch, deterministic=True), step),
        check=partial(check_gradient, forward, x.detach(), grad),
        default=call_in(contextlib.nullcontext, step),
        required=1,
    )
