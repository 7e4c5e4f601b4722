"""`verify`, `record` and `compare` on whole programs. tests/record has the causes one by one."""

import re
import sys

import pytest
from commands import ROOT, line_of

from torchops.__main__ import main
from torchops._recording import trace
from torchops._running import verify

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)  # as `python -m` does
    monkeypatch.setenv("PYTHONPATH", str(ROOT))


LOADER = """
import numpy, torch

class Rows(torch.utils.data.Dataset):
    def __len__(self): return 8
    def __getitem__(self, i):
        return torch.tensor(numpy.random.default_rng(SEED).random(3) + i)  # made

unused = torch.nn.Linear(3, 3)
w = torch.ones(3, dtype=torch.float64)
for batch in torch.utils.data.DataLoader(Rows(), batch_size=2, num_workers=1):
    w -= batch.mean(0)  # read
print(torch.tensor([2.0**60, 1, -2.0**60]).sum().item())
"""


def test_verify_passes_a_program_that_repeats_and_shows_progress(tmp_path, capfd, monkeypatch):
    monkeypatch.setattr(verify, "PROGRESS_SECONDS", 0.1)
    (tmp_path / "train.py").write_text(LOADER.replace("SEED", "0"))
    assert main(["verify", "train.py"]) == 0
    output, report = capfd.readouterr()
    assert output == "1.0\n1.0\n"  # patched
    assert "run 1 and run 2 agree: " in report
    assert re.search(r"run 2 of 2: \d+ s, at step 1", report)


def test_verify_names_a_loader_and_its_worker(tmp_path, capfd):
    (tmp_path / "train.py").write_text(LOADER.replace("SEED", ""))
    assert main(["verify", "--stock", "--runs", "3", "-m", "train"]) == 1
    output, report = capfd.readouterr()
    assert output == "0.0\n0.0\n"  # unpatched, and no third run after a difference
    words = " ".join(report.split())
    assert "cause: data came in different operator: mean(float64[2, 3])" in words
    assert f"line: train.py:{line_of(LOADER, '# read')}" in words
    assert f"at train.py:{line_of(LOADER, '# made')}: data came in different" in words


RANKS = """
import os, sys, torch, torch.distributed as dist

def train(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    torch.manual_seed(os.getpid() if rank == 1 else 0)
    model = torch.nn.Linear(4, 1)
    dist.broadcast(model.weight.data, 0), dist.broadcast(model.bias.data, 0)
    x = torch.randn(8, 4)  # here
    model(x).square().sum().backward()
    dist.all_reduce(model.weight.grad)
    print(model.weight.grad.sum().item())
    dist.destroy_process_group()

import tempfile
with tempfile.TemporaryDirectory() as folder:
    torch.multiprocessing.start_processes(train, [folder], 2, start_method="fork")
"""


def test_traces_follow_ranks_and_blame_the_one_at_fault(tmp_path, capfd):
    (tmp_path / "train.py").write_text(RANKS)
    for name in "ab":
        assert main(["record", "-o", name, "train.py"]) == 0
    names = {process.name for process in trace.read(tmp_path / "a") if process.alive is not None}
    assert names == {"main", "main > rank 0", "main > rank 1"}
    assert main(["compare", "a", "a"]) == 0
    capfd.readouterr()
    assert main(["compare", "a", "b"]) == 1
    words = " ".join(capfd.readouterr().out.split())
    assert f"line: train.py:{line_of(RANKS, '# here')} step: 1 process: rank 1" in words
    assert "In rank 0: sum at" in words and "a collective delivered other values" in words


def test_a_killed_program_leaves_a_trace(tmp_path, capfd):
    (tmp_path / "train.py").write_text(
        "import os, torch\nfor i in range(2000): torch.ones(2)\nos.kill(os.getpid(), 9)"
    )
    assert main(["record", "-o", "trace", "train.py"]) == 128 + 9
    assert main(["compare", "trace", "trace"]) == 0
    assert "as far as both go" in capfd.readouterr().out


def test_other_outcomes_have_their_own_status(tmp_path, capfd):
    assert main(["verify", sys.executable, "-c", "raise SystemExit(1)"]) == 3
    assert "failed in run 1, with status 1" in capfd.readouterr().err
    assert main(["verify", sys.executable, "-c", "pass"]) == 2
    assert "no process imported torch" in capfd.readouterr().err
    (tmp_path / "train.py").write_text("pass")
    for argv in (
        ["verify", "--runs", "1"],
        ["verify", "--stock", "--deterministic"],
        ["record", "-o", "train.py"],
        ["record", "-o", "absent/trace"],
    ):
        with pytest.raises(SystemExit, match="2"):
            main([*argv, "train.py"])
    assert (tmp_path / "train.py").read_text() == "pass"
