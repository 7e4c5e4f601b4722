"""Steps that the composite functions share."""

import math

import torch
from torch import Tensor

from .._shared import (
    resized,
)
from ..utils import broadcast


def _widened(src: Tensor) -> Tensor:
    """Sums of powers or squares soon pass float16's 65504, though the results stay small."""
    return src.float() if src.dtype == torch.float16 else src


def _narrowed(result: Tensor, src: Tensor) -> Tensor:
    """Undoes `_widened`, except under CUDA autocast, where `exp` gives float32 anyway."""
    autocast = src.is_cuda and torch.is_autocast_enabled()
    return result.half() if src.dtype == torch.float16 and not autocast else result


def _peaks(
    op: str, src: Tensor, index: Tensor, dim: int, size: int, empty: float = -math.inf
) -> Tensor:
    """Each slot's maximum, or `empty`. It cancels out of the results, so it needs no gradient."""
    if not src.is_floating_point():
        raise ValueError(f"{op}(): src must have a floating-point dtype")
    start = src.new_full(resized(src, dim, size), empty)
    expanded, takes_part = broadcast(index, src, dim), empty == -math.inf
    return torch.ops.detops._scatter(start, dim, expanded, src.detach(), "amax", takes_part, op)


def _shifts(peaks: Tensor) -> Tensor:
    """What to subtract before `exp`. Subtracting an infinity would make NaN."""
    return peaks.masked_fill(peaks.isinf(), 0)
