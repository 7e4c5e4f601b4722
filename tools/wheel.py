"""Builds a manylinux_2_28 wheel for this Python and this torch.

The compiler and its C library come from conda-forge, so the host may be any Linux.
"""

import os
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from . import conda_forge
from .extension import ROOT

# What torch's own manylinux_2_28 wheels load before ours.
FROM_TORCH = ["libc10*.so", "libtorch*.so"]


def main() -> None:
    compiler = str(conda_forge.gcc("13"))
    scripts = sysconfig.get_path("scripts")
    environment = os.environ | {
        "CXX": compiler,
        "CUDAHOSTCXX": compiler,
        "PATH": os.pathsep.join([scripts, os.environ.get("PATH", "")]),  # for patchelf
        "TORCH_CUDA_ARCH_LIST": os.environ.get("TORCH_CUDA_ARCH_LIST") or "All",
    }

    def run(*arguments: str | Path) -> None:
        subprocess.run([sys.executable, *arguments], cwd=ROOT, env=environment, check=True)

    with tempfile.TemporaryDirectory() as folder:
        run("-m", "pip", "wheel", "-v", "--no-build-isolation", "--no-deps", "-w", folder, ".")
        # This fails if the extension needs a newer system than the tag says.
        repair = ["--plat", f"manylinux_2_28_{conda_forge.MACHINE}", "--only-plat", "--strip"]
        repair += [f"--exclude={name}" for name in FROM_TORCH]
        run("-m", "auditwheel", "repair", *repair, "-w", "dist", *Path(folder).glob("*.whl"))
