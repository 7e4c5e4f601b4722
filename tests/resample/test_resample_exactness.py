"""The backward passes read the forward pass's pixels with its weights, and sum them exactly."""

import math

import pytest
import torch
import torch.nn.functional as F
from exact import FLOATS, assert_same_bytes, make_data
from forcing import must_run
from hypothesis import assume, given
from hypothesis import strategies as st
from image_operators import (
    FIXED_TAPS,
    MAXIMA,
    RESIZES,
    adaptive,
    backward_weights,
    channels_last,
    exact_gradient,
    exact_selected_gradient,
    forward_weights,
    gradient,
    pad,
    resize,
    resize_to,
)

import torchops
from torchops._routing import strategies

HARD_KINDS = ["normal", "ties", "wide", "cancelling", "subnormal", "huge"]


@pytest.fixture(autouse=True)
def patched():
    with torchops.patch() as handle:
        yield handle
    assert not handle.passed


def strategies_for(device):
    return ["", *strategies("resample", "cuda")] if device == "cuda" else [""]


def weight_type(dtype):
    return torch.promote_types(dtype, torch.float32)


def mixed_planes(images, channels, size, dtype, kinds):
    """The channels take the kinds of data in turn."""
    planes = [make_data((images, *size), dtype, kinds[c % len(kinds)]) for c in range(channels)]
    return torch.stack(planes, 1)


def output_size(case):
    return case.forward(torch.zeros(1, 1, *case.size)).shape[2:]


def fuses_coordinates(device):
    """From torch 2.16, the CPU's forward pass rounds a float32 coordinate twice."""
    return device == "cuda" or torch.__version__ < (2, 16)


def assert_same_taps(case, dtype, device, places=8):
    """Fused steps in the forward pass's polynomials move a weight by a few last places of 1."""
    ours, theirs = backward_weights(case, dtype, device), forward_weights(case, dtype, device)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=places * torch.finfo(dtype).eps)
    return ours, theirs


@pytest.mark.parametrize("name", FIXED_TAPS)
def test_weights_are_those_of_the_forward_pass(name, device, patched):
    for dtype in torch.float32, torch.float64:
        ours, _ = assert_same_taps(FIXED_TAPS[name], dtype, device)
        # The devices' forward passes round some coordinates differently.
        if "antialiased" not in name and (dtype == torch.float32 or name not in RESIZES):
            assert_same_bytes(ours, backward_weights(FIXED_TAPS[name], dtype, "cpu"))
    assert FIXED_TAPS[name].backward in patched.served


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("corners", [False, True])
@pytest.mark.parametrize("sizes", [(37, 64), (512, 224), (100, 333), (601, 599)])
def test_coordinates_round_as_in_the_forward_pass(sizes, corners, dtype, device):
    """A coordinate that is one last place off moves a weight by hundreds of its own."""
    old, new = sizes
    linear = resize_to((old,), new, "linear", align_corners=corners)
    if not (corners or dtype == torch.float64 or fuses_coordinates(device)):
        assert_same_taps(linear, dtype, device, places=old)  # a last place of the coordinate
        return
    assert_same_bytes(*assert_same_taps(linear, dtype, device))
    for mode, antialias in ("bicubic", False), ("bilinear", True), ("bicubic", True):
        case = resize_to((1, old), (1, new), mode, align_corners=corners, antialias=antialias)
        # CUDA may also fuse the steps to a window's ends, where a weight is nearly zero.
        assert_same_taps(case, dtype, device, places=24)


@pytest.mark.parametrize("factors", [(1.1, 1.1), (1.1, 2.0), (0.5, 1.1), (1.0, 1 / 3)])
@pytest.mark.parametrize("antialias", [False, True])
@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_a_factor_that_leaves_an_axis_its_size(mode, antialias, factors, device):
    case = resize((4, 6), mode, scale_factor=factors, antialias=antialias)
    assert_same_taps(case, torch.float32, device)


@given(data=st.data())
def test_any_resize_reads_the_pixels_of_its_forward_pass(data, device):
    mode = data.draw(st.sampled_from(["linear", "bilinear", "bicubic", "trilinear"]))
    dims = {"linear": 1, "trilinear": 3}.get(mode, 2)
    size = data.draw(st.tuples(*[st.integers(1, 24 // dims // dims + 2)] * dims))
    factors = data.draw(st.tuples(*(st.floats(1.001 / side, 3) for side in size)))
    case = resize(
        size,
        mode,
        scale_factor=factors,
        recompute_scale_factor=data.draw(st.booleans()),
        align_corners=data.draw(st.booleans()),
        antialias=dims == 2 and data.draw(st.booleans()),
    )
    # PyTorch's antialiased forward pass on the CPU repeats the first row of a one-column output.
    assume("_aa" not in case.backward or output_size(case)[1] > 1)
    assert_same_taps(case, torch.float64, device, places=64)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", FIXED_TAPS)
def test_fixed_taps_are_summed_exactly(name, dtype, device):
    case = FIXED_TAPS[name]
    # Times a weight of zero, which the reference leaves out, an infinity is NaN.
    kinds = HARD_KINDS if name in RESIZES else [*HARD_KINDS, "special"]
    grad = mixed_planes(1, 11, output_size(case), dtype, kinds)
    expected = exact_gradient(backward_weights(case, weight_type(dtype), device).cpu(), grad)
    expected = expected.reshape(1, -1, *case.size)
    grad = grad.to(device)
    try:
        gradient(case, grad)
    except NotImplementedError:
        assert device == "cpu"
        pytest.skip("PyTorch has no forward pass for this type on the CPU")
    for strategy in strategies_for(device):
        with must_run(strategy):
            for channels in 11, 8, 3, 1:
                for layout in torch.clone, channels_last:
                    result = gradient(case, layout(grad[:, :channels]))
                    assert_same_bytes(result, expected[:, :channels])


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", MAXIMA)
def test_selected_gradients_are_summed_exactly(name, dtype, device, patched):
    case = MAXIMA[name]
    x = torch.randn(2, 8, *case.size).to(device, dtype)
    x[0, :3] = x.new_tensor([0, -math.inf, math.nan]).view(-1, *[1] * len(case.size))
    for layout in torch.clone, channels_last:
        image = layout(x).requires_grad_()
        out, indices = case.forward(image)
        grad = mixed_planes(2, 8, out.shape[2:], dtype, [*HARD_KINDS, "special"])
        expected = exact_selected_gradient(indices, grad, math.prod(case.size)).view(x.shape)
        for grad_layout in torch.clone, channels_last:
            (result,) = torch.autograd.grad(out, image, grad_layout(grad).to(device), True)
            assert_same_bytes(result, expected)
    assert case.backward in patched.served


@pytest.mark.cuda
@pytest.mark.parametrize(
    "name", ["adaptive max 2d", "adaptive max 3d", "max", "max, dilated, ceil"]
)
@pytest.mark.parametrize(
    ("batch", "side", "width"),
    [((1, 1), 40, 40), ((3, 13), 23, 23), ((700, 3), 5, 5), ((1, 2), 4, 12_000)],
)
def test_tiles_of_rows_of_slices_and_of_planes(batch, side, width, name):
    """The widest rows fit no tile, and are scattered."""
    case = MAXIMA[name]
    check_against_scatter(case, (*batch, *[side] * (len(case.size) - 1), width))


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["fractional max 2d", "fractional max 3d"])
def test_fractional_pools_in_tiles_of_whole_planes(name):
    check_against_scatter(MAXIMA[name], (700, 3, *MAXIMA[name].size))


def check_against_scatter(case, shape):
    x = torch.randn(shape, device="cuda")
    for layout in torch.clone, channels_last:
        image = layout(x).requires_grad_()
        out, indices = case.forward(image)
        grad = torch.randn(out.shape, device="cuda")
        expected = torchops.scatter_add(
            torch.zeros_like(x).flatten(2), 2, indices.flatten(2), grad.flatten(2)
        )
        assert_same_bytes(torch.autograd.grad(out, image, grad)[0], expected.view(x.shape))


@pytest.mark.parametrize(
    ("case", "planes", "strategy"),
    [
        (resize_to((1, 1), (64, 64), "bilinear"), 2, "block_per_pixel"),
        (resize_to((2,), 3000, "linear"), 1, "block_per_pixel"),
        (resize((3, 3), "bilinear", scale_factor=8), 9, "lanes_per_pixel"),
        (pad((300,), (1100, 0), "replicate"), 1, "thread_per_pixel"),
        (adaptive("avg", (19, 3), (2, 2)), 9, "thread_per_pixel"),
        (adaptive("avg", (2, 300), (1, 7)), 8, "thread_per_pixel"),
    ],
)
def test_long_sums_and_wide_rows(case, planes, strategy, device):
    grad = mixed_planes(1, planes, output_size(case), torch.float32, ["wide", "cancelling"])
    weights = forward_weights(case, torch.float32, device).cpu()
    if "pool" in case.backward or not fuses_coordinates(device):
        weights = backward_weights(case, torch.float32, "cpu")
    expected = exact_gradient(weights, grad).reshape(1, -1, *case.size)
    for layout in torch.clone, channels_last:
        for forced in strategies_for(device):
            with must_run(forced):
                assert_same_bytes(gradient(case, layout(grad).to(device)), expected)
    torchops._C.begin_explaining()
    with torch.autograd.set_multithreading_enabled(False):
        gradient(case, grad.to(device))
    assert torchops._C.end_explaining()[0] == (strategy if device == "cuda" else "strips")


@pytest.mark.parametrize("name", ["bilinear x2", "reflect 2d", "adaptive average 3d"])
def test_strided_gradients_are_read_where_they_lie(name, device):
    case = FIXED_TAPS[name]
    size = output_size(case)
    wide = torch.randn(3, 17, *(2 * side for side in size), device=device)
    inside = tuple(slice(1, side + 1) for side in size)
    views = [
        wide[(slice(None), slice(1, None), *inside)],
        channels_last(wide)[(slice(None), slice(1, None), *inside)],
        wide[(slice(None), slice(1), *[slice(None, None, 2)] * len(size))],
        wide[(slice(1), slice(1), *inside)].expand(3, 8, *size),
        wide.flatten()[0].expand(3, 8, *size),
    ]
    for grad in views:
        assert_same_bytes(gradient(case, grad), gradient(case, grad.contiguous()))


@pytest.mark.parametrize("pool", [F.adaptive_avg_pool2d, F.adaptive_max_pool2d])
def test_three_reads_of_one_pixel_cancel(pool, device):
    x = torch.ones(1, 1, 1, 1, device=device, requires_grad=True)
    with torchops.patch(deterministic=True):
        pool(x, (1, 3)).backward(torch.tensor([[[[1e8, 1, -1e8]]]], device=device))
    assert x.grad.item() == 1


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("dims", [2, 3])
def test_max_unpool_keeps_the_last_writer(dims, dtype, device):
    values = torch.randn(2, 3, *[4] * dims).to(dtype)
    indices = torch.randint(5, values.shape)
    expected = torch.zeros(6, 8**dims, dtype=dtype)
    for plane, positions, row in zip(
        expected, indices.view(6, -1), values.view(6, -1), strict=True
    ):
        for position, value in zip(positions, row, strict=True):
            plane[position] = value
    unpool = getattr(F, f"max_unpool{dims}d")
    for layout in torch.clone, channels_last:
        with torchops.patch(deterministic=True):
            result = unpool(layout(values).to(device), layout(indices).to(device), 2)
        assert_same_bytes(result, expected.view(2, 3, *[8] * dims))
