"""The choices that the build makes, and the check at import."""

import json
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import torchops
from tools import cuda_toolkit, extension
from tools.cuda_toolkit import BuildError
from torchops import _extension

KNOWN = [75, 80, 86, 89, 90, 100, 120]
# No real toolkit has this version, so only the ones that a test makes can match it.
CUDA_TORCH = SimpleNamespace(version=SimpleNamespace(cuda="99.1"))


@pytest.fixture(autouse=True)
def no_build_settings(monkeypatch):
    for name in ("CUDACXX", "CUDA_HOME", "CUDA_PATH", "TORCHOPS_CPU_ONLY", "TORCH_CUDA_ARCH_LIST"):
        monkeypatch.delenv(name, raising=False)


def make_nvcc(home, release):
    nvcc = home / "bin" / "nvcc"
    nvcc.parent.mkdir(parents=True)
    nvcc.write_text(f"#!/bin/sh\necho 'Cuda compilation tools, release {release}, V{release}.1'\n")
    nvcc.chmod(0o755)
    return nvcc


@pytest.mark.parametrize("variable", ["CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX"])
def test_nvcc_of_the_same_major_version_is_found(monkeypatch, tmp_path, variable):
    nvcc = make_nvcc(tmp_path, "99.4")
    monkeypatch.setenv(variable, str(tmp_path))
    assert extension.wanted_nvcc(CUDA_TORCH) == nvcc


def test_nvcc_from_pip_is_preferred_to_a_mismatched_one(monkeypatch, tmp_path):
    make_nvcc(tmp_path / "old", "98.0")
    nvcc = make_nvcc(tmp_path / "nvidia" / "cu99", "99.1")
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "old"))
    monkeypatch.syspath_prepend(tmp_path)
    assert extension.wanted_nvcc(CUDA_TORCH) == nvcc


def test_mismatched_nvcc_fails_with_both_versions_and_the_fix(monkeypatch, tmp_path):
    monkeypatch.setenv("CUDACXX", str(make_nvcc(tmp_path, "98.2")))
    with pytest.raises(BuildError, match=r"(?s)CUDA 99\.1.*release 98\.2.*TORCHOPS_CPU_ONLY=1"):
        extension.wanted_nvcc(CUDA_TORCH)


def test_missing_nvcc_fails_unless_the_cpu_is_asked_for(monkeypatch):
    monkeypatch.setattr(cuda_toolkit, "candidates", lambda version: [])
    with pytest.raises(BuildError, match=r"(?s)no nvcc was found.*pip install"):
        extension.wanted_nvcc(CUDA_TORCH)
    monkeypatch.setenv("TORCHOPS_CPU_ONLY", "1")
    assert extension.wanted_nvcc(CUDA_TORCH) is None


def test_missing_torch_advises_against_build_isolation(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(BuildError, match="--no-build-isolation"):
        extension.import_torch()


@pytest.mark.parametrize("version", ["2.10.0+cu128", "2.15.0", "2.2.0"])
def test_unsupported_torch_is_refused(monkeypatch, version):
    monkeypatch.setattr(torch, "__version__", version)
    with pytest.raises(BuildError, match=r"supports torch 2\.11 to 2\.14"):
        extension.import_torch()


@pytest.mark.parametrize(
    ("arch_list", "visible", "known", "expected"),
    [
        ("", [], KNOWN, "75-real 80-real 90-real 100-real 120"),
        ("", [], KNOWN[:5], "75-real 80-real 90"),
        ("", [90, 86, 90, 61], KNOWN, "86-real 90"),
        ("", [130], KNOWN, "120"),
        ("8.0;9.0a 12.0+PTX", [75], KNOWN, "80-real 90a-real 120"),
        ("6.0 7.0 Turing", [], KNOWN, "75"),
    ],
)
def test_architectures(monkeypatch, arch_list, visible, known, expected):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", arch_list)
    assert cuda_toolkit.choose_architectures(visible, known) == expected.split()


@pytest.mark.parametrize("arch_list", ["sm_90", "7.0"])
def test_unusable_architecture_list_is_refused(arch_list):
    with pytest.raises(BuildError, match="TORCH_CUDA_ARCH_LIST"):
        cuda_toolkit.parse_architectures(arch_list)


@pytest.mark.parametrize(
    ("built", "built_cuda", "cuda", "suits"),
    [
        ("2.13.0+cpu", "", "13.0", True),
        ("2.13.0+cu131", "13.1.80", "13.0", True),
        ("2.13.0+cu130", "13.0.88", None, False),
        ("2.13.0+cu130", "13.0.88", "12.8", False),
        ("2.13.1", "", None, False),
    ],
)
def test_which_builds_suit_a_torch(monkeypatch, built, built_cuda, cuda, suits):
    monkeypatch.setattr(_extension, "build_record", lambda: {"torch": built, "cuda": built_cuda})
    monkeypatch.setattr(torch, "__version__", "2.13.0+local")
    monkeypatch.setattr(torch.version, "cuda", cuda)
    if suits:
        _extension.check_torch()
    else:
        with pytest.raises(ImportError, match="Rebuild"):
            _extension.check_torch()


def test_the_build_recorded_its_torch():
    assert _extension.build_record()["torch"] == torch.__version__


@pytest.mark.slow
def test_import_beside_another_torch_names_both_versions_and_the_fix(tmp_path):
    package = tmp_path / "torchops"
    shutil.copytree(torchops.__path__[0], package, ignore=shutil.ignore_patterns("_C.*"))
    library = package / Path(torchops._C.__file__).name
    library.write_text("loading this would fail with another message")
    Path(f"{library}.json").write_text(json.dumps({"torch": "2.9.1+cpu", "cuda": ""}))
    command = [sys.executable, "-c", "import torchops"]
    error = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stderr
    for part in ("ImportError", "2.9.1+cpu", torch.__version__, "--no-build-isolation"):
        assert part in error.splitlines()[-1]
