import hashlib
import io
import math
import struct

import pytest
import torch
from exact import DATA_KINDS, FLOATS, assert_same_bytes, make_data

from torchops import ExactSum
from torchops._exact_sum_state import _checksum

# The sums 2^40 + 2^-20, -1.5, +inf beside 1, and NaN. Every later release must load this.
VERSION_1 = {
    "version": 1,
    "dtype": "float32",
    "shape": [2, 2],
    "exponent": -21,
    "digits": torch.tensor([[2, -3 << 20, 1 << 21, 0], [1 << 29, -1, 0, 0]], dtype=torch.int32),
    "specials": torch.tensor([0, 0, 1, 4], dtype=torch.uint8),
    "checksum": "3699b6ca1020d1d3fe8d3819f3535d643e1523a93cf5b57d3789fc39f75f48d3",
}
VERSION_1_TERMS = torch.tensor([[[2.0**40, -1], [math.inf, math.nan]], [[2.0**-20, -0.5], [1, 0]]])


def plain(state):
    return {
        key: value.tolist() if torch.is_tensor(value) else value for key, value in state.items()
    }


def test_loads_version_1(device):
    total = ExactSum((2, 2), device=device)
    total.load_state_dict(VERSION_1)
    total.add(torch.tensor([[-(2.0**40), 0], [0, 0]], device=device))
    assert_same_bytes(total.round(), torch.tensor([[2.0**-20, -1.5], [math.inf, math.nan]]))


def test_writes_version_1(device):
    total = ExactSum((2, 2), device=device).add(VERSION_1_TERMS.to(device))
    assert plain(total.state_dict()) == plain(VERSION_1)


def test_the_checksum_is_the_documented_one():
    digits = struct.pack("<8i", *VERSION_1["digits"].flatten().tolist())
    hashed = b"1 float32 -21 2 2 2\n" + digits + bytes([0, 0, 1, 4])
    assert VERSION_1["checksum"] == hashlib.sha256(hashed).hexdigest()


@pytest.mark.parametrize("kind", DATA_KINDS)
@pytest.mark.parametrize("dtype", [*FLOATS, torch.complex64], ids=str)
def test_resumes_from_a_file(dtype, kind, device):
    x = make_data((8, 20), dtype, kind)
    file = io.BytesIO()
    torch.save(ExactSum(20, dtype).add(x[:5]).state_dict(), file)
    file.seek(0)
    resumed = ExactSum(20, dtype, device).add(x.to(device))
    resumed.load_state_dict(torch.load(file, map_location=device, weights_only=True))
    resumed.add(x[5:].to(device))
    whole = ExactSum(20, dtype).add(x)
    assert_same_bytes(resumed.round(), whole.round())
    assert plain(resumed.state_dict()) == plain(whole.state_dict())


@pytest.mark.parametrize("value", [0.0, 1.0, -1.0, 2.0**10, -(2.0**10), 2.0**11, -(2.0**11)])
def test_equal_sums_have_one_state(value, device):
    """2^10 is the top bit of a limb."""
    detour = torch.tensor([1e38, 1e-44, value, -1e38, -1e-44], device=device)
    state = ExactSum(device=device).add(detour).state_dict()
    assert plain(state) == plain(ExactSum().add(torch.tensor(value)).state_dict())
    loaded = ExactSum(device=device)
    loaded.load_state_dict(state)
    assert loaded.round().item() == value


def test_a_state_is_a_copy():
    total = ExactSum((2, 2))
    before = plain(VERSION_1)
    total.load_state_dict(VERSION_1)
    state = total.state_dict()
    total.add(torch.full((2, 2), -math.inf)).add(torch.ones(2, 2))
    assert plain(state) == plain(VERSION_1) == before


def resealed(**changes):
    state = VERSION_1 | changes
    return state | {"checksum": _checksum(state)}


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"version": 2}, "format version 2, but this torchops reads up to 1"),
        (None, "no format version"),
        (VERSION_1 | {"version": "1"}, "no format version"),
        *[({k: v for k, v in VERSION_1.items() if k != key}, "damaged") for key in VERSION_1],
        (VERSION_1 | {"exponent": 11}, "checksum"),
        (VERSION_1 | {"shape": [4]}, "checksum"),
        (VERSION_1 | {"dtype": "bfloat16"}, "checksum"),
        (VERSION_1 | {"digits": VERSION_1["digits"] ^ 64}, "checksum"),
        (VERSION_1 | {"digits": VERSION_1["digits"][:1]}, "checksum"),
        (VERSION_1 | {"digits": VERSION_1["digits"].float()}, "tensor of torch.int32"),
        (VERSION_1 | {"specials": VERSION_1["specials"] * 0}, "checksum"),
        (resealed(exponent=-20), "contradict"),
        (resealed(exponent=-181), "contradict"),
        (resealed(exponent=171), "contradict"),
        (resealed(digits=VERSION_1["digits"][:, :3]), "contradict"),
        (resealed(specials=VERSION_1["specials"] * 2), "contradict"),
        (ExactSum(4).state_dict(), r"shape \[4\], expected float32 and \[2, 2\]"),
        (ExactSum((2, 2), torch.float16).state_dict(), "holds float16"),
    ],
)
def test_refuses_and_keeps_its_sums(state, message):
    total = ExactSum((2, 2)).add(torch.ones(2, 2))
    with pytest.raises(ValueError, match=message):
        total.load_state_dict(state)
    assert_same_bytes(total.round(), torch.ones(2, 2))
