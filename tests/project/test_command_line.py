import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import torchops
from torchops.__main__ import main
from torchops._tools import demo


@pytest.fixture
def photograph(tmp_path):
    """A piece of the demo's own photograph, as a user's file."""
    image = pytest.importorskip("PIL.Image")
    pytest.importorskip("sklearn")
    pixels = demo.load_pixels(None)
    assert pixels.shape == (427, 640, 3)
    path = tmp_path / "piece.png"
    image.fromarray((pixels[::6, ::6] * 255).round().byte().numpy()).save(path)
    return path


@pytest.mark.slow
def test_demo_gives_one_correctly_rounded_result(photograph, device, capsys):
    assert main(["demo", str(photograph), "--steps", "2", "--device", device]) == 0
    output = capsys.readouterr().out
    rows = re.findall(r"^(\S.*?) +[\d,]+ µs.* ms +([\d,.]+) ulp +(\d+) +(\d+)$", output, re.M)
    assert [name for name, *_ in rows] == ["PyTorch", "PyTorch, deterministic", "torchops"]
    stock, deterministic, exact = ([float(n.replace(",", "")) for n in row[1:]] for row in rows)
    assert exact[0] <= 0.5 and exact[1:] == [1, 1]
    assert stock[0] > 0.5 and stock[2] > 1
    assert deterministic[1] == 1 and deterministic[2] > 1
    assert ("the same bits on the CPU" in output) == (device == "cuda")
    assert not torch.are_deterministic_algorithms_enabled()


def test_demo_measures_error_in_last_places():
    pixels, labels = torch.full((4, 3), 0.75), torch.zeros(4, dtype=torch.int64)
    sums = torch.tensor([[3, 3 + 2**-21, 3 - 2**-22]])
    assert demo.worst_error(sums, labels, pixels) == 2


def test_demo_explains_an_unreadable_photograph(tmp_path):
    pytest.importorskip("PIL")
    (tmp_path / "notes.jpg").write_text("not a photograph")
    for name in ("notes.jpg", "absent.jpg"):
        with pytest.raises(SystemExit, match=f"cannot read the photograph.*{name}"):
            main(["demo", str(tmp_path / name)])


@pytest.mark.slow
def test_bench_prints_a_row_for_each_workload_and_a_progress_bar(device, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert main(["bench", "--rows", "100", "--budget-ms", "1", "--device", device]) == 0
    output, progress = capsys.readouterr()
    assert len(re.findall(r"\d× +[\d,]+ +[\d.]+×$", output, re.M)) == 9
    assert "] 8/9" in progress


@pytest.mark.slow
def test_info_names_the_versions():
    command = [sys.executable, "-m", "torchops", "info"]
    output = subprocess.check_output(command, cwd=Path(torchops.__file__).parents[1], text=True)
    assert torchops.__version__ in output
    assert re.search(f"built against: +torch {re.escape(torch.__version__)}", output)
    assert ("GPU 0" in output) == torch.cuda.is_available()


@pytest.mark.parametrize("argv", [[], ["dance"], ["demo", "--colours", "0"]])
def test_bad_arguments_print_the_usage(argv, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(argv)
    assert "usage: python -m torchops" in capsys.readouterr().err
