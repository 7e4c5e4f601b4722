"""Hands the extension to CMake. The package's metadata is in pyproject.toml."""

import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

sys.path.insert(0, str(Path(__file__).resolve().parent))

from tools import extension
from tools.cuda_toolkit import BuildError


class BuildWithCMake(build_ext):
    def run(self) -> None:
        package = Path(self.get_ext_fullpath("torchops._C")).parent
        try:
            torch = extension.import_torch()
            extension.build(torch, extension.wanted_nvcc(torch), package)
        except BuildError as error:
            raise SystemExit(f"error: {error}") from None


setup(ext_modules=[Extension("torchops._C", sources=[])], cmdclass={"build_ext": BuildWithCMake})
