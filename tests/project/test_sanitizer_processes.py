"""A process of `./dev sanitize` goes on after a failure, unless the failure cost it the GPU."""

import os
import re
import subprocess
import sys

import pytest

from tools.extension import ROOT
from tools.sanitize import BATCH, DEADLINE, FOLDER

COUNT = 3 * BATCH
TESTS = """
import pytest, torch

def synchronize():
    if {loses_context}:
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

torch.cuda.synchronize = synchronize

@pytest.mark.parametrize("number", range({count}))
def test_that_fails(number):
    assert False
"""


@pytest.mark.slow
@pytest.mark.parametrize(("loses_context", "tried", "batches"), [(False, COUNT, 3), (True, 1, 1)])
def test_what_a_failing_process_leaves_to_the_others(tmp_path, loses_context, tried, batches):
    (tmp_path / "test_it.py").write_text(TESTS.format(loses_context=loses_context, count=COUNT))
    shared = tmp_path / "racecheck"
    shared.mkdir()
    (shared / "done").touch()
    settings = {FOLDER: str(shared), DEADLINE: "inf", "PYTHONPATH": str(ROOT)}
    run = subprocess.run(
        [sys.executable, "-m", "pytest", "-v", "-p", "tools.sanitize"],
        cwd=tmp_path,
        env=os.environ | settings,
        capture_output=True,
        text=True,
    )
    assert run.returncode == pytest.ExitCode.TESTS_FAILED, run.stdout + run.stderr
    assert len(re.findall(r"^\S+ FAILED", run.stdout, re.M)) == tried
    assert sum(path.is_dir() for path in shared.iterdir()) == batches
    assert ("context is lost" in run.stdout + run.stderr) == loses_context
