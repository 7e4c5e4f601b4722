"""Reruns the GPU tests under compute-sanitizer. Other arguments, such as files or -k, go to pytest.

The sanitized processes load this module as a pytest plugin.
"""

import argparse
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import zip_longest
from pathlib import Path
from typing import Any

import pytest

from .extension import ROOT, find_program

# The kernels of PyTorch, cuBLAS and cuDNN are slow to instrument and not under test, but initcheck
# must see their writes. PyTorch's copy of CUB has a namespace of its own.
OUR_KERNELS = ["--kernel-name", "regex=torchops|^_ZN3cub"]
TOOLS = {
    # Some tests provoke failed API calls, such as an allocation that is too large.
    "memcheck": [*OUR_KERNELS, "--report-api-errors", "no"],
    "racecheck": OUR_KERNELS,
    "initcheck": [],
}
# Names a folder that the processes of one tool share. It lists the tests to leave out.
FOLDER, DEADLINE = "TORCHOPS_SANITIZE_FOLDER", "TORCHOPS_SANITIZE_DEADLINE"
# Neighbouring tests share their cached references.
BATCH = 12
PYTEST_FOUND_NO_TESTS = 5


def can_judge(tool: str, item: pytest.Item) -> bool:
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    return all(
        mark.args and tool not in mark.args
        for mark in item.iter_markers("unsanitized")
        if "when" not in mark.kwargs or mark.kwargs["when"](**parameters)
    )


def stop_if_context_is_lost() -> None:
    """Every later test would fail at once, so this process would use up the others' batches."""
    import torch

    try:
        torch.cuda.synchronize()
    except RuntimeError:
        pytest.exit("the CUDA context is lost", returncode=pytest.ExitCode.TESTS_FAILED)


@pytest.hookimpl(tryfirst=True)
def pytest_runtestloop(session: pytest.Session) -> bool:
    """Takes the batches of tests that no other process has, since their times differ widely."""
    if session.testsfailed:
        raise session.Interrupted("errors during collection")
    folder = Path(os.environ[FOLDER])
    done = set((folder / "done").read_text().splitlines())
    items = [item for item in session.items if item.nodeid not in done]
    items = [item for item in items if can_judge(folder.name, item)]
    starts = list(range(0, len(items), BATCH))
    random.Random(0).shuffle(starts)  # so that a run that is cut short has tried some of everything
    for start in starts:
        try:
            (folder / str(start)).mkdir()
        except FileExistsError:
            continue
        batch = items[start : start + BATCH]
        for item, following in zip_longest(batch, batch[1:]):
            if time.time() > float(os.environ[DEADLINE]):
                pytest.exit("out of time", returncode=pytest.ExitCode.INTERRUPTED)
            item.ihook.pytest_runtest_protocol(item=item, nextitem=following)
            if session.testsfailed:
                stop_if_context_is_lost()
    return True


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

    if Path(os.environ[FOLDER]).name == "racecheck":  # It watches shared memory alone.
        return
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
    """The distinct findings and their kernels, the failed tests, and both programs' verdicts."""
    findings = re.findall(r"(?<!=)={9} +(at .*)|(?<!=)={9} (\w.*)|^(FAILED .*)", log, re.M)
    lines = dict.fromkeys("".join(groups)[:160] for groups in findings)
    details = [line for line in lines if not re.search("COMPUTE-SANITIZER|SUMMARY|=$", line)]
    verdicts = re.findall(r"\d+ \w+.* in [\d.]+s|out of time|context is lost|\w+ SUMMARY.*", log)
    return details[:15] + verdicts


def cleared_tests(logs: list[Path]) -> set[str]:
    """The tests that passed in a process that ended without a finding."""
    cleared: set[str] = set()
    for log in (path.read_text(errors="replace") for path in logs):
        if re.search(r"^={9} \w+ SUMMARY: 0 ", log, re.M):
            passed, broken = (
                re.findall(rf"^(\S+::.*) {outcome}\b", log, re.M) for outcome in ("PASSED", "ERROR")
            )
            if "process didn't terminate successfully" in log:
                del passed[-1:]  # Its last kernels may not have been reported on.
            cleared |= set(passed) - set(broken)
    return cleared


def main() -> int:
    parser = argparse.ArgumentParser("./dev sanitize", description=__doc__, allow_abbrev=False)
    parser.add_argument("--tool", action="append", choices=TOOLS, help="default: all three")
    parser.add_argument("--shards", type=int, default=1, help="processes for each tool")
    parser.add_argument("--jobs", type=int, help="processes at a time (default: all)")
    parser.add_argument("--seconds", type=float, default="inf", help="start no test after this")
    parser.add_argument("--logs", type=Path, default=ROOT / "build" / "sanitize")
    parser.add_argument("--resume", action="store_true", help="skip what the logs have cleared")
    options, selection = parser.parse_known_args()
    sanitizer, started = find_sanitizer(), time.time()
    tools = list(dict.fromkeys(options.tool or TOOLS))
    options.logs.mkdir(parents=True, exist_ok=True)

    def logs_of(tool: str) -> list[Path]:
        return list(options.logs.glob(f"{tool}-*.log"))

    def run(tool: str, shard: int, shared: Path) -> int:
        # A backtrace of the host for each launch is slow; the log names the test instead.
        command = [sanitizer, "--tool", tool, "--error-exitcode", "99", *TOOLS[tool]]
        command += ["--show-backtrace", "device"]
        command += [sys.executable, "-m", "pytest", "-v", "--tb=short", "-p", "tools.sanitize"]
        command += ["-m", "cuda and not large and not slow", *selection]
        settings = {FOLDER: str(shared / tool), DEADLINE: str(started + options.seconds)}
        settings["OMP_NUM_THREADS"] = "1"  # The processes share the cores.
        log = options.logs / f"{tool}-{started:.0f}-{shard}.log"
        with log.open("w") as file:
            status = subprocess.call(
                command, cwd=ROOT, env=os.environ | settings, stdout=file, stderr=file
            )
        heading = f"{tool} {shard + 1}/{options.shards}: exit {status}, {log}"
        # One write, so that the reports of processes that end together do not mix.
        sys.stdout.write("\n  ".join([heading, *digest(log.read_text(errors="replace"))]) + "\n")
        return status

    with tempfile.TemporaryDirectory() as shared:
        for tool in tools:
            for log in () if options.resume else logs_of(tool):
                log.unlink()
            Path(shared, tool).mkdir()
            Path(shared, tool, "done").write_text("\n".join(cleared_tests(logs_of(tool))))
        runs = [(tool, shard, Path(shared)) for tool in tools for shard in range(options.shards)]
        with ThreadPoolExecutor(options.jobs or len(runs)) as pool:
            statuses = set(pool.map(lambda arguments: run(*arguments), runs))
    for tool in tools:
        print(f"{tool}: {len(cleared_tests(logs_of(tool))):,} tests cleared")
    clean = statuses - {PYTEST_FOUND_NO_TESTS} == {0}
    print("sanitize: clean" if clean else "sanitize: failed, or not all tests ran")
    return 0 if clean else 1


if __name__ == "__main__":
    raise SystemExit(main())
