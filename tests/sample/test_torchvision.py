"""torchvision's roi_align under the patch."""

import importlib.util
import itertools
import subprocess
import sys

import pytest
import torch
from exact import assert_same_bytes

import torchops
from torchops._tools.timing import torch_deterministic

pytestmark = pytest.mark.skipif(
    importlib.util.find_spec("torchvision") is None, reason="needs torchvision"
)
SERVED = {"roi_align_backward": 1}


def roi_align(*arguments):
    return importlib.import_module("torchvision.ops").roi_align(*arguments)


def operands(device, dtype=torch.float32, count=40):
    corners = (torch.rand(count, 2, 2) * 110 - 10).sort(1).values.flatten(1)
    rois = torch.cat([torch.randint(2, (count, 1)), corners], 1).to(device, dtype)
    x = torch.randn(2, 6, 25, 31).to(device, dtype).requires_grad_()
    return torch.randn(count, 6, 7, 5).to(device, dtype), x, rois


def input_gradient(gradient, x, rois, ratio=2, aligned=False, function=roi_align):
    return torch.autograd.grad(function(x, rois, (7, 5), 0.3, ratio, aligned), x, gradient)[0]


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64], ids=str)
def test_the_weights_are_those_of_the_forward_pass(device, dtype):
    """Each channel of the identity is one pixel, and each channel of the gradient one bin."""
    rois = operands(device, dtype, count=3)[2]
    rois[:, 0] = 0
    pixels = torch.eye(25 * 31, device=device, dtype=dtype).view(1, -1, 25, 31)
    bins = torch.eye(3 * 35, device=device, dtype=dtype).view(-1, 3, 7, 5).transpose(0, 1)
    x = pixels.new_zeros(1, 3 * 35, 25, 31).requires_grad_()
    for ratio, aligned in itertools.product([-1, 1, 2], [False, True]):
        forward = roi_align(pixels, rois, (7, 5), 0.3, ratio, aligned).transpose(0, 1).flatten(1)
        with torchops.patch() as patch:
            backward = input_gradient(bins, x, rois, ratio, aligned).view(3 * 35, -1).T
        assert patch.served == SERVED
        # A position that is rounded otherwise would move a weight by eight times as much.
        torch.testing.assert_close(backward, forward, rtol=0, atol=2 * torch.finfo(dtype).eps)


def test_it_is_served_in_deterministic_mode_and_until_the_patch_ends(device):
    arguments = operands(device)
    with torchops.patch(strict=True) as patch:
        expected = input_gradient(*arguments)
        with torch_deterministic():
            assert_same_bytes(input_gradient(*arguments), expected)
    assert patch.served == {"roi_align_backward": 2}
    calls = torch.ops.detops._patch_counts()[0]["roi_align_backward"]
    torch.testing.assert_close(input_gradient(*arguments), expected)
    assert torch.ops.detops._patch_counts()[0]["roi_align_backward"] == calls


@pytest.mark.cuda
@pytest.mark.parametrize("box_dtype", [torch.bfloat16, torch.float32], ids=str)
def test_deterministic_mode_still_takes_bfloat16(box_dtype):
    gradient, x, rois = operands("cuda", torch.bfloat16)
    with torchops.patch(), torch_deterministic():
        actual = input_gradient(gradient, x, rois.to(box_dtype))
        expected = input_gradient(gradient.float(), x.float(), rois.float())
    assert_same_bytes(actual, expected.bfloat16())


@pytest.mark.cuda
def test_deterministic_mode_still_has_a_gradient_for_the_boxes():
    gradient, x, rois = operands("cuda")
    with torchops.patch() as patch, torch_deterministic():
        learned = rois.clone().requires_grad_()
        with torch.compiler.set_stance("force_eager"):
            out = roi_align(x, learned, (7, 5), 0.3, 2, False)
        assert torch.autograd.grad(out, learned, gradient)[0].any()
        input_gradient(gradient, x, rois)
    assert patch.served["roi_align_backward"] == 1


def test_autocast(device):
    gradient, x, rois = operands(device, torch.bfloat16)
    with torchops.patch():
        with torch.autocast(device, torch.bfloat16):
            out = roi_align(x, rois, (7, 5), 0.3, 2, False)
        expected = input_gradient(gradient.float(), x.float(), rois.float())
        assert_same_bytes(torch.autograd.grad(out, x, gradient)[0], expected.bfloat16())


def test_compiled_in_deterministic_mode(device):
    arguments = operands(device)
    function = importlib.import_module("torchvision.ops").roi_align
    with torchops.patch() as patch, torch_deterministic():
        compiled = input_gradient(*arguments, function=torch.compile(function, fullgraph=True))
        assert patch.served == SERVED
        assert_same_bytes(compiled, input_gradient(*arguments))


@pytest.mark.parametrize(
    "start", ["import torchvision; patch = torchops.patch()", "patch = torchops.patch()"]
)
@pytest.mark.slow
def test_either_order_of_import_and_patch(device, start):
    script = f"""
import torch, torchops
{start}
from torchvision.ops import roi_align
torch.use_deterministic_algorithms(True)
x = torch.ones(1, 1, 1, 1, device="{device}", requires_grad=True)
out = roi_align(x, x.new_zeros(3, 5), 1)
out.backward(x.new_tensor([1e8, 1, -1e8]).view_as(out))
assert x.grad.item() == 1 and patch.served == {SERVED}, (x.grad, patch.served)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
