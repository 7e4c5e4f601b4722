"""The two halves of a k-means step, in stock PyTorch and with torchops."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

detops = torch.ops.detops


class Method(NamedTuple):
    # (distances of points × centres) -> each point's nearest centre
    nearest: Callable[[Tensor], Tensor]
    # (centres, labels, points) -> each cluster's sum, or its mean; an empty one keeps its centre
    sums: Callable[[Tensor, Tensor, Tensor], Tensor]
    means: Callable[[Tensor, Tensor, Tensor], Tensor]


def stock_sums(centres: Tensor, labels: Tensor, points: Tensor) -> Tensor:
    return torch.zeros_like(centres).scatter_add_(0, labels[:, None].expand_as(points), points)


def stock_means(centres: Tensor, labels: Tensor, points: Tensor) -> Tensor:
    # Faster than scatter_reduce's mean, which counts every column apart.
    counts = torch.bincount(labels, minlength=len(centres))[:, None]
    return torch.where(counts > 0, stock_sums(centres, labels, points) / counts, centres)


def exact_sums(centres: Tensor, labels: Tensor, points: Tensor) -> Tensor:
    index = labels[:, None].expand_as(points)
    return detops.scatter_add_(torch.zeros_like(centres), 0, index, points)


def exact_means(centres: Tensor, labels: Tensor, points: Tensor) -> Tensor:
    index = labels[:, None].expand_as(points)
    return detops.det_scatter(centres, 0, index, points, "mean", include_self=False)


STOCK = Method(lambda distances: distances.argmin(1), stock_sums, stock_means)
EXACT = Method(lambda distances: detops.argreduce(distances, 1, "min")[1], exact_sums, exact_means)
