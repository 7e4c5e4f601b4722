"""Installs compilers from conda-forge into build/compilers, for the wheel and the matrix."""

import platform
import subprocess
from pathlib import Path

from .cuda_toolkit import BuildError
from .extension import ROOT, find_program

MACHINE = platform.machine()
PLATFORM = "linux-64" if MACHINE == "x86_64" else f"linux-{MACHINE}"
# The C library of manylinux_2_28.
SYSROOT = f"sysroot_{PLATFORM}=2.28"


def install(name: str, *packages: str) -> Path:
    """The `bin` folder of an environment with these packages, made on first use."""
    prefix = ROOT / "build" / "compilers" / name
    complete = prefix / "complete"
    if not complete.exists():
        program = next(filter(None, map(find_program, ("micromamba", "mamba", "conda"))), None)
        if program is None:
            raise BuildError(f"installing {name} needs micromamba, mamba or conda on PATH")
        print(f"dev: installing {name} from conda-forge in {prefix}", flush=True)
        options = ["--yes", "--quiet", "--override-channels", "--channel", "conda-forge"]
        subprocess.run([program, "create", *options, "--prefix", prefix, *packages], check=True)
        complete.touch()
    return prefix / "bin"


def gcc(version: str) -> Path:
    folder = install(f"g++{version}", f"gxx_impl_{PLATFORM}={version}", SYSROOT)
    # Each version needs a name of its own, since that names its build folder.
    link = folder / f"conda-g++-{version}"
    if not link.exists():
        link.symlink_to(f"{MACHINE}-conda-linux-gnu-g++")
    return link


def clang() -> Path:
    return install("clang", "clangxx", SYSROOT) / "clang++"
