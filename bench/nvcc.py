"""Builds the rivals that are CUDA C++."""

import ctypes
import shutil
import subprocess
from pathlib import Path

import pytest

BENCH = Path(__file__).resolve().parent


def load_cuda_source(name):
    """A source file of this folder as a library for the GPU at hand. Skips without nvcc."""
    source = BENCH / name
    library = BENCH.parent / "build" / f"{source.stem}.so"
    if not library.exists() or library.stat().st_mtime < source.stat().st_mtime:
        if shutil.which("nvcc") is None:
            pytest.skip("needs nvcc")
        library.parent.mkdir(exist_ok=True)
        flags = ["-O3", "-arch=native", "-shared", "-Xcompiler=-fPIC"]
        subprocess.run(["nvcc", *flags, source, "-o", library], check=True)
    return ctypes.CDLL(str(library))
