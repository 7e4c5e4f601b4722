"""Reruns the GPU tests under compute-sanitizer. Other arguments, such as files or -k, go to pytest.

The sanitized processes load this module as a pytest plugin.
"""

import argparse
import os
import random
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import pytest

from .extension import ROOT, find_program

# PyTorch's own kernels are slow to instrument and not under test. initcheck must see their writes.
SKIP_ATEN = ["--kernel-name-exclude", "kns=N2at"]
TOOLS = {"memcheck": SKIP_ATEN, "racecheck": SKIP_ATEN, "initcheck": []}
SHARD, DEADLINE = "TORCHOPS_SANITIZE_SHARD", "TORCHOPS_SANITIZE_DEADLINE"
PYTEST_FOUND_NO_TESTS = 5


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    shard, shards = map(int, os.environ[SHARD].split("/"))
    # Shuffled, so that shards are even and a run that is cut short has tried some of everything.
    random.Random(0).shuffle(items)
    items[:] = items[shard::shards]


@pytest.fixture(autouse=True)
def one_allocation_per_tensor(monkeypatch: pytest.MonkeyPatch) -> None:
    """The caching allocator's large blocks would hide overruns and stale reads.

    Graph capture and memory statistics need it, so it comes back for a test that uses them.
    """
    import torch

    def with_caching(owner: Any, name: str) -> None:
        original = getattr(owner, name)

        def call(*args: Any, **kwargs: Any) -> Any:
            torch.cuda.memory.caching_allocator_enable(True)
            return original(*args, **kwargs)

        monkeypatch.setattr(owner, name, call)

    if time.time() > float(os.environ[DEADLINE]):
        pytest.exit("out of time", returncode=pytest.ExitCode.INTERRUPTED)
    with_caching(torch.cuda.CUDAGraph, "capture_begin")
    with_caching(torch.cuda, "reset_peak_memory_stats")
    torch.cuda.init()
    torch.cuda.memory.caching_allocator_enable(False)


def find_sanitizer() -> str:
    installed = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin", "compute-sanitizer")
    if program := find_program("compute-sanitizer") or (installed.exists() and str(installed)):
        return program
    raise SystemExit("sanitize: compute-sanitizer is not on PATH or under CUDA_HOME")


def digest(log: str) -> list[str]:
    """The distinct findings, their kernels and tests, and both programs' verdicts."""
    findings = re.findall(r"={9} +(at .*|Host Frame: test_.*)|={9} (\w.*)|^(FAILED .*)", log, re.M)
    lines = dict.fromkeys("".join(groups)[:160] for groups in findings)
    details = [line for line in lines if not re.search("COMPUTE-SANITIZER|SUMMARY", line)]
    verdicts = re.findall(r"^\d+ \w+.* in [\d.]+s.*|out of time|\w+ SUMMARY.*", log, re.M)
    return details[:15] + verdicts


def main() -> int:
    parser = argparse.ArgumentParser("./dev sanitize", description=__doc__, allow_abbrev=False)
    parser.add_argument("--tool", action="append", choices=TOOLS, help="default: all three")
    parser.add_argument("--shards", type=int, default=1, help="processes for each tool")
    parser.add_argument("--jobs", type=int, help="processes at a time (default: all)")
    parser.add_argument("--seconds", type=float, default="inf", help="start no test after this")
    parser.add_argument("--logs", type=Path, default=ROOT / "build" / "sanitize")
    options, selection = parser.parse_known_args()
    sanitizer = find_sanitizer()
    deadline = time.time() + options.seconds
    options.logs.mkdir(parents=True, exist_ok=True)

    def run(tool: str, shard: int) -> int:
        command = [sanitizer, "--tool", tool, "--error-exitcode", "99", *TOOLS[tool]]
        # Some tests provoke failed API calls, such as an allocation that is too large.
        command += ["--report-api-errors", "no"] if tool == "memcheck" else []
        command += [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "tools.sanitize"]
        command += ["-m", "cuda and not large and not slow", *selection]
        settings = {SHARD: f"{shard}/{options.shards}", DEADLINE: str(deadline)}
        log = options.logs / f"{tool}-{shard}.log"
        with log.open("w") as file:
            status = subprocess.call(
                command, cwd=ROOT, env=os.environ | settings, stdout=file, stderr=file
            )
        heading = f"{tool} {shard + 1}/{options.shards}: exit {status}, {log}"
        print(heading, *digest(log.read_text(errors="replace")), sep="\n  ")
        return status

    runs = [(tool, shard) for tool in options.tool or TOOLS for shard in range(options.shards)]
    with ThreadPoolExecutor(options.jobs or len(runs)) as pool:
        statuses = set(pool.map(lambda arguments: run(*arguments), runs))
    clean = statuses - {PYTEST_FOUND_NO_TESTS} == {0}
    print("sanitize: clean" if clean else "sanitize: failed, or not all tests ran")
    return 0 if clean else 1


if __name__ == "__main__":
    raise SystemExit(main())
