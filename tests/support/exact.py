"""The slow reference: Python's integers and fractions, compared by bytes."""

import contextlib
import math
from fractions import Fraction

import pytest
import torch

import torchops

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
COMPLEX = [torch.complex64, torch.complex128]
INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
COMPUTED_NAN = {
    torch.float16: 0x7E00,
    torch.bfloat16: 0x7FC0,
    torch.float32: 0x7FC00000,
    torch.float64: 0x7FF8000000000000,
}
DATA_KINDS = ["normal", "ties", "wide", "cancelling", "subnormal", "huge", "special"]


def format_of(dtype):
    """(bits of precision, exponent of the smallest subnormal, exponent just past the largest)."""
    info = torch.finfo(dtype)
    precision = 2 - math.frexp(info.eps)[1]
    return precision, math.frexp(info.tiny)[1] - precision, math.frexp(info.max)[1]


def round_once(value, dtype):
    """The `dtype` value nearest to a Fraction, ties to even, as a Python float."""
    if value == 0:
        return 0.0
    precision, quantum, limit = format_of(dtype)
    size = abs(value)
    exponent = size.numerator.bit_length() - size.denominator.bit_length()
    exponent += size >= Fraction(2) ** exponent
    last_place = max(exponent - precision, quantum)
    units = round(size / Fraction(2) ** last_place)
    overflows = units.bit_length() + last_place > limit
    magnitude = math.inf if overflows else math.ldexp(units, last_place)
    return -magnitude if value < 0 else magnitude


def total(terms):
    """The exact sum of floats: a Fraction, or a float if it is NaN or infinite."""
    specials = [term for term in terms if not math.isfinite(term)]
    if specials:
        return sum(specials)
    ratios = (term.as_integer_ratio() for term in terms)
    return Fraction(sum(top << (1075 - bottom.bit_length()) for top, bottom in ratios), 1 << 1074)


def exact_sum(terms, dtype, count=1):
    """The exact sum of floats over `count`, rounded once."""
    value = total(terms)
    return value if isinstance(value, float) else round_once(value / count, dtype)


def tree_product(terms):
    """The fixed pairwise product of floats or complex numbers, in double precision."""
    while len(terms) > 1:
        paired = [a * b for a, b in zip(terms[::2], terms[1::2], strict=False)]
        terms = paired + list(terms[2 * len(paired) :])
    return terms[0]


def bits_of(tensor, device="cpu"):
    tensor = tensor.detach().to(device).resolve_conj().resolve_neg()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor)
    return tensor.view(BITS[tensor.element_size()])


def tensor_of(values, dtype):
    """Floats that `dtype` holds exactly, as a tensor in which each NaN is the computed NaN."""
    tensor = torch.tensor(values, dtype=torch.float64).to(dtype)
    bits_of(tensor)[tensor.isnan()] = COMPUTED_NAN[dtype]
    return tensor


def assert_same_bytes(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    actual_bits, expected_bits = (
        bits_of(actual, expected.device),
        bits_of(expected, expected.device),
    )
    if torch.equal(actual_bits, expected_bits):
        return
    wrong = (actual_bits != expected_bits).nonzero()
    first = tuple(wrong[0].tolist())
    element = first[: actual.dim()]
    raise AssertionError(
        f"{len(wrong)} of {actual_bits.numel()} differ; at {first}: "
        f"{actual[element].item()!r} ({actual_bits[first].item():#x}), "
        f"expected {expected[element].item()!r} ({expected_bits[first].item():#x})"
    )


@contextlib.contextmanager
def raises_index_error(match):
    """The block meets a bad index, which the CPU raises at once and a GPU records."""
    with pytest.raises(IndexError, match=match):
        yield
        torchops.raise_pending_errors()


def make_data(shape, dtype, kind="normal"):
    """A CPU tensor that stresses one part of exact summation. `kind` applies to floats alone."""
    if dtype == torch.bool:
        return torch.rand(shape) < 0.3
    if dtype.is_complex:
        return torch.view_as_complex(make_data((*shape, 2), dtype.to_real(), kind))
    if not dtype.is_floating_point:
        raw = torch.randint(256, (math.prod(shape) * dtype.itemsize,), dtype=torch.uint8)
        return raw.view(dtype).reshape(shape)

    precision, quantum, limit = format_of(dtype)

    def pick(values):
        return torch.tensor(values, dtype=torch.float64)[torch.randint(len(values), shape)]

    signs = pick([-1.0, 1.0])
    fractions = signs * (1 + torch.rand(shape, dtype=torch.float64) * 0.98)
    if kind == "normal":
        values = torch.randn(shape, dtype=torch.float64)
    elif kind == "ties":
        values = signs * pick([1.0, 3.0, 2.0**-precision, 2.0 ** (1 - precision), 2.0**quantum])
    elif kind == "wide":
        values = fractions * pick([2.0**e for e in range(quantum, limit - 1)])
    elif kind == "cancelling":
        large = signs * pick([2.0 ** (limit - 6), 2.0 ** (limit // 2)])
        values = torch.where(torch.rand(shape) < 0.6, large, fractions * pick([1.0, 2.0**-9]))
    elif kind == "subnormal":
        values = signs * pick([k * 2.0**quantum for k in (0, 1, 2, 3, 2**precision - 1)])
    elif kind == "huge":
        values = signs * pick([torch.finfo(dtype).max, 2.0 ** (limit - 1 - precision), 1.0])
    elif kind == "special":
        values = signs * pick([0.0] * 20 + [1.0] * 20 + [math.inf, math.inf, math.nan])
    else:
        raise ValueError(f"unknown kind {kind!r}")
    return values.to(dtype)
