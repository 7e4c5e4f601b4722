"""Builds for the CPU and runs the tests, with each supported compiler and torch release.

Compilers are tried beside the oldest torch, and releases with the default compiler. Each cell works
in a copy of the tree under build/matrix. Other arguments go to pytest.
"""

import argparse
import os
import shutil
import subprocess
import venv
from pathlib import Path

from . import conda_forge
from .environment import TEST
from .extension import NEWEST_TORCH, OLDEST_TORCH, ROOT

FOLDER = ROOT / "build" / "matrix"
RELEASES = [f"torch2.{minor}" for minor in range(OLDEST_TORCH[1], NEWEST_TORCH[1] + 1)]
COMPILERS = ["g++11", "g++12", "g++13", "g++14", "clang"]


def python_with(release: str) -> Path:
    home = FOLDER / f"venv-{release}"
    if not home.exists():
        venv.create(home, symlinks=True, with_pip=True)
    python = home / "bin" / "python"
    torch = f"torch=={release.removeprefix('torch')}.*"
    subprocess.run([python, "-m", "pip", "install", "--quiet", torch, *TEST], check=True)
    return python


def passes(cell: str, pytest_arguments: list[str]) -> bool:
    settings = {"TORCHOPS_CPU_ONLY": "1"}
    if cell == "clang":
        settings["CXX"] = str(conda_forge.clang())
    elif cell in COMPILERS:
        settings["CXX"] = str(conda_forge.gcc(cell.removeprefix("g++")))
    if "CXX" in settings:  # Its code may need a newer libstdc++ than the system has.
        settings["LD_PRELOAD"] = str(Path(settings["CXX"]).parents[1] / "lib" / "libstdc++.so.6")
    python = python_with(cell if cell in RELEASES else RELEASES[0])

    tree = FOLDER / cell
    for old in tree.glob("*"):  # All but the build, which is then incremental.
        if old.is_dir() and old.name != "build":
            shutil.rmtree(old)
    built = shutil.ignore_patterns(".*_cache", ".git", ".venv", "build", "dist", "_C.*.so*")
    shutil.copytree(ROOT, tree, ignore=built, dirs_exist_ok=True)
    environment = os.environ | settings
    if subprocess.call([python, "dev", "build"], cwd=tree, env=environment) != 0:
        return False
    environment.pop("CXX", None)  # Inductor would take it too, and is not under test.
    tests = [str(python), "-m", "pytest", "-q", "-m", "not large", *pytest_arguments]
    return subprocess.call(tests, cwd=tree, env=environment | {"PYTHONPATH": str(tree)}) == 0


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser("./dev matrix", description=__doc__, allow_abbrev=False)
    parser.add_argument(
        "--cell", action="append", choices=RELEASES + COMPILERS, help="default: all of them"
    )
    options, pytest_arguments = parser.parse_known_args(arguments)
    results = {
        cell: passes(cell, pytest_arguments) for cell in options.cell or RELEASES + COMPILERS
    }
    for cell, passed in results.items():
        print(f"{cell:10} {'passed' if passed else 'FAILED'}")
    return 0 if all(results.values()) else 1
