"""Runs every linter, with warnings as errors, on the whole project or on the files given."""

import importlib.util
import subprocess
import sysconfig
from pathlib import Path

from . import cuda_toolkit
from .extension import ROOT, find_program

HOST_SUFFIXES = (".cpp", ".h")
CXX_SUFFIXES = (*HOST_SUFFIXES, ".cu", ".cuh")


def passes(program: str, *arguments: str | Path) -> bool:
    print(f"lint: {program}", flush=True)
    return subprocess.call([find_program(program) or program, *arguments], cwd=ROOT) == 0


def compiler_flags() -> list[str]:
    spec = importlib.util.find_spec("torch")
    assert spec and spec.origin
    torch = Path(spec.origin).parent / "include"
    system = [torch, torch / "torch/csrc/api/include", Path(sysconfig.get_path("include"))]
    # With the toolkit's headers, the host code of a CUDA build is read as well.
    homes = (nvcc.parent.parent for nvcc in cuda_toolkit.candidates(cuda_toolkit.USUAL_VERSION))
    cuda = [home / "include" for home in homes if (home / "include/cuda_runtime.h").exists()][:1]
    return [
        *("-std=c++20", "-Wall", "-Wextra", f"-I{ROOT / 'csrc'}"),
        f"-I{ROOT / 'csrc/ops/compat/stand_ins'}",  # for vmap.cpp
        *(f"-isystem{folder}" for folder in system + cuda),
        f"-DTORCHOPS_WITH_CUDA={len(cuda)}",
        "-DC10_CUDA_NO_CMAKE_CONFIGURE_FILE",  # which a torch without CUDA lacks
    ]


def tidy(files: list[Path], name: str) -> bool:
    """Reads the files as one, since most of the time goes into the headers that they share."""
    unity = ROOT / "build" / "lint" / f"{name}.cpp"
    unity.parent.mkdir(parents=True, exist_ok=True)
    unity.write_text("".join(f'#include "{file}"  // NOLINT\n' for file in files))
    return passes("clang-tidy", "--quiet", unity, "--", *compiler_flags())


def unique_name(file: Path) -> str:
    return "-".join(file.relative_to(ROOT).with_suffix("").parts)


def main(files: list[Path]) -> int:
    results = []
    python: list[str | Path] = [file for file in files if file.suffix == ".py"]
    if python or not files:
        results.append(passes("ruff", "check", *python))
        results.append(passes("ruff", "format", "--check", *python))
        results.append(passes("mypy"))

    everything = sorted([*ROOT.glob("csrc/**/*"), *ROOT.glob("tests/**/*"), *ROOT.glob("bench/*")])
    if cxx := [file for file in files or everything if file.suffix in CXX_SUFFIXES]:
        results.append(passes("clang-format", "--dry-run", "--Werror", *cxx))
    host = [file for file in cxx if file.suffix in HOST_SUFFIXES]
    operators = [file for file in host if file.is_relative_to(ROOT / "csrc/ops")]
    # As in the build, functorch's headers are kept from the other files, whose own they clash with.
    for name, is_vmap in (("operators", False), ("vmap", True)):
        if together := [file for file in operators if (file.name == "vmap.cpp") == is_vmap]:
            results.append(tidy(together, name))
    # Kernel files are compiled apart, so their local names may clash.
    kernels = [file for file in host if file not in operators]
    results += [tidy([file], unique_name(file)) for file in kernels if file.suffix == ".cpp"]
    if headers := [file for file in kernels if file.suffix == ".h"]:
        results.append(tidy(headers, "headers"))
    return 0 if all(results) else 1
