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

KNOWN = [75, 80, 86, 89, 90, 100, 103, 120]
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


def torch_of(version, hip=None):
    return SimpleNamespace(__version__=version, version=SimpleNamespace(cuda=None, hip=hip))


@pytest.mark.parametrize("version", ["2.10.0+cu128", "2.2.0"])
def test_an_older_torch_is_refused(version):
    with pytest.raises(BuildError, match=r"needs torch 2\.11 or later"):
        extension.check_torch(torch_of(version))


@pytest.mark.parametrize("version", ["2.11.0+cu130", "2.14.1", "2.16.0+cpu"])
def test_a_supported_release_gets_no_warning(version):
    assert extension.check_torch(torch_of(version)) == ""


@pytest.mark.parametrize("version", ["2.17.0", "3.0.0", "2.11.0a0+eb65b36.nv26.2", "2.16.0.dev1"])
def test_any_other_torch_is_tried_with_a_warning(version):
    assert f"not {version}" in extension.check_torch(torch_of(version))


def test_a_rocm_torch_is_told_that_it_gets_the_cpu_kernels():
    rocm = torch_of("2.13.0+rocm7.1", hip="7.1")
    assert "CPU kernels only" in extension.check_torch(rocm)
    assert extension.wanted_nvcc(rocm) is None


def test_the_import_repeats_the_warning_of_the_build(monkeypatch):
    record = _extension.build_record() | {"warning": "an untested torch"}
    monkeypatch.setattr(_extension, "build_record", lambda: record)
    with pytest.warns(UserWarning, match="an untested torch"):
        _extension.check_torch()


def test_pip_has_no_reason_to_replace_torch():
    assert '\ndependencies = ["torch"]\n' in (extension.ROOT / "pyproject.toml").read_text()


@pytest.mark.slow
def test_an_old_compiler_is_refused_by_name(tmp_path):
    compiler = tmp_path / "g++-10"
    compiler.write_text('#!/bin/sh\nexec g++ -w -U__GNUC__ -D__GNUC__=10 "$@"\n')
    compiler.chmod(0o755)
    command = [extension.find_cmake(), "-S", extension.ROOT, "-B", tmp_path / "build"]
    run = subprocess.run([*command, f"-DCMAKE_CXX_COMPILER={compiler}"], capture_output=True)
    assert run.returncode != 0
    assert f"{compiler} is GNU 10." in " ".join(run.stderr.decode().split())


def test_a_build_prints_its_quarters_and_keeps_the_rest_for_a_failure(tmp_path, capsys):
    steps = "for i in $(seq 100); do echo [$i/100] Building $i; done; echo a remark"
    extension.run_quietly(["sh", "-c", steps], tmp_path / "log")
    printed = capsys.readouterr()
    assert printed.out.split("\n")[:-1] == [f"torchops: {n}% compiled" for n in (25, 50, 75, 100)]
    assert printed.err == ""
    with pytest.raises(subprocess.CalledProcessError):
        extension.run_quietly(["sh", "-c", f"{steps}; exit 1"], tmp_path / "log")
    assert capsys.readouterr().err == "a remark\n"


@pytest.mark.parametrize(
    ("arch_list", "visible", "known", "expected"),
    [
        ("", [], KNOWN, "75-real 80-real 86-real 90-real 100-real 103-real 120"),
        ("", [], KNOWN[:5], "75-real 80-real 86-real 90"),
        ("", [90, 86, 90, 61], KNOWN, "86-real 90"),
        ("", [130], KNOWN, "120"),
        ("8.0;9.0a 12.0+PTX", [75], KNOWN, "80-real 90a-real 120"),
        ("6.0 7.0 Turing", [], KNOWN, "75"),
        ("Hopper+PTX", [], KNOWN, "90"),
        ("Maxwell+Tegra;Pascal;Ampere+Tegra", [], KNOWN, "87-real"),
        ("Ampere+Tegra+PTX Ampere 8.6", [], KNOWN, "87 80-real 86"),
        ("Blackwell", [], KNOWN, "100-real 103-real 120-real 121"),
        ("8.6(8.0)", [], KNOWN, "86-real"),
        ("native", [89], KNOWN, "89"),
        ("All", [89], KNOWN[:5], "75-real 80-real 86-real 90"),
    ],
)
def test_architectures(monkeypatch, arch_list, visible, known, expected):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", arch_list)
    assert cuda_toolkit.choose_architectures(visible, known) == expected.split()


@pytest.mark.parametrize("arch_list", ["sm_90", "7.0", "+PTX", "Volta"])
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
