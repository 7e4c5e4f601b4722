"""Sums that stay exact across chunks, until they are rounded."""

import copy
import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.types import Device

from . import _exact_sum_state
from ._compat.compiler import never_compiled
from ._fixed_point import FLOAT_TYPES, LIMB_BITS, FixedPoint, as_real, no_specials, planes_for

__all__ = ["ExactSum"]

# An addition moves a limb by at most 2^32, so this many leave an int64 far from overflow.
_ADDITIONS_PER_CARRY = 2**30


def wrapped_dim(op: str, dim: int, ndim: int) -> int:
    ndim = max(ndim, 1)
    if not -ndim <= operator.index(dim) < ndim:
        raise IndexError(f"{op}(): dim {dim} is out of range [{-ndim}, {ndim})")
    return dim % ndim


def wrapped_dims(op: str, dim: int | Sequence[int], ndim: int) -> list[int]:
    """As ``reduce_axis`` reads ``dim``: an empty list means all of them."""
    listed = dim if isinstance(dim, Sequence) else [dim]
    dims = [wrapped_dim(op, each, ndim) for each in listed]
    if len(set(dims)) < len(dims):
        raise RuntimeError(f"{op}(): dim {list(listed)} names a dimension twice")
    return dims if dims and ndim > 0 else list(range(ndim))


def _folded(tensor: torch.Tensor, first: int, end: int) -> torch.Tensor:
    """As (outer, length, inner), with dims ``first:end`` in the middle."""
    parts = (tensor.shape[:first], tensor.shape[first:end], tensor.shape[end:])
    return tensor.reshape([math.prod(part) for part in parts])


def _updatable(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.clone() if tensor.is_inference() else tensor


def _check_is_tensor(op: str, name: str, value: object) -> None:
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{op}(): {name} must be a tensor, got {type(value).__name__}")


class ExactSum:
    """A tensor of sums that are exact until ``round``, and start at zero.

    The result does not depend on how the terms were split into chunks, on their order, or on the
    device. Only the digits that the terms need are kept, so adding waits for the GPU to learn
    which. Autograd does not track it.
    """

    def __init__(
        self,
        shape: int | Sequence[int] = (),
        dtype: torch.dtype = torch.float32,
        device: Device = None,
    ) -> None:
        if dtype not in FLOAT_TYPES:
            raise TypeError(f"ExactSum(): dtype must be floating-point or complex, got {dtype}")
        self._shape = torch.empty(
            shape if isinstance(shape, Sequence) else [shape], device="meta"
        ).shape
        self._dtype = dtype
        count = self._shape.numel() * (2 if dtype.is_complex else 1)
        self._sums = FixedPoint(torch.zeros(0, count, dtype=torch.int64, device=device), None, 0)
        # In quanta, every sum is a multiple of 2^_low_bit and at most _bound in magnitude.
        self._low_bit = 0
        self._bound = 0
        self._additions = 0

    @property
    def shape(self) -> torch.Size:
        return self._shape

    @property
    def dtype(self) -> torch.dtype:
        return self._dtype

    @property
    def device(self) -> torch.device:
        return self._sums.digits.device

    def __repr__(self) -> str:
        return f"ExactSum({tuple(self.shape)}, {self.dtype}, '{self.device}')"

    def __copy__(self) -> "ExactSum":
        """Terms are added in place, so even a shallow copy needs its own sums."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _sums=copy.deepcopy(self._sums))
        return twin

    @never_compiled
    def add(self, chunk: torch.Tensor, dim: int | Sequence[int] | None = None) -> "ExactSum":
        """Add the sums of ``chunk`` over ``dim``: by default, over its extra leading dims."""
        self._check_terms("ExactSum.add", chunk)
        if dim is None:
            dims = list(range(chunk.dim() - len(self.shape)))
        else:
            dims = sorted(wrapped_dims("ExactSum.add", dim, chunk.dim()))
        kept = [size for each, size in enumerate(chunk.shape) if each not in dims]
        if kept != list(self.shape):
            raise RuntimeError(
                f"ExactSum.add(): a chunk of shape {list(chunk.shape)} summed over dims {dims} "
                f"has shape {kept}, expected {list(self.shape)}"
            )
        first = dims[0] if dims else 0
        together = range(first, first + len(dims))
        self._deposit(_folded(as_real(chunk).movedim(dims, list(together)), first, together.stop))
        return self

    @never_compiled
    def scatter_add(self, dim: int, index: torch.Tensor, src: torch.Tensor) -> "ExactSum":
        """Add ``src`` as ``Tensor.scatter_add_`` would. A bad index raises and changes nothing."""
        self._check_terms("scatter_add", src)
        _check_is_tensor("scatter_add", "index", index)
        dim = wrapped_dim("scatter_add", dim, len(self.shape))
        if index.device != self.device:
            raise RuntimeError(f"scatter_add(): index is on {index.device}, not on {self.device}")
        if index.numel() == 0:
            return self
        index, src = torch.atleast_1d(index, src)
        shape = list(self.shape) or [1]
        reached = [*index.shape[:dim], shape[dim], *index.shape[dim + 1 :]]
        same_dims = index.dim() == src.dim() == len(shape)
        if not same_dims or any(map(operator.gt, [*index.shape, *reached], [*src.shape, *shape])):
            raise RuntimeError(
                f"scatter_add(): index {list(index.shape)} must be no larger than src "
                f"{list(src.shape)}, and than the target {shape} apart from dim {dim}"
            )
        terms = as_real(src[tuple(map(slice, index.shape))])
        if reached != shape:
            corner = ExactSum(reached, self.dtype, self.device).scatter_add(dim, index, src)
            return self.merge(corner._padded(self.shape))
        if src.is_complex():
            index = index.unsqueeze(-1).expand(terms.shape)
        self._deposit(_folded(terms, dim, dim + 1), _folded(index, dim, dim + 1), shape[dim])
        return self

    @never_compiled
    def merge(self, other: "ExactSum") -> "ExactSum":
        """Add the sums of ``other``, which may be on any device and stays unchanged."""
        if not isinstance(other, ExactSum):
            raise TypeError(f"ExactSum.merge(): expected an ExactSum, got {type(other).__name__}")
        if (other.shape, other.dtype) != (self.shape, self.dtype):
            raise RuntimeError(
                f"ExactSum.merge(): {other} does not match {self} in shape and dtype"
            )
        specials = other._sums.specials
        self._reserve(other._low_bit, other._bound, 0, specials is not None)
        self._count_additions(1)
        aligned = other._sums.repacked(self._sums.low_bit, self._sums.end_bit)
        self._sums.digits.add_(aligned.digits.to(self.device))
        if specials is not None and self._sums.specials is not None:
            self._sums.specials.bitwise_or_(specials.to(self.device))
        return self

    @never_compiled
    def round(self, divisor: int = 1) -> torch.Tensor:
        """Return the sums over ``divisor``, rounded once. More terms may be added afterwards."""
        if not 0 < operator.index(divisor) < 2**63:
            raise ValueError(f"ExactSum.round(): divisor must be in [1, 2**63), got {divisor}")
        return self._sums.rounded(self.shape, self.dtype, divisor)

    def state_dict(self) -> dict[str, Any]:
        """Return a copy of the sums, on the CPU, that this and every later release can load."""
        return _exact_sum_state.save(self._sums, self.shape, self.dtype)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Replace the sums. ``ValueError`` refuses a damaged, newer or mismatched ``state``."""
        self._sums = _exact_sum_state.load(state, self.shape, self.dtype, self.device)
        self._low_bit = self._sums.low_bit
        self._bound = 1 << (self._sums.end_bit - 1) if len(self._sums.digits) else 0
        self._additions = 1

    def _check_terms(self, op: str, terms: torch.Tensor) -> None:
        _check_is_tensor(op, "the terms", terms)
        if (terms.dtype, terms.device) != (self.dtype, self.device):
            raise RuntimeError(
                f"{op}(): expected terms of {self.dtype} on {self.device}, "
                f"got {terms.dtype} on {terms.device}"
            )

    def _deposit(
        self, terms: torch.Tensor, index: torch.Tensor | None = None, slots: int = 1
    ) -> None:
        low_bit, high_bit, end_limb, special = torch.ops.detops._survey_terms(terms, index, slots)
        length = terms.size(1)
        self._reserve(low_bit, length << high_bit if high_bit else 0, end_limb, special)
        for start in range(0, length, _ADDITIONS_PER_CARRY):
            part = slice(start, start + _ADDITIONS_PER_CARRY)
            self._count_additions(min(length - start, _ADDITIONS_PER_CARRY))
            part_index = None if index is None else index[:, part]
            torch.ops.detops._deposit_terms(*self._sums[:3], terms[:, part], part_index, slots)

    def _reserve(self, low_bit: int, bound: int, end_limb: int, has_specials: bool) -> None:
        """Make room to add multiples of 2^low_bit that total at most ``bound``."""
        sums = self._sums
        if not torch.is_inference_mode_enabled():  # Inference tensors cannot be updated here.
            sums = sums._replace(
                digits=_updatable(sums.digits),
                specials=None if sums.specials is None else _updatable(sums.specials),
            )
        if bound > 0:
            low_bit = min(low_bit, self._low_bit) if self._bound else low_bit
            bound += self._bound
            if bound > 1 << (_exact_sum_state.max_bits(self.dtype) - 1):
                raise OverflowError("ExactSum: a sum cannot have more than about 2**63 terms")
            end_limb = max(end_limb, planes_for(bound.bit_length(), LIMB_BITS))
            span = (low_bit - low_bit % LIMB_BITS, max(end_limb * LIMB_BITS, sums.end_bit))
            if span != (sums.low_bit, sums.end_bit):
                sums = sums.repacked(*span)
            self._low_bit, self._bound = low_bit, bound
        if has_specials and sums.specials is None:
            sums = sums._replace(specials=no_specials(sums.digits.size(1), self.device))
        self._sums = sums

    def _count_additions(self, count: int) -> None:
        if self._additions + count > _ADDITIONS_PER_CARRY:
            self._sums = self._sums.repacked(self._sums.low_bit, self._sums.end_bit)
            self._additions = 1
        self._additions += count

    def _padded(self, shape: torch.Size) -> "ExactSum":
        """Grow to ``shape``, with zeros at the end of each dim."""
        parts = 2 if self.dtype.is_complex else 1

        def padded(planes: torch.Tensor) -> torch.Tensor:
            grown = planes.new_zeros(len(planes), *shape, parts)
            corner = grown[(slice(None), *map(slice, self.shape))]
            corner.copy_(planes.view(corner.shape))
            return grown.flatten(1)

        digits, specials, low_bit, _ = self._sums
        self._sums = FixedPoint(
            padded(digits), None if specials is None else padded(specials), low_bit
        )
        self._shape = shape
        return self
