"""detops::roi_align_backward, which needs no torchvision."""

import itertools
import math

import pytest
import torch
from exact import DATA_KINDS, FLOATS, assert_same_bytes, make_data, raises_index_error
from sampling_reference import roi_align_gradient

import torchops  # noqa: F401  (defines the operator)

every_float = pytest.mark.parametrize("dtype", FLOATS, ids=str)


def backward(gradient, rois, shape, scale=1.0, ratio=2, aligned=False):
    return torch.ops.detops.roi_align_backward(
        gradient, rois, scale, *gradient.shape[2:], *shape, ratio, aligned
    )


def check_exact(device, gradient, rois, shape, scale=1.0, ratio=2, aligned=False):
    actual = backward(gradient.to(device), rois.to(device), shape, scale, ratio, aligned)
    assert actual.is_contiguous()
    assert_same_bytes(actual, roi_align_gradient(gradient, rois, shape, scale, ratio, aligned))


def boxes(count, shape, dtype):
    """Some are empty, reversed or outside the image. With up to three bins a side, each bin starts
    at the same position whether or not the device fuses."""
    corners = torch.randint(-12, 4 * max(shape[2:]) + 12, (count, 4)) / 4
    ordered = torch.cat([corners.view(-1, 2, 2).amin(1), corners.view(-1, 2, 2).amax(1)], 1)
    corners = torch.where(torch.rand(count, 1) < 0.7, ordered, corners)
    corners[0, 2:] = corners[0, :2]
    return torch.cat([torch.randint(shape[0], (count, 1)), corners], 1).to(dtype)


@every_float
@pytest.mark.parametrize("ratio", [-1, 1, 3])
def test_every_option_is_exact(device, dtype, ratio):
    shape = (2, 2, 7, 11)
    for aligned, scale in itertools.product([False, True], [1.0, 0.5]):
        gradient, rois = make_data((12, 2, 2, 3), dtype), boxes(12, shape, dtype)
        check_exact(device, gradient, rois, shape, scale, ratio, aligned)


@every_float
@pytest.mark.parametrize("kind", DATA_KINDS)
def test_hard_sums_are_exact(device, dtype, kind):
    shape = (1, 5, 3, 3)
    gradient, rois = make_data((8, 5, 3, 3), dtype, kind), boxes(8, shape, dtype)
    gradient, rois = torch.cat([gradient, -gradient[2:]]), torch.cat([rois, rois[2:]])
    check_exact(device, gradient, rois, shape)


@pytest.mark.parametrize("shape", [(1, 1, 1, 1), (3, 8, 1, 40), (2, 37, 9, 2), (2, 4, 35, 9)])
def test_shapes_and_layouts(device, shape):
    gradient, rois = torch.randn(6, shape[1], 2, 2), boxes(6, shape, torch.float32)
    check_exact(device, gradient, rois, shape, ratio=0)
    check_exact(device, gradient.to(memory_format=torch.channels_last), rois, shape)
    check_exact(device, gradient.mT, rois.T.contiguous().T, shape)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_hard_sums_in_many_channels(device, dtype):
    """More channels than a CUDA block takes, and more bins on a pixel than it has threads."""
    shape = (1, 134, 1, 2)
    gradient, rois = make_data((3, 134, 1, 9), dtype, "wide"), torch.tensor([[0, 0, 0, 1.125, 1]])
    gradient[2, 1::2] = -gradient[0, 1::2]
    check_exact(device, gradient, rois.to(dtype).expand(3, 5), shape, ratio=1)


def test_many_boxes_in_any_order(device):
    shape, count = (2, 12, 10, 13), 4500
    gradient = torch.randn(count, 12, 2, 2, device=device)
    rois, order = boxes(count, shape, torch.float32).to(device), torch.randperm(count)
    result = backward(gradient, rois, shape)
    assert_same_bytes(backward(gradient[order], rois[order], shape), result)
    parts = [backward(*part, shape) for part in zip(gradient.chunk(3), rois.chunk(3), strict=True)]
    torch.testing.assert_close(result, sum(parts), rtol=1e-5, atol=1e-4)


def test_boxes_that_are_huge_or_not_finite(device):
    def gradient_for(*corners, ratio=2):
        rois = torch.tensor([[0.0, *corners]], device=device)
        return backward(torch.ones(1, 1, 2, 2, device=device), rois, (1, 1, 4, 4), ratio=ratio)

    assert not gradient_for(-1e30, -1e30, 1e30, 1e30).any()
    assert not gradient_for(0, 0, math.inf, math.inf, ratio=0).any()
    assert gradient_for(-1000, -1000, 1000, 1000, ratio=0).sum().item() == pytest.approx(25e-6)
    # As torchvision on CUDA does, so that a gradient scaler sees it.
    assert gradient_for(*[math.nan] * 4).isnan().nonzero()[:, 2:].tolist() == [
        [0, 0],
        [0, 1],
        [1, 0],
        [1, 1],
    ]


def test_no_boxes(device):
    result = backward(torch.ones(0, 3, 2, 2).to(device), torch.ones(0, 5).to(device), (2, 3, 4, 4))
    assert_same_bytes(result, torch.zeros(2, 3, 4, 4))


@pytest.mark.parametrize("image", [2, -1])
def test_a_box_must_name_an_image(device, image):
    rois = torch.tensor([[0, 0, 0, 1, 1.0], [image, 0, 0, 1, 1]], device=device)
    with raises_index_error(rf"roi_align_backward\(\): index {image} at position 5 .* \[0, 2\)"):
        backward(torch.ones(2, 1, 2, 2, device=device), rois, (2, 1, 4, 4))


def test_bad_arguments(device):
    gradient, rois = torch.ones(2, 3, 2, 2, device=device), torch.zeros(2, 5, device=device)
    for arguments, message in [
        ((gradient, rois[:, :4], (1, 3, 4, 4)), r"shape \(K, 5\)"),
        ((gradient, rois[:1], (1, 3, 4, 4)), "for each of 1 rois"),
        ((gradient, rois, (1, 4, 4, 4)), r"grad must have the shape \[4, 2, 2\]"),
        ((gradient, rois.double(), (1, 3, 4, 4)), "one floating-point dtype"),
        ((gradient, rois, (1, 3, -4, 4)), "negative dimension"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            backward(*arguments)


def test_it_has_a_shape_and_no_derivative():
    gradient, rois = torch.ones(2, 3, 2, 2, requires_grad=True), torch.zeros(2, 5)
    assert backward(gradient.to("meta"), rois.to("meta"), (1, 3, 4, 5)).shape == (1, 3, 4, 5)
    with pytest.raises(RuntimeError, match="not implemented"):
        backward(gradient, rois, (1, 3, 4, 5)).sum().backward()
