"""The slow reference for sums over dim 0."""

import math

import torch
from exact import exact_sum, tensor_of


def column_sums(x, divisor=1):
    if x.is_complex():
        return torch.view_as_complex(column_sums(torch.view_as_real(x), divisor))
    columns = x.reshape(len(x), math.prod(x.shape[1:])).T.tolist()
    return tensor_of([exact_sum(c, x.dtype, divisor) for c in columns], x.dtype).view(x.shape[1:])
