"""Small calls of the image operators, and the slow reference for their gradients."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from exact import exact_sum, tensor_of


class Case(NamedTuple):
    size: tuple[int, ...]  # of one plane
    forward: Callable
    backward: str  # its name in Patch.served


def resize(size, mode, **options):
    prefix, suffix = ("_", "_aa") if options.get("antialias") else ("", "")
    name = f"{prefix}upsample_{mode}{len(size)}d{suffix}_backward"
    return Case(size, partial(F.interpolate, mode=mode, **options), name)


def resize_to(size, new_size, mode, **options):
    case = resize(size, mode, **options)
    return case._replace(forward=partial(case.forward, size=new_size))


def pad(size, padding, mode):
    name = {"reflect": "reflection", "replicate": "replication"}[mode]
    return Case(size, partial(F.pad, pad=padding, mode=mode), f"{name}_pad{len(size)}d_backward")


def adaptive(kind, size, new_size, **options):
    name = f"adaptive_{kind}_pool{len(size)}d"
    forward = partial(getattr(F, name), output_size=new_size, **options)
    return Case(size, forward, f"{'_' if kind == 'avg' else ''}{name}_backward")


def average(size, *args, **options):
    return Case(size, lambda x: F.avg_pool3d(x, *args, **options), "avg_pool3d_backward")


def maximum(size, *args, **options):
    def forward(x):
        return F.max_pool3d(x, *args, return_indices=True, **options)

    return Case(size, forward, "max_pool3d_with_indices_backward")


def fractional(size, new_size):
    name = f"fractional_max_pool{len(size)}d"

    def forward(x):
        samples = x.new_full((*x.shape[:2], len(size)), 0.25)
        return getattr(F, name)(x, 3, new_size, return_indices=True, _random_samples=samples)

    return Case(size, forward, f"{name}_backward")


RESIZES = {
    "linear up": resize_to((5,), 23, "linear"),
    "linear down, corners": resize_to((23,), 7, "linear", align_corners=True),
    "bilinear x2": resize((3, 4), "bilinear", scale_factor=2),
    "bilinear by factors": resize((5, 7), "bilinear", scale_factor=(1.7, 0.6)),
    "bilinear from one pixel": resize_to((1, 1), (9, 11), "bilinear"),
    "bilinear to one row, corners": resize_to((4, 3), (1, 8), "bilinear", align_corners=True),
    "bicubic up": resize_to((3, 5), (7, 8), "bicubic"),
    "bicubic down, corners": resize_to((7, 2), (3, 5), "bicubic", align_corners=True),
    "trilinear": resize_to((2, 3, 4), (5, 2, 6), "trilinear"),
    "antialiased bilinear": resize_to((9, 4), (2, 7), "bilinear", antialias=True),
    "antialiased bicubic": resize((8, 7), "bicubic", scale_factor=(0.4, 1.3), antialias=True),
    "antialiased, corners": resize_to(
        (6, 5), (1, 3), "bicubic", antialias=True, align_corners=True
    ),
}
PADS = {
    "reflect 1d, three readers": pad((4,), (3, 3), "reflect"),
    "reflect 2d": pad((4, 5), (2, 1, 0, 3), "reflect"),
    "reflect 2d, cropped": pad((5, 6), (-2, 3, 2, -1), "reflect"),
    "reflect 3d": pad((2, 3, 3), (1, 2, 2, 0, 1, 1), "reflect"),
    "replicate 1d, long": pad((3,), (70, 2), "replicate"),
    "replicate 2d, cropped": pad((4, 5), (-1, 4, 3, -2), "replicate"),
    "replicate 3d": pad((1, 2, 3), (1, 2, 0, 2, 2, 1), "replicate"),
}
AVERAGES = {
    "adaptive average 2d": adaptive("avg", (7, 3), (3, 5)),
    "adaptive average 3d": adaptive("avg", (3, 5, 2), (2, 3, 3)),
    "average": average((3, 4, 5), 3, 2, 1),
    "average, ceil": average((3, 4, 4), 3, 2, 1, ceil_mode=True),
    "average without padding": average((3, 4, 4), 3, (1, 2, 2), 1, True, count_include_pad=False),
    "average with gaps, divisor": average((2, 3, 7), 2, (1, 1, 4), divisor_override=-7),
}
FIXED_TAPS = RESIZES | PADS | AVERAGES
# These return the saved indices too.
MAXIMA = {
    "adaptive max 2d": adaptive("max", (7, 2), (3, 7), return_indices=True),
    "adaptive max 3d": adaptive("max", (3, 5, 2), (2, 3, 5), return_indices=True),
    "max": maximum((3, 4, 5), 3, 1, 1),
    "max, dilated, ceil": maximum((4, 5, 6), 2, (1, 2, 2), 1, 2, ceil_mode=True),
    "fractional max 2d": fractional((7, 8), (5, 5)),
    "fractional max 3d": fractional((5, 6, 5), (2, 3, 2)),
}
CASES = FIXED_TAPS | MAXIMA


def output_of(case, x):
    result = case.forward(x)
    return result[0] if isinstance(result, tuple) else result


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def gradient(case, grad):
    """For fixed taps, which do not depend on the input."""
    x = grad.new_zeros(*grad.shape[:2], *case.size).requires_grad_()
    return torch.autograd.grad(case.forward(x), x, grad)[0]


def one_hot_planes(size, dtype, device):
    return torch.eye(math.prod(size), dtype=dtype, device=device).view(1, -1, *size)


def forward_weights(case, dtype, device):
    """(outputs, inputs): what the forward pass makes of each input pixel."""
    return case.forward(one_hot_planes(case.size, dtype, device))[0].flatten(1).T


def backward_weights(case, dtype, device):
    """The same from the backward pass, in which each of these sums has one term."""
    size = case.forward(torch.zeros(1, 1, *case.size)).shape[2:]
    return gradient(case, one_hot_planes(size, dtype, device))[0].flatten(1)


def exact_gradient(weights, grad):
    """(planes, inputs): each weight times its gradient in the weights' type, summed exactly."""
    planes = grad.cpu().flatten(2).flatten(0, 1).to(weights.dtype)
    columns = [(column[column != 0] * planes[:, column != 0]).tolist() for column in weights.T]
    sums = [[exact_sum(terms, grad.dtype) for terms in column] for column in columns]
    return tensor_of(sums, grad.dtype).T


def exact_selected_gradient(indices, grad, inputs):
    planes = zip(*(t.flatten(2).flatten(0, 1).tolist() for t in (indices, grad)), strict=True)
    sums = []
    for positions, values in planes:
        terms = [[] for _ in range(inputs)]
        for position, value in zip(positions, values, strict=True):
            terms[position].append(value)
        sums.append([exact_sum(each, grad.dtype) for each in terms])
    return tensor_of(sums, grad.dtype)
