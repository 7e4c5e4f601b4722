"""usage: ./dev COMMAND [ARGUMENTS]

  demo [IMAGE]      k-means on a photograph: PyTorch beside torchops
  test [PYTEST]     the tests, on the CPU and on the GPU if there is one
  bench [PYTEST]    the perf suite; try --quick
  sweep [...]       every strategy on random shapes, for setting the thresholds
  sanitize [...]    the GPU tests under compute-sanitizer
  build             only build the extension, as the commands above do first
  kernels           compile the CUDA files; needs nvcc but no GPU and no CUDA torch
  lint [FILE...]    ruff, mypy, clang-format and clang-tidy
  wheel             a manylinux_2_28 wheel for this Python and torch, in dist/
  matrix [...]      build and test with each supported compiler and torch release
  setup             only install the packages that all of these need

The installed torch is used if there is one. Whatever is missing goes into .venv.
"""

import os
import subprocess
import sys
from pathlib import Path

from . import cuda_toolkit, environment, extension, lint, matrix, wheel
from .cuda_toolkit import BuildError
from .environment import DEMO, LINT, TEST
from .extension import ROOT

REQUIREMENTS = {
    "demo": DEMO,
    "test": TEST,
    "bench": TEST,
    "sweep": ["numpy"],
    "sanitize": TEST,
    "build": ["numpy"],
    "kernels": ["numpy"],
    "lint": LINT,
    "matrix": [],
    "wheel": ["auditwheel", "numpy", "patchelf", "setuptools"],
    "setup": list(dict.fromkeys(TEST + LINT)),
}


def build() -> None:
    torch = extension.import_torch()
    try:
        nvcc = extension.wanted_nvcc(torch)
    except BuildError as error:
        nvcc = None
        print(f"dev: {error}")
    print(f"dev: building for {'CUDA and the CPU' if nvcc else 'the CPU only'}", flush=True)
    extension.build(torch, nvcc, ROOT / "torchops")
    if not nvcc and torch.cuda.is_available():
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # so that tests and the demo keep to the CPU


def compile_kernels() -> None:
    torch = extension.import_torch()
    nvcc = cuda_toolkit.find_nvcc(torch.version.cuda or cuda_toolkit.USUAL_VERSION)
    extension.run_cmake(torch, nvcc, "torchops_cuda")


def run_python(*arguments: str, folder: Path | None = ROOT) -> int:
    # The sweep checks its results with the tests' references.
    folders = [str(ROOT), str(ROOT / "tests" / "support"), os.environ.get("PYTHONPATH")]
    path = os.pathsep.join(filter(None, folders))
    command = [sys.executable, *arguments]
    return subprocess.call(command, cwd=folder, env=os.environ | {"PYTHONPATH": path})


def run(command: str, arguments: list[str]) -> int:
    if command == "matrix":  # It makes its own environments.
        return matrix.main(arguments)
    environment.ensure(REQUIREMENTS[command])
    if command in ("build", "demo", "test", "bench", "sweep", "sanitize"):
        build()
    match command:
        case "demo":
            return run_python("-m", "torchops", "demo", *arguments, folder=None)
        case "test":
            return run_python("-m", "pytest", *arguments)
        case "bench":
            suite = [] if any(word.startswith("bench/") for word in arguments) else ["bench"]
            return run_python("-m", "pytest", "-q", "--tb=no", *suite, *arguments)
        case "sweep":
            return run_python("bench/sweep.py", *arguments)
        case "sanitize":
            return run_python("-m", "tools.sanitize", *arguments)
        case "kernels":
            compile_kernels()
        case "wheel":
            wheel.main()
        case "lint":
            return lint.main([Path(argument).resolve() for argument in arguments])
    return 0


def main() -> int:
    command, *arguments = sys.argv[1:] or ["--help"]
    if command not in REQUIREMENTS:
        print(__doc__)
        return 0 if command in ("-h", "--help") else 2
    try:
        return run(command, arguments)
    except BuildError as error:
        print(f"dev: {error}", file=sys.stderr)
    except subprocess.CalledProcessError as error:
        print(f"dev: {Path(error.cmd[0]).name} failed; its messages are above", file=sys.stderr)
    except KeyboardInterrupt:
        return 130
    return 1
