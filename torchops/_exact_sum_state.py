"""The stored form of an ExactSum. docs/distributed.md defines it; every version stays readable."""

import ctypes
import hashlib
import math
from collections.abc import Mapping
from typing import Any

import torch

from ._fixed_point import LIMB_BITS, SPECIAL_PLANES, FixedPoint, planes_for

VERSION = 1
_FIELDS = {
    "version": int,
    "dtype": str,
    "shape": list,
    "exponent": int,
    "digits": torch.Tensor,
    "specials": torch.Tensor,
    "checksum": str,
}
_HEADROOM_BITS = 64


def _quantum(dtype: torch.dtype) -> int:
    """The exponent of the smallest subnormal."""
    info = torch.finfo(dtype)
    return round(math.log2(info.tiny) + math.log2(info.eps))


def max_bits(dtype: torch.dtype) -> int:
    """The width of ExactSum<T> in csrc/core/numeric/exact_sum.h."""
    range_bits = math.frexp(torch.finfo(dtype).max)[1] - _quantum(dtype)
    return planes_for(range_bits + _HEADROOM_BITS, LIMB_BITS) * LIMB_BITS


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _checksum(state: Mapping[str, Any]) -> str:
    words = [
        state["version"],
        state["dtype"],
        state["exponent"],
        len(state["digits"]),
        *state["shape"],
    ]
    digest = hashlib.sha256(" ".join(map(str, words)).encode() + b"\n")
    for name in ("digits", "specials"):
        tensor = state[name].cpu().contiguous()
        digest.update((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr()))
    return digest.hexdigest()


def save(sums: FixedPoint, shape: torch.Size, dtype: torch.dtype) -> dict[str, Any]:
    # With a limb to spare, the last one is the sign alone. Trimming then gives equal sums one form.
    digits = sums.repacked(sums.low_bit, sums.end_bit + LIMB_BITS).digits.int().cpu()
    first, end = 0, len(digits)
    while first < end and not digits[first].any():
        first += 1
    while end - first > 1 and torch.equal(digits[end - 1], digits[end - 2] >> (LIMB_BITS - 1)):
        end -= 1
    specials = torch.zeros(digits.size(1), dtype=torch.uint8, device="cpu")
    for bit, plane in enumerate([] if sums.specials is None else sums.specials.cpu()):
        specials |= plane << bit
    state = {
        "version": VERSION,
        "dtype": _name(dtype),
        "shape": list(shape),
        "exponent": _quantum(dtype) + (sums.low_bit + first * LIMB_BITS if first < end else 0),
        "digits": digits[first:end].clone(),
        "specials": specials,
    }
    return state | {"checksum": _checksum(state)}


def _refusal(reason: str) -> ValueError:
    return ValueError(f"ExactSum.load_state_dict(): {reason}")


def _check_intact(state: Mapping[str, Any]) -> None:
    version = state.get("version") if isinstance(state, Mapping) else None
    if type(version) is not int or version < 1:
        raise _refusal("the state is damaged, or not an ExactSum's: it has no format version")
    if version > VERSION:
        raise _refusal(
            f"the state has format version {version}, but this torchops reads up to {VERSION}; "
            "upgrade torchops"
        )
    for name, kind in _FIELDS.items():
        if not isinstance(state.get(name), kind):
            raise _refusal(f"the state is damaged: {name!r} is missing or not a {kind.__name__}")
    for name, dtype, ndim in (("digits", torch.int32, 2), ("specials", torch.uint8, 1)):
        tensor = state[name]
        if (tensor.dtype, tensor.dim(), tensor.layout, tensor.is_meta) != (
            dtype,
            ndim,
            torch.strided,
            False,
        ):
            raise _refusal(f"the state is damaged: {name!r} is not a {ndim}-D tensor of {dtype}")
    if state["checksum"] != _checksum(state):
        raise _refusal("the state is damaged: its checksum does not match")


def load(
    state: Mapping[str, Any], shape: torch.Size, dtype: torch.dtype, device: torch.device
) -> FixedPoint:
    _check_intact(state)
    if (state["shape"], state["dtype"]) != (list(shape), _name(dtype)):
        raise _refusal(
            f"the state holds {state['dtype']} sums of shape {state['shape']}, "
            f"expected {_name(dtype)} and {list(shape)}"
        )
    digits, flags = state["digits"].to(device), state["specials"].to(device)
    low_bit = state["exponent"] - _quantum(dtype)
    count = shape.numel() * (2 if dtype.is_complex else 1)
    in_range = low_bit in range(0, max_bits(dtype) - len(digits) * LIMB_BITS + 1, LIMB_BITS)
    if (
        not in_range
        or (digits.size(1), len(flags)) != (count, count)
        or (flags >> SPECIAL_PLANES).any()
    ):
        raise _refusal("the state is damaged: its fields contradict each other")
    digits = digits.long().contiguous()
    digits[:-1] &= (1 << LIMB_BITS) - 1
    specials = (
        torch.stack([flags >> bit & 1 for bit in range(SPECIAL_PLANES)]) if flags.any() else None
    )
    return FixedPoint(digits, specials, low_bit)
