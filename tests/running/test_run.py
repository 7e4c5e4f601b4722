"""`python -m torchops run`: the program, its children and the report."""

import importlib.util
import os
import re
import subprocess
import sys

import pytest
from commands import line_of, torchops_command

from torchops.__main__ import main
from torchops._running import program
from torchops._running.settings import Settings

pytestmark = pytest.mark.slow


def sections(stderr):
    """The report, as {title: {entry: (count, site)}}."""
    found = {}
    for line in stderr.split("torchops report\n")[1].splitlines():
        if row := re.fullmatch(r" +([\d,]+)  (.*?)(?:  +(\S+))?", line):
            found[title][row[2]] = (int(row[1].replace(",", "")), row[3])  # noqa: F821
        else:
            title = line.strip().split(":")[0].split(",")[0]
            found[title] = {}
    return found


SCRIPT = """
import atexit, pickle, sys, torch, helper

class Checkpoint: pass
atexit.register(lambda: print(type(pickle.loads(pickle.dumps(Checkpoint()))).__name__))

library = torch.library.Library("vendor", "DEF")
library.define("twice(Tensor x) -> Tensor")
library.impl("twice", lambda x: 2 * x, "CompositeExplicitAutograd")

x = torch.tensor(helper.TERMS, device=sys.argv.pop())
print(__name__, sys.argv[1:], torch.ops.vendor.twice(x).sum().item())
x.to_sparse().sum(0)
image = torch.ones(1, 1, 4, 4, device=x.device, requires_grad=True)
y = torch.conv2d(image, image)
y.backward(y)
torch.ones(2, 2, device=x.device).mm(torch.ones(2, 2, device=x.device))
x.cumsum(0), x.long().cumsum(0)
raise KeyError("from the script")
"""


def test_the_report_gives_sites_even_when_the_script_fails(tmp_path, device):
    (tmp_path / "train.py").write_text(SCRIPT)
    (tmp_path / "helper.py").write_text("TERMS = [2.0**60, 1, -2.0**60]")
    done = torchops_command("run", "train.py", "--strict", "--", "-h", device, cwd=tmp_path)
    assert done.returncode == 1
    assert done.stdout == "__main__ ['--strict', '--', '-h'] 2.0\nCheckpoint\n"
    error = done.stderr.split("torchops report")[0]
    assert error.endswith("KeyError: 'from the script'\n")
    assert "_running" not in error

    def once(marker):
        return 1, f"train.py:{line_of(SCRIPT, marker)}"

    report = sections(done.stderr)
    assert report["served by torchops"]["sum"][1] == once("vendor.twice")[1]
    assert report["passed on to PyTorch"][f"sum (Sparse{device.upper()} tensor)"] == once("sparse")
    assert report["third-party operators"] == {"vendor::twice": once("vendor.twice")}
    rounded = report["sums that stayed PyTorch's"]
    assert (rounded["mm"], rounded["convolution"]) == (once(".mm("), once("conv2d"))
    varies = report["ran on the CPU" if device == "cpu" else "non-deterministic PyTorch operators"]
    assert varies["convolution_backward"] == once("conv2d")  # the forward line
    assert ("cumsum" in varies) != ("cumsum" in report["served by torchops"])


FAMILY = """
import multiprocessing, os, subprocess, sys, torch

def work(label, *_):
    x = torch.tensor([2.0**60, 1, -2.0**60])
    total = torch.zeros(1).index_add(0, torch.zeros(3).long(), x).item()
    x.to_sparse().sum(0)  # passed on, so strict would raise
    import torchops
    torch.manual_seed(0)
    ours = torch.randperm(50).equal(torchops.randperm(50, generator=torch.manual_seed(0)))
    print(label, total, ours, getattr(sys, "customized", False), flush=True)

if __name__ == "__main__" and len(sys.argv) > 1:
    work(sys.argv[1])
elif __name__ == "__main__":
    with multiprocessing.get_context("fork").Pool(1) as pool:  # whose worker is killed
        pool.apply(work, ["fork"])
    bare = {"RANK": "1", "LD_PRELOAD": os.environ.get("LD_PRELOAD", "")}  # see tools/matrix.py
    subprocess.run([sys.executable, __file__, "subprocess"], env=bare, check=True)
    os.environ["PYTHONPATH"] = os.path.abspath("custom")
    torch.multiprocessing.spawn(work)
    server = multiprocessing.get_context("forkserver").Process(target=work, args=["forkserver"])
    server.start()
    server.join()
    subprocess.run([sys.executable, "-c", "import torch; print('other torch')"], cwd="other")
    subprocess.run([sys.executable, "-I", "-c", "pass"])
"""


def test_children_inherit_the_patch_and_are_reported(tmp_path):
    (tmp_path / "family.py").write_text(FAMILY)
    for name, text in {
        "custom/sitecustomize.py": "import sys; sys.customized = True",
        "other/torch.py": "",
    }.items():
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(text)
    done = torchops_command("run", "--strict", "--randperm", "-m", "family", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines() == [
        "fork 1.0 True False",
        "subprocess 1.0 False False",
        "0 1.0 False True",
        "forkserver 1.0 False True",
        "other torch",
    ]
    report = sections(done.stderr)
    assert report["served by torchops"]["index_add"] == (
        4,
        f"family.py:{line_of(FAMILY, 'index_add')}",
    )
    assert report["passed on to PyTorch"]["sum (SparseCPU tensor)"][0] == 4
    names = re.search("patched processes: (.*)", done.stderr)[1].split(", ")
    assert {"main", "ForkPoolWorker-1", "rank 0", "rank 1", "ForkServerProcess-3"} <= set(names)
    unpatched = done.stderr.split("processes that ran unpatched:\n")[1].splitlines()
    assert len(unpatched) == 2
    assert "-I -c: its Python was told to ignore" in unpatched[0]
    assert "-c: AttributeError" in unpatched[1]


LIGHTNING = """
import lightning, torch

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(8, 2)
    def training_step(self, batch):
        return self.table(batch).mean()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())

trainer = lightning.Trainer(accelerator="cpu", devices=2, max_epochs=1, barebones=True)
trainer.fit(Model(), torch.utils.data.DataLoader(range(8)))
"""


def test_both_ranks_of_lightning_are_patched(tmp_path):
    if importlib.util.find_spec("lightning") is None:  # importing it here would take seconds
        pytest.skip("needs lightning")
    (tmp_path / "train.py").write_text(LIGHTNING)
    done = torchops_command("run", "train.py", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert sections(done.stderr)["served by torchops"]["embedding_backward"][0] == 8
    assert "patched processes: main, rank 1\n" in done.stderr


def test_a_child_without_torch_loads_nothing_more(tmp_path):
    def loaded(environment):
        code = "import sys; print(sorted({*sys.modules} - {'sitecustomize'}), sys.path)"
        return subprocess.check_output([sys.executable, "-c", code], env=environment)

    assert loaded(dict(os.environ) | Settings(str(tmp_path)).variables(os.environ)) == loaded(None)


def test_options_reach_the_children_of_an_installed_command(tmp_path, monkeypatch):
    code = (
        "import torchops, torch; torch.manual_seed(0); "
        "print(torch.randperm(50).equal(torchops.randperm(50, generator=torch.manual_seed(0))), "
        "torch.are_deterministic_algorithms_enabled())"
    )
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/launch").write_text(f'#!/bin/sh\nRANK=3 exec "{sys.executable}" -c "{code}"\n')
    (tmp_path / "bin/launch").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=os.pathsep)
    done = torchops_command("run", "--child-randperm", "--deterministic", "launch", cwd=tmp_path)
    assert (done.returncode, done.stdout) == (0, "True True\n")
    assert sections(done.stderr)["served by torchops"]["randperm"][0] == 1


@pytest.mark.parametrize("arguments", [["-x", "--", "-h"], ["--", "--strict"], ["-m", "other"]])
def test_a_program_keeps_its_own_arguments(arguments):
    for start in (["-m", "json.tool"], [__file__]):
        _, command = program.parse(program.make_parser("run", ""), [*start, *arguments])
        assert command == [sys.executable, *start, *arguments]


@pytest.mark.parametrize("argv", [["absent.py"], ["-m", "absent.module"], []])
def test_a_missing_program_is_named(argv, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["run", *argv])
    assert re.search("no such .*: absent|name the script", capsys.readouterr().err)
