"""Inputs from integer arithmetic alone, so that no generator or math library can change them."""

import math
import zlib

import torch

# Significant bits, and the binades that the values span: enough that a rounded sum would differ.
FORMATS = {
    torch.float16: (11, 10),
    torch.bfloat16: (8, 40),
    torch.float32: (24, 40),
    torch.float64: (53, 90),
}
FLOATS = list(FORMATS)
COMPLEX = [torch.complex64, torch.complex128]
INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
ORDERED = [*FLOATS, *INTEGERS, torch.bool]
ALL = [*ORDERED, *COMPLEX]


def _cast(doubles, dtype):
    """Every value fits exactly, but the bits that a cast gives a NaN depend on the CPU."""
    words = {2: torch.int16, 4: torch.int32, 8: torch.int64}[dtype.itemsize]
    infinity = torch.tensor(math.inf, dtype=dtype).view(words).item()
    quiet_nan = infinity | 1 << (FORMATS[dtype][0] - 2)
    return doubles.to(dtype).view(words).masked_fill(doubles.isnan(), quiet_nan).view(dtype)


class Inputs:
    """A stream of tensors that depends on `name` alone.

    The `style` of floats is "wide", "near_one" for products, "powers" of two where PyTorch's own
    products and quotients must be exact, "ties", or "edges" with zeros, subnormals and infinities.
    """

    def __init__(self, name, dtype, device):
        self.dtype, self.device = dtype, device
        self._position = zlib.crc32(name.encode())

    def _below(self, limit, shape):
        count = math.prod(shape)
        words = torch.arange(self._position, self._position + count)
        self._position += count
        for _ in range(3):  # The multiplier has 27 bits, so no product overflows.
            words &= 0xFFFFFFFF
            words = (words ^ (words >> 16)) * 0x45D9F3B
        return ((words >> 16) % 2**31 % limit).view(shape)

    def index(self, slots, *shape):
        return self._below(slots, shape).to(self.device)

    def offsets(self, groups, count):
        inner = sorted(self._below(count, (groups - 1,)).tolist())
        return torch.tensor([0, *inner, count], device=self.device)

    def _choice(self, options, shape):
        return torch.tensor(options, dtype=torch.float64)[self._below(len(options), shape)]

    def _floats(self, dtype, shape, style):
        bits, binades = FORMATS[dtype]
        if style == "powers":
            return self._choice([0.5, 1, 2, -1], shape)
        if style == "ties":
            return self._choice([-3, -1, 1, 2, 5], shape)
        if style == "edges":
            info = torch.finfo(dtype)
            finite = [0.0, 1.0, info.eps / 2, info.tiny, info.tiny * info.eps, info.max]
            signed = [*finite, *(-each for each in finite)]
            return self._choice([*signed * 4, math.inf, -math.inf, math.nan], shape)
        fraction = (self._below(2**26, shape) << 26 | self._below(2**26, shape)) >> (53 - bits)
        significand = (fraction + 2 ** (bits - 1)).double()
        exponents = (-1, 0) if style == "near_one" else range(-binades // 2, binades // 2)
        scales = [math.ldexp(sign, each + 1 - bits) for each in exponents for sign in (1, -1)]
        return significand * self._choice(scales, shape)

    def values(self, *shape, style="wide"):
        if self.dtype.is_complex:
            real = self.dtype.to_real()
            made = torch.view_as_complex(_cast(self._floats(real, (*shape, 2), style), real))
        elif self.dtype.is_floating_point:
            made = _cast(self._floats(self.dtype, shape, style), self.dtype)
        elif self.dtype == torch.bool:
            made = self._below(2, shape)
        else:
            bits = torch.iinfo(self.dtype).bits
            made = (self._below(2**31, shape) << 32 | self._below(2**31, shape)) - 2**62
            made = (made >> max(63 - bits, 0)) + (0 if self.dtype.is_signed else 128)
            if style == "near_one":  # Even factors would soon wrap a product to zero.
                made |= 1
        return made.to(self.dtype).to(self.device)

    def leaf(self, *shape, style="wide"):
        return self.values(*shape, style=style).requires_grad_()

    def gradients(self, result, *leaves):
        return torch.autograd.grad(result, leaves, self.values(*result.shape))
