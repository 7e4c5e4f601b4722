"""A flat array of exact sums, as the kernels of csrc/core/numeric/exact_sum_array.h see it.

Bit positions count up from the smallest subnormal of the floating-point type.
"""

from typing import NamedTuple

import torch

LIMB_BITS = 32
SPECIAL_PLANES = 3  # +inf, -inf, NaN
_REAL_TYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
FLOAT_TYPES = (*_REAL_TYPES, torch.complex32, torch.complex64, torch.complex128)


def as_real(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.detach()
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def no_specials(sums: int, device: torch.device) -> torch.Tensor:
    return torch.zeros(SPECIAL_PLANES, sums, dtype=torch.uint8, device=device)


def planes_for(bits: int, digit_bits: int) -> int:
    return -(-bits // digit_bits)


class FixedPoint(NamedTuple):
    """Sum ``s`` totals ``digits[p, s] << (low_bit + p * digit_bits)`` over the planes ``p``."""

    digits: torch.Tensor
    specials: torch.Tensor | None
    low_bit: int
    digit_bits: int = LIMB_BITS

    @property
    def end_bit(self) -> int:
        return self.low_bit + len(self.digits) * self.digit_bits

    def repacked(self, low_bit: int, end_bit: int, digit_bits: int = LIMB_BITS) -> "FixedPoint":
        """New digits, with their carries made. The bits between the two must hold every sum."""
        planes = planes_for(end_bit - low_bit, digit_bits)
        digits = torch.ops.detops._repack_sums(
            self.digits, self.low_bit, self.digit_bits, planes, low_bit, digit_bits
        )
        return FixedPoint(digits, self.specials, low_bit, digit_bits)

    def rounded(
        self,
        shape: torch.Size,
        dtype: torch.dtype,
        divisor: int = 1,
        onto: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """The sums over ``divisor``, or added to ``onto`` as a scatter would."""
        addend = None if onto is None else as_real(onto)
        values = torch.ops.detops._round_sums(*self, dtype.to_real(), divisor, addend)
        return values.view(dtype).view(shape)
