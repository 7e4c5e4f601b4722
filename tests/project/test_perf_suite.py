"""The perf suite's checks reject wrong results, and its reports say what was measured."""

import json
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import chart
import checks
import everyday
import known_misses
import pytest
import report
import sweep
import tables
import torch
from exact import DATA_KINDS, FLOATS, make_data, total

import torchops
from tools import dev

detops = torch.ops.detops
ROOT = Path(__file__).parents[2]
MACHINE = {"device": "A card", "torch": "2.13.0", "copy_bytes_per_micro": 3e6}


def one_step_up(tensor):
    return torch.nextafter(tensor, tensor.new_tensor(torch.inf))


@pytest.mark.parametrize("kind", DATA_KINDS)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_the_fast_exact_total_is_the_slow_one(device, dtype, kind):
    terms = make_data((200,), dtype, kind)
    assert repr(checks.exact_total(terms.to(device))) == repr(total(terms.tolist()))


@pytest.mark.parametrize("reduce", ["sum", "mean", "amax"])
def test_check_scatter_rejects_a_last_bit_and_one_stray_output(device, reduce):
    src, target = torch.randn(5000, 3, device=device), torch.randn(200, 3, device=device)
    arguments = target, 0, torch.randint(200, src.shape, device=device), src, reduce
    right = detops.det_scatter(*arguments)
    checks.check_scatter(right, *arguments)
    stray = right.clone()
    stray[77, 1] *= 1.0001
    for wrong in (one_step_up(right), stray):
        with pytest.raises(AssertionError):
            checks.check_scatter(wrong, *arguments)


def test_check_sums_rejects_what_float64_cannot_tell_apart(device):
    x = torch.randn(300, 4, dtype=torch.float64, device=device)
    right = detops.reduce_axis(x, 0)
    checks.check_sums(right, x, 0)
    with pytest.raises(AssertionError, match="differ"):
        checks.check_sums(one_step_up(right), x, 0)


def test_targets_apply_to_their_own_device():
    row = report.Row("a", "g", "cuda", ours=10.0, default={"slow": 50.0, "fast": 20.0})
    row.require("speedup", row.speedup, at_least=2)
    row.require("speedup", row.speedup, at_least=9, on="cpu")
    assert row.misses == []
    row.require("speedup", row.speedup, at_least=2.5)
    row.require("time", row.ours, at_most=9)
    assert row.misses == ["speedup 2 < 2.5", "time 10 > 9"]


@pytest.mark.parametrize(
    ("name", "bound", "value", "is_new"),
    [
        ("other", {"at_least": 2}, 1.95, False),
        ("other", {"at_least": 2}, 1.8, True),
        ("other", {"at_least": 2}, float("nan"), True),
        ("known", {"at_least": 2}, 0.9, False),
        ("known", {"at_least": 2}, 0.8, True),
        ("other", {"at_most": 0.5}, 0.52, False),
        ("other", {"at_most": 0.5}, 1.1, True),
        ("known", {"at_most": 0.5}, 1.1, False),
        ("known", {"at_most": 0.5}, 1.2, True),
    ],
)
def test_only_a_new_or_worse_miss_fails(monkeypatch, name, bound, value, is_new):
    monkeypatch.setitem(known_misses.KNOWN_MISSES, ("cuda", "g", "known", "figure"), 1.0)
    row = report.Row(name, "g", "cuda", ours=1.0)
    row.require("figure", value, **bound)
    assert len(row.misses) == 1 and "MISS" in row.line()
    assert row.new_misses() == (row.misses if is_new else [])


def test_the_cost_of_removing_a_strategy():
    times = [{"a": 1.0, "b": 4.0}, {"a": 2.0, "b": 2.0, "c": 3.0}, {"b": 1.0}]
    costs = sweep.removal_costs([{"times": case} for case in times])
    assert costs == {"a": (pytest.approx(4 ** (1 / 3)), 4), "b": (1, float("inf")), "c": (1, 1)}


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize(
    "name", {workload.kind: name for name, workload in reversed(everyday.MIX.items())}.values()
)
def test_everyday_checks_tell_right_from_wrong(device, name):
    call = everyday.MIX[name].resized(6, 9).make(device)
    with torchops.patch():
        result = call.run()
    wrong = tuple(part + 1 for part in result) if isinstance(result, tuple) else result + 1
    call.check(result)
    with pytest.raises(AssertionError):
        call.check(wrong)


def test_losses_are_of_ratios_not_times():
    saved = report.Row("a", "g", "cuda", 10.0, {"torch": 20.0})
    assert report.Row("a", "g", "cuda", 30.0, {"torch": 55.0}).losses(saved, 0.15) == []
    assert report.Row("a", "g", "cuda", 10.0, {"torch": 16.0}).losses(saved, 0.15) != []


def test_tables_and_chart_show_wins_and_losses(tmp_path, capsys):
    rows = [
        report.Row("win", "scatter_add", "cuda", 1000.0, {"torch": 8000.0}, deterministic=32000.0),
        report.Row("1->2", "scatter_add", "cuda", 20.0, {"torch": 10.0}),
    ]
    saved, picture = str(tmp_path / "run.json"), str(tmp_path / "chart.svg")
    report.save(saved, MACHINE, rows)
    assert report.load(saved) == (MACHINE, rows)
    tables.main([saved])
    output = capsys.readouterr().out
    assert "| win | 1,000 | 8,000 | 8.00× | 32,000 | 32.0× |" in output
    assert "Geometric mean speed-up: 2.00×" in output
    chart.main([saved, "-o", picture])
    labels = {element.text for element in ElementTree.parse(picture).iter()}
    assert {"win", "8.00×", "0.25×", "1->2", "0.50×"} <= labels


@pytest.mark.slow
def test_the_sweep_is_seeded_and_its_strategies_agree(tmp_path, device):
    def run(numbers):
        path = tmp_path / "sweep.jsonl"
        options = ["--elements", "2e4", "--budget-ms", "0.01", "--device", device]
        sweep.main([*options, "--report", str(path), *(f"--case={n}" for n in numbers)])
        return [json.loads(line) for line in path.read_text().splitlines()]

    records = run(range(25))
    assert len(records) == 75 and not any(record["disagree"] for record in records)
    assert [r["case"] for r in run([7])] == [r["case"] for r in records if r["number"] == 7]


@pytest.mark.slow
def test_the_sweep_starts_outside_pytest():
    assert dev.run_python("bench/sweep.py", "--help") == 0


@pytest.mark.slow
def test_a_run_fails_on_a_loss_against_a_saved_one(tmp_path):
    pytest.importorskip("pytest_benchmark")
    unbeatable = report.Row("1e1->1e1", "grid", "cpu", 1.0, {"torch": 1e9})
    beatable = report.Row("1e2->1e1", "grid", "cpu", 1e9, {"torch": 1.0})
    report.save(tmp_path / "saved.json", MACHINE, [unbeatable, beatable])
    command = [sys.executable, "-m", "pytest", "--device=cpu", "--budget-ms=1", "--no-targets"]
    command += [f"bench/bench_scatter.py::test_grid[{row.name}]" for row in (unbeatable, beatable)]
    command += [f"--against={tmp_path}/saved.json", f"--report={tmp_path}/run.json"]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert "1 failed, 1 passed" in run.stdout, run.stdout + run.stderr
    assert "fell from 1e+09" in report.load(tmp_path / "run.json")[1][0].misses[-1]
