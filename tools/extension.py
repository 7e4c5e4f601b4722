"""Drives CMake against the torch that this interpreter imports."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from subprocess import PIPE, STDOUT
from typing import Any

from . import cuda_toolkit
from .cuda_toolkit import BuildError

ROOT = Path(__file__).resolve().parent.parent
OLDEST_TORCH, NEWEST_TORCH = (2, 11), (2, 16)
OLDEST_CMAKE = (3, 25)
# A compiler that reads torch's headers or CUB peaks near this.
BYTES_PER_JOB = 2 << 30


def release_of(text: str) -> tuple[int, ...]:
    found = re.search(r"(\d+)\.(\d+)", text)
    return tuple(map(int, found.groups())) if found else ()


def import_torch() -> Any:
    try:
        import torch
    except ModuleNotFoundError as error:
        raise BuildError(
            "torchops is compiled against the torch that will import it, and this build sees "
            "none. Install torch first, then run `pip install --no-build-isolation <path>`."
        ) from error
    return torch


def check_torch(torch: Any) -> str:
    """Refuse a torch that is too old. Return a warning for an unusual one, else nothing."""
    version = str(torch.__version__)
    oldest, newest = (".".join(map(str, release)) for release in (OLDEST_TORCH, NEWEST_TORCH))
    if release_of(version) < OLDEST_TORCH:
        raise BuildError(f"torchops needs torch {oldest} or later, not {version}")
    is_release = re.fullmatch(r"[\d.]+(\+.*)?", version)
    warnings = []
    if release_of(version) > NEWEST_TORCH or not is_release:
        warnings.append(
            f"torchops is tested with the torch releases {oldest} to {newest}, not {version}. "
            "Its `./dev test` shows whether this one works."
        )
    if torch.version.hip:
        warnings.append("This torch is for ROCm, so torchops has its CPU kernels only.")
    return " ".join(warnings)


def find_program(name: str) -> str | None:
    """Looks beside the interpreter first, since its environment may not be activated."""
    return shutil.which(name, path=sysconfig.get_path("scripts")) or shutil.which(name)


def find_cmake() -> str:
    cmake = find_program("cmake")
    if (
        cmake
        and release_of(subprocess.getoutput(f"{shlex.quote(cmake)} --version")) >= OLDEST_CMAKE
    ):
        return cmake
    raise BuildError("the build needs CMake 3.25 or later: run `pip install cmake ninja`")


def job_count() -> int:
    if jobs := os.environ.get("MAX_JOBS"):
        return int(jobs)
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return max(1, min(len(os.sched_getaffinity(0)), memory // BYTES_PER_JOB))


def wanted_nvcc(torch: Any) -> Path | None:
    """None for a build without CUDA. Raises if torch has CUDA and no nvcc suits it."""
    if torch.version.cuda is None or os.environ.get("TORCHOPS_CPU_ONLY") == "1":
        return None
    return cuda_toolkit.find_nvcc(torch.version.cuda)


def cuda_settings(torch: Any, nvcc: Path) -> dict[str, object]:
    gpus = range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
    visible = [10 * major + minor for major, minor in map(torch.cuda.get_device_capability, gpus)]
    architectures = cuda_toolkit.choose_architectures(
        visible, cuda_toolkit.known_architectures(nvcc)
    )
    sum_bits = os.environ.get("TORCHOPS_SUM_BITS", "")
    if sum_bits not in ("", "32", "64"):
        raise BuildError(f"TORCHOPS_SUM_BITS must be 32 or 64, not {sum_bits!r}")
    settings: dict[str, object] = {
        "TORCHOPS_SUM_BITS": sum_bits,
        "CMAKE_CUDA_COMPILER": nvcc,
        "CMAKE_CUDA_ARCHITECTURES": ";".join(architectures),
    }
    libraries = nvcc.parent.parent / "lib"
    if (libraries / "libcudart_static.a").exists():  # pip puts them where nvcc does not look
        settings["CMAKE_CUDA_FLAGS"] = f'-L"{libraries}" {os.environ.get("CUDAFLAGS", "")}'
    return settings


def run_quietly(command: list[str], log: Path) -> None:
    """Print only each quarter of a build's progress, unless it fails or VERBOSE is set."""
    if os.environ.get("VERBOSE"):
        subprocess.run(command, check=True)
        return
    quarters = 0
    with (
        subprocess.Popen(command, stdout=PIPE, stderr=STDOUT, text=True, errors="replace") as run,
        log.open("w") as file,
    ):
        for line in run.stdout or ():
            # Ninja prints [done/all], and make a percentage.
            step = re.match(r"\[ *(\d+)(?:/(\d+)|%)\] (?:Building|Linking|Built)", line)
            if not step:
                file.write(line)
            elif (reached := 4 * int(step[1]) // int(step[2] or 100)) > quarters:
                quarters = reached
                print(f"torchops: {25 * quarters}% compiled", flush=True)
    if run.returncode != 0:
        sys.stderr.write(log.read_text())
        raise subprocess.CalledProcessError(run.returncode, command)


def run_cmake(torch: Any, nvcc: Path | None, target: str) -> Path:
    """Build `target`, reusing earlier work, and return the build folder."""
    if warning := check_torch(torch):
        print(f"warning: {warning}", file=sys.stderr, flush=True)
    settings: dict[str, object] = {
        "TORCHOPS_WARNING": warning,  # shown again on import, since pip hides a build's output
        # Resolved, so that moving into .venv does not start the build afresh.
        "Python_EXECUTABLE": Path(sys.executable).resolve(),
        "TORCH_ROOT": Path(torch.__file__).parent,
        "TORCHOPS_UNITY": "ON",
        "TORCHOPS_WITH_CUDA": "ON" if nvcc else "OFF",
        **(cuda_settings(torch, nvcc) if nvcc else {}),
    }
    name = f"{sys.implementation.cache_tag}-torch{torch.__version__}-{'cuda' if nvcc else 'cpu'}"
    if compiler := os.environ.get("CXX"):
        name += "-" + re.sub(r"[^\w+.]+", "-", Path(compiler).name)
    if ninja := find_program("ninja"):
        settings |= {"CMAKE_GENERATOR": "Ninja", "CMAKE_MAKE_PROGRAM": ninja}
    folder = ROOT / "build" / name
    folder.mkdir(parents=True, exist_ok=True)
    cmake = find_cmake()
    configure = [cmake, "-S", str(ROOT), "-B", str(folder)]
    configure += [f"-D{name}={value}" for name, value in settings.items()]
    configure += shlex.split(os.environ.get("CMAKE_ARGS", ""))

    # CMake's cache would keep a compiler, a generator or a flag that is no longer asked for.
    stamp, command = folder / "configured-with.txt", shlex.join([compiler or "", *configure])
    if not stamp.exists() or stamp.read_text() != command:
        stamp.unlink(missing_ok=True)
        run_quietly([*configure, "--fresh"], folder / "configure.log")
        stamp.write_text(command)
    compile_all = [
        cmake,
        "--build",
        str(folder),
        "--target",
        target,
        "--parallel",
        str(job_count()),
    ]
    run_quietly(compile_all, folder / "build.log")
    return folder


def build(torch: Any, nvcc: Path | None, package: Path) -> None:
    """Put the extension, and the record of what it was built against, in the folder `package`."""
    package.mkdir(parents=True, exist_ok=True)
    for product in run_cmake(torch, nvcc, "_C").glob("_C.*"):
        # Overwriting a library in place would crash the processes that have it loaded.
        (package / product.name).unlink(missing_ok=True)
        shutil.copy2(product, package)
