"""Finds the nvcc that suits the installed torch, and the architectures to compile for."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterable
from itertools import chain
from pathlib import Path

OLDEST = 75
# For compiling the kernels beside a torch that has no CUDA of its own.
USUAL_VERSION = "13.0"
# Code for x.y also runs on any later x.z, so these reach every supported GPU. 86 and 103 have code
# of their own because they lack the float64 units of 80 and 100.
DEFAULT_ARCHITECTURES = [75, 80, 86, 90, 100, 103, 120]
# The names that torch.utils.cpp_extension takes, and what they mean there.
NAMED_ARCHITECTURES = {
    "Kepler": "3.5+PTX",
    "Kepler+Tesla": "3.7",
    "Maxwell": "5.0 5.2+PTX",
    "Maxwell+Tegra": "5.3",
    "Pascal": "6.0 6.1+PTX",
    "Volta": "7.0+PTX",
    "Volta+Tegra": "7.2",
    "Turing": "7.5+PTX",
    "Ampere": "8.0 8.6+PTX",
    "Ampere+Tegra": "8.7",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell": "10.0 10.3 12.0 12.1+PTX",
    "Blackwell+Tegra": "11.0",
    "Rubin": "10.7+PTX",
}
# PyTorch's own build takes these too.
VISIBLE_GPUS, EVERY_GPU = ("", "native", "Auto"), ("All", "Common")


class BuildError(Exception):
    """The message says what is wrong and how to fix it."""


def ask(nvcc: Path, flag: str) -> str:
    try:
        return subprocess.run([nvcc, flag], capture_output=True, text=True).stdout
    except OSError:
        return ""


def candidates(cuda_version: str) -> list[Path]:
    """Each nvcc on this machine, the most deliberately chosen first."""
    if chosen := os.environ.get("CUDACXX"):
        return [Path(shutil.which(chosen) or chosen)]
    major = cuda_version.split(".")[0]
    homes = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH")]
    prefixes = [
        os.environ.get("CONDA_PREFIX"),
        sys.prefix,
        *(f"{folder}/nvidia/cu{major}" for folder in sys.path),  # from pip
        f"/usr/local/cuda-{cuda_version}",
        "/usr/local/cuda",
    ]
    paths = [
        *(f"{home}/bin/nvcc" for home in homes if home),
        shutil.which("nvcc"),
        *(f"{prefix}/bin/nvcc" for prefix in prefixes if prefix),
    ]
    return [Path(path) for path in dict.fromkeys(paths) if path and os.path.isfile(path)]


def find_nvcc(cuda_version: str) -> Path:
    """The first nvcc of the same major version as `cuda_version`, such as "13.0"."""
    major = cuda_version.split(".")[0]
    seen = []
    for nvcc in candidates(cuda_version):
        release = re.search(r"release (\d+)\.\d+", ask(nvcc, "--version"))
        if release and release[1] == major:
            return nvcc
        seen.append(f"{nvcc} ({release[0] if release else 'does not run'})")
    problem = f"no nvcc matches it: {', '.join(seen)}" if seen else "no nvcc was found"
    ways = [
        f"set CUDA_HOME (or CUDACXX) to a CUDA {major} toolkit (or its nvcc)",
        f"conda install -c conda-forge cuda-nvcc cuda-version={cuda_version}",
    ]
    if int(major) >= 13:  # Earlier wheels hold ptxas alone.
        ways.append(f'pip install "cuda-toolkit[nvcc,cccl]=={cuda_version}.*"')
    ways.append("set TORCHOPS_CPU_ONLY=1 to build without the CUDA kernels")
    raise BuildError(
        f"torch was built for CUDA {cuda_version}, but {problem}. Do one of these:\n  "
        + "\n  ".join(ways)
    )


def known_architectures(nvcc: Path) -> list[int]:
    return [int(number) for number in re.findall(r"compute_(\d+)", ask(nvcc, "--list-gpu-arch"))]


def spell_out(entry: str) -> list[str]:
    """The numbers that a name such as "Ampere" or "Hopper+PTX" stands for."""
    name = entry.removesuffix("+PTX")
    *older, newest = NAMED_ARCHITECTURES.get(name, name).split() or [name]
    return [*older, newest if name == entry else newest.removesuffix("+PTX") + "+PTX"]


def parse_architectures(arch_list: str) -> list[str]:
    """TORCH_CUDA_ARCH_LIST in CMake's terms. Shared lists often name older GPUs: those go."""
    chosen = []
    for entry in chain.from_iterable(map(spell_out, arch_list.replace(";", " ").split())):
        parts = re.fullmatch(r"(\d+)\.(\d)([af]?)(?:\(\d+\.\d\))?(\+PTX)?", entry)
        if not parts:
            raise BuildError(f"TORCH_CUDA_ARCH_LIST has {entry!r}; write it as in '8.0;9.0+PTX'")
        major, minor, variant, ptx = parts.groups()
        if int(major + minor) >= OLDEST:
            chosen.append(major + minor + variant + ("" if ptx else "-real"))
    if not chosen:
        raise BuildError(f"TORCH_CUDA_ARCH_LIST is {arch_list!r}, but torchops needs 7.5 or later")
    # A number without "-real" gives machine code as well as PTX.
    implied = {f"{each}-real" for each in chosen}
    return [each for each in dict.fromkeys(chosen) if each not in implied]


def choose_architectures(visible: Iterable[int], known: list[int]) -> list[str]:
    """The list from the environment, else the visible GPUs', else a default; the last has PTX."""
    arch_list = os.environ.get("TORCH_CUDA_ARCH_LIST", "").strip()
    if arch_list in EVERY_GPU:
        visible = []
    elif arch_list not in VISIBLE_GPUS:
        return parse_architectures(arch_list)
    # A GPU newer than the compiler runs the PTX of the newest architecture that it knows.
    numbers = {max(k for k in known if k <= gpu) for gpu in visible if gpu >= OLDEST}
    *older, newest = sorted(numbers or set(DEFAULT_ARCHITECTURES) & set(known))
    return [*(f"{number}-real" for number in older), str(newest)]
