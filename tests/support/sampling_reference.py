"""The slow reference for grid_sample and roi_align: every term is listed, then summed exactly.

Terms are computed in float32, or float64 for float64. Positions are computed without fused steps,
so the tests give coordinates with few enough bits that no step rounds, on any device.
"""

import itertools
import math
from collections import defaultdict

import numpy as np
import torch
from exact import exact_sum, tensor_of


def real_type(dtype):
    return np.float64 if dtype == torch.float64 else np.float32


def as_reals(tensor):
    return tensor.detach().cpu().double().numpy().astype(real_type(tensor.dtype))


def summed(terms, shape, dtype):
    """`terms` maps an index to a list."""
    sums = [exact_sum([float(t) for t in terms[index]], dtype) for index in np.ndindex(*shape)]
    return tensor_of(sums, dtype).view(shape)


def padded(position, size, padding, align):
    """The position inside the image, and its derivative."""
    if padding == "zeros":
        return position, 1
    direction = 1
    if padding == "reflection":
        low, span = (0, size - 1) if align else (-0.5, size)
        folded = (position - low) % (2 * span) if span else 0
        position, direction = (low + folded, 1) if folded < span else (low + 2 * span - folded, -1)
    return min(max(position, 0), size - 1), direction * (0 < position < size - 1)


def cubic(distance, real):
    """Keys's kernel and its derivative."""
    a, d = real(-0.75), real(distance)
    if d <= 1:
        return ((a + 2) * d - (a + 3)) * d * d + 1, (3 * (a + 2) * d - 2 * (a + 3)) * d
    return ((a * d - 5 * a) * d + 8 * a) * d - 4 * a, (3 * a * d - 10 * a) * d + 8 * a


def axis_taps(coordinate, size, mode, padding, align, real):
    """A list of (pixel, weight, slope), and the position's derivative by the coordinate."""
    scale = (size - align) / 2
    position = (float(coordinate) + 1) * scale - (0 if align else 0.5)
    if mode == "bicubic":
        taps = []
        for k, tap in enumerate(range(math.floor(position) - 1, math.floor(position) + 3)):
            weight, slope = cubic(abs(position - tap), real)
            taps.append(
                (int(padded(tap, size, padding, align)[0]), weight, slope if k < 2 else -slope)
            )
        return taps, real(scale)
    position, direction = padded(position, size, padding, align)
    if mode == "nearest":
        return [(round(position), real(1), real(0))], real(0)
    below = math.floor(position)
    fraction = real(position - below)
    taps = [(below, 1 - fraction, real(-1)), (below + 1, fraction, real(1))]
    return taps, real(direction * scale)


def pixel_weights(taps, size):
    weights = {}
    for pixel, weight, _ in taps:
        if 0 <= pixel < size:
            weights[pixel] = weights[pixel] + weight if pixel in weights else weight
    return weights


def slopes(image, axes, along):
    """The derivative of each interpolated channel. `axes` has the taps of x first."""
    if not axes:
        return image
    parts = []
    for pixel, weight, slope in axes[-1]:
        plane = image[:, pixel] if 0 <= pixel < image.shape[1] else np.zeros_like(image[:, 0])
        parts.append(
            (slope if along == len(axes) - 1 else weight) * slopes(plane, axes[:-1], along)
        )
    return sum(parts[1:], parts[0])


@np.errstate(all="ignore")
def grid_sample_gradients(gradient, x, grid, mode, padding, align):
    real, sizes = real_type(x.dtype), x.shape[:1:-1]
    gradients, images, points = as_reals(gradient), as_reals(x), as_reals(grid)
    for_input, for_grid = defaultdict(list), defaultdict(list)
    for n, *point in np.ndindex(*grid.shape[:-1]):
        row = gradients[(n, slice(None), *point)]
        axes, scales = zip(
            *(
                axis_taps(coordinate, size, mode, padding, align, real)
                for coordinate, size in zip(points[(n, *point)], sizes, strict=True)
            ),
            strict=True,
        )
        read = [pixel_weights(taps, size).items() for taps, size in zip(axes, sizes, strict=True)]
        for corner in itertools.product(*read):
            pixel, weights = zip(*corner, strict=True)
            for channel, term in enumerate(math.prod(weights) * row):
                for_input[(n, channel, *pixel[::-1])].append(term)
        for along, scale in enumerate(scales if all(read) and mode != "nearest" else ()):
            for_grid[(n, *point, along)] = slopes(images[n], axes, along) * scale * row
    return summed(for_input, x.shape, x.dtype), summed(for_grid, grid.shape, x.dtype)


def bin_weights(low, high, size, bins, ratio, aligned, dtype):
    """For each bin along one axis, the weights of its pixels; and the samples in a bin."""
    real = real_type(dtype)

    def step(value):
        return real(torch.tensor(float(value), dtype=torch.float64).to(dtype).item())

    length = step(high - low) if aligned else max(step(high - low), real(1))
    width = step(length / real(bins))
    samples = ratio if ratio > 0 else max(math.ceil(width), 0)
    found = [defaultdict(real) for _ in range(bins)]
    for number, i in itertools.product(range(bins), range(samples)):
        origin = step(low + step(real(number) * width))
        at = step(origin + step(step(real(i + 0.5) * width) / real(samples)))
        if -1 <= at <= size:
            at = min(max(at, real(0)), real(size - 1))
            fraction = at - real(int(at))
            found[number][int(at)] += 1 - fraction
            if int(at) + 1 < size:
                found[number][int(at) + 1] += fraction
    return found, samples


@np.errstate(all="ignore")
def roi_align_gradient(gradient, rois, shape, scale, ratio, aligned):
    real, terms = real_type(rois.dtype), defaultdict(list)
    corners = as_reals(rois[:, 1:] * scale - 0.5 * aligned)
    for image, (x1, y1, x2, y2), rows in zip(rois[:, 0], corners, as_reals(gradient), strict=True):
        ys, tall = bin_weights(y1, y2, shape[2], rows.shape[1], ratio, aligned, rois.dtype)
        xs, wide = bin_weights(x1, x2, shape[3], rows.shape[2], ratio, aligned, rois.dtype)
        for i, j in np.ndindex(*rows.shape[1:]):
            for (y, down), (x, across) in itertools.product(ys[i].items(), xs[j].items()):
                for channel, term in enumerate(down * across / real(tall * wide) * rows[:, i, j]):
                    terms[int(image), channel, y, x].append(term)
    return summed(terms, shape, rois.dtype)
