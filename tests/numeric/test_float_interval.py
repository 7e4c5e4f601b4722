"""The interval of GPUs without fast float64: what it proves is right, and it proves ordinary sums.

The CUDA tests reach it only on such a GPU, or in a build with TORCHOPS_SUM_BITS=32.
"""

import ctypes
import os
import random
import subprocess
from ctypes import c_bool, c_float, c_int, c_int64, c_size_t, c_void_p
from fractions import Fraction
from pathlib import Path

import pytest
import torch
from exact import DATA_KINDS, FLOATS, exact_sum, format_of, make_data, round_once
from rounding_edges import tie_case

HERE = Path(__file__).parent
narrow_floats = pytest.mark.parametrize("dtype", FLOATS[:3], ids=str)


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    path = tmp_path_factory.mktemp("interval") / "interval.so"
    flags = ["-std=c++20", "-O1", "-ffp-contract=off", "-shared", "-fPIC"]
    source = [f"-I{HERE.parent.parent / 'csrc'}", HERE / "float_interval.cpp"]
    subprocess.run([os.environ.get("CXX", "c++"), *flags, *source, "-o", path], check=True)
    loaded = ctypes.CDLL(path)
    loaded.interval_sum.argtypes = [c_void_p, c_size_t, c_size_t, c_int64, c_int, c_void_p]
    loaded.scaled_word.argtypes = [c_int64, c_bool, c_int, c_void_p]
    loaded.cascade_sum.argtypes = [c_void_p, c_size_t, c_float, c_int, c_void_p]
    loaded.cascade_sum.restype = c_bool
    loaded.interval_sum.restype = loaded.scaled_word.restype = c_bool
    return loaded


def twelve_decades(normal, dtype):
    """A factor for each element."""
    return 10 ** (torch.rand_like(normal) * 12 - 6) / (1e4 if dtype == torch.float16 else 1)


def proved_share(library, rows, dtype, run, count=1):
    """Checks every proved result against exact arithmetic."""
    proved, result = 0, c_float()
    for row in rows.float().contiguous():
        arguments = (row.data_ptr(), len(row), run, count, format_of(dtype)[0])
        if library.interval_sum(*arguments, ctypes.byref(result)):
            proved += 1
            assert result.value.hex() == exact_sum(row.tolist(), dtype, count).hex(), row.tolist()
    return proved / len(rows)


@narrow_floats
@pytest.mark.parametrize("reduce", ["sum", "mean"])
def test_sums_at_and_beside_ties(library, dtype, reduce):
    for count in (3, 4, 7, 10):
        rows = tie_case(dtype, reduce, count)[0].T
        for run in (1, 2, count):
            assert proved_share(library, rows, dtype, run, count if reduce == "mean" else 1) > 0.2


@narrow_floats
@pytest.mark.parametrize("kind", DATA_KINDS)
def test_every_kind_of_data(library, dtype, kind):
    # Computed terms are float32 beside a 16-bit result.
    for source in (dtype, torch.float32):
        for terms, run, count in [(2, 2, 1), (5, 2, 5), (40, 20, 1), (40, 3, 6), (9, 9, 2**24 + 2)]:
            share = proved_share(library, make_data((150, terms), source, kind), dtype, run, count)
            assert share > 0.98 or kind != "normal"


@narrow_floats
def test_it_proves_long_centred_and_wide_sums(library, dtype):
    normal = torch.randn(20, 20_000)
    decades = twelve_decades(normal, dtype)
    for rows in (normal, normal - normal.mean(1, keepdim=True), normal * decades):
        for count in (1, 20_000):
            assert proved_share(library, rows.to(dtype), dtype, 500, count) >= 0.95


@narrow_floats
@pytest.mark.parametrize("kind", [*DATA_KINDS, "decades"])
def test_a_cascade_holds_the_whole_total_or_says_so(library, dtype, kind):
    held, result = 0, c_float()
    rows = make_data((100, 128), dtype, "normal" if kind == "decades" else kind).float()
    if kind == "decades":
        rows *= twelve_decades(rows, dtype)
    for row in rows.to(dtype).float():
        rounded = exact_sum(row.tolist(), dtype)
        arguments = row.data_ptr(), len(row), rounded, format_of(dtype)[0]
        if library.cascade_sum(*arguments, ctypes.byref(result)):
            held += 1
            assert result.value.hex() == exact_sum([*row.tolist(), -rounded], dtype).hex()
    assert held == len(rows) or kind not in ("normal", "decades")


def test_scaled_words(library):
    draw, result = random.Random(0), c_float()
    for _ in range(5000):
        bits, exponent = draw.choice([32, 64]), draw.randint(-200, 140)
        word = draw.randint(-(1 << bits - 1), (1 << bits - 1) - 1) >> draw.randrange(bits)
        lost = max(-149 - exponent, 0)
        word = word >> lost << lost if lost < bits - 1 else 0
        value = word * Fraction(2) ** exponent
        proved = library.scaled_word(word, bits == 32, exponent, ctypes.byref(result))
        assert not proved or result.value == round_once(value, torch.float32)
        assert proved or exponent + bits > 127
