"""Finds or makes a Python environment with the packages that a command needs."""

import importlib.metadata
import importlib.util
import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

from . import extension
from .cuda_toolkit import BuildError

VENV = extension.ROOT / ".venv"
# Installed only where there is no torch at all.
DEFAULT_TORCH = "torch==2.13.0"
DEMO = ["numpy", "pillow", "scikit-learn"]
TEST = [*DEMO, "hypothesis", "pytest", "pytest-benchmark", "pytest-xdist", "setuptools"]
TEST += ["onnx", "onnxruntime", "onnxscript", "torch-geometric"]
# Pinned, since each release formats and warns a little differently.
LINT = ["clang-format==23.1.5", "clang-tidy==23.1.7", "mypy==2.5.0", "ruff==0.17.8", *DEMO]


def is_installed(requirement: str) -> bool:
    name, _, version = requirement.partition("==")
    try:
        installed = importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return False
    return version in ("", installed)


def missing(requirements: list[str]) -> list[str]:
    absent = [requirement for requirement in requirements if not is_installed(requirement)]
    if not importlib.util.find_spec("torch"):
        absent.append(DEFAULT_TORCH)
    if not extension.find_program("ninja"):
        absent.append("ninja")
    try:
        extension.find_cmake()
    except BuildError:
        absent.append("cmake>=3.25")
    return absent


def prepare_venv() -> Path:
    """Make .venv, showing it this interpreter's packages if torch is among them."""
    python = VENV / "bin" / "python"
    packages = Path(sysconfig.get_path("purelib", "posix_prefix", {"base": str(VENV)}))
    if not python.exists() or not any(packages.glob("pip-*")):  # or made by another Python
        print(f"dev: making {VENV}", flush=True)
        venv.create(VENV, clear=True, symlinks=True, with_pip=True)
    if importlib.util.find_spec("torch"):
        # --system-site-packages would show the base interpreter's, not an active environment's.
        outer = [folder for folder in sys.path if folder.endswith("-packages")]
        (packages / "outer.pth").write_text("\n".join(outer) + "\n")
    else:
        (packages / "outer.pth").unlink(missing_ok=True)
    return python


def ensure(requirements: list[str]) -> None:
    """Return once this process has the requirements; it may first start again inside .venv.

    Nothing is ever installed outside .venv.
    """
    absent = missing(requirements)
    if not absent:
        return
    if Path(sys.prefix).resolve() != VENV.resolve():
        python = prepare_venv()
        os.execv(python, [str(python), *sys.argv])
    print(f"dev: installing {' '.join(absent)} in {VENV}", flush=True)
    subprocess.run([sys.executable, "-m", "pip", "install", "--quiet", *absent], check=True)
    importlib.invalidate_caches()
