"""What the patch costs a small call, and the step times of the models in examples/."""

import contextlib
import functools
import importlib
import statistics
from pathlib import Path

import pytest
import torch

import torchops
from torchops._tools import timing

aten, detops = torch.ops.aten, torch.ops.detops

TURNS = 21


class Modes:
    """Keeps a mode on from call to call, since switching costs more than the calls being timed."""

    def __init__(self):
        self.current, self.stack = None, contextlib.ExitStack()

    def call_in(self, mode, call):
        def switch_and_call():
            if self.current is not mode:
                self.stack.close()
                self.stack.enter_context(mode())
                self.current = mode
            return call()

        return switch_and_call


@pytest.fixture
def call_in():
    modes = Modes()
    with modes.stack:
        yield modes.call_in


def extra_micros(call, baseline):
    """The median over alternating batches, which cancels the drift of the host's speed."""
    return statistics.median(
        timing.batch_micros(call, 100) - timing.batch_micros(baseline, 100) for _ in range(TURNS)
    )


def retime_in_turns(row, ours, stock, deterministic=None, calls=100):
    """These calls are bound by the host, whose speed drifts by more than their differences."""
    contenders = [call for call in (ours, stock, deterministic) if call]

    def micros(call):
        call()  # switches the mode
        return timing.batch_micros(call, calls)

    turns = [[micros(call) for call in contenders] for _ in range(TURNS)]
    row.ours, row.default["torch"], *rest = map(statistics.median, zip(*turns, strict=True))
    row.deterministic = rest[0] if rest else None


# (the user's call, the ATen operator with its arguments, the same on detops)
SMALL_CALLS = {
    "scatter_add": lambda x, rows, out: (
        lambda: out.scatter_add(0, rows, x),
        functools.partial(aten.scatter_add.default, out, 0, rows, x),
        functools.partial(detops.scatter_add.default, out, 0, rows, x),
    ),
    "scatter_add_": lambda x, rows, out: (
        lambda: out.scatter_add_(0, rows, x),
        functools.partial(aten.scatter_add_.default, out, 0, rows, x),
        functools.partial(detops.scatter_add_.default, out, 0, rows, x),
    ),
    "sum": lambda x, rows, out: (
        lambda: x.sum(0),
        functools.partial(aten.sum.dim_IntList, x, [0]),
        functools.partial(detops.reduce_axis.default, x, [0]),
    ),
    "max": lambda x, rows, out: (
        lambda: x.max(1)[0],
        functools.partial(aten.max.dim, x, 1),
        functools.partial(detops.argreduce.default, x, 1),
    ),
}


@pytest.mark.parametrize("name", SMALL_CALLS)
def test_small_call(compare, call_in, device, name):
    x = torch.randint(100, (64, 16), device=device).float()
    rows = torch.randint(8, (64, 1), device=device).expand(-1, 16)
    call, through_aten, direct = SMALL_CALLS[name](x, rows, x.new_zeros(8, 16))
    expected = SMALL_CALLS[name](x, rows, x.new_zeros(8, 16))[0]()
    ours, stock = call_in(torchops.patch, call), call_in(contextlib.nullcontext, call)
    row = compare(
        ours,
        check=lambda result: torch.testing.assert_close(result, expected, rtol=0, atol=0),
        default=stock,
        peers={"detops": call_in(contextlib.nullcontext, direct)},
        required_on_cpu=None,
    )
    retime_in_turns(row, ours, stock)
    with torchops.patch():
        extra = extra_micros(through_aten, direct)
    row.strategy = f"patch adds {extra:.2f}"
    row.require("µs over detops", extra, at_most=1, on=device)


MODELS = {
    "gcn": "graph_networks",
    "gcn-sparse": "graph_networks",
    "sage": "graph_networks",
    "gat": "graph_networks",
    "gcn-large": "graph_networks",
    "recommender": "recommender",
    "force-field": "force_field",
    "moe": "mixture_of_experts",
    "moe-loop": "mixture_of_experts",
}
# torch.compile takes no sparse tensors, no double backward and no loop over the chosen experts.
COMPILABLE = ["gcn", "sage", "gat", "gcn-large", "moe", "recommender"]
NEEDS = {"graph_networks": "torch_geometric", "mixture_of_experts": "transformers"}


@pytest.fixture
def time_steps(compare, call_in, device, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "examples")

    def run(name, compiled):
        pytest.importorskip(NEEDS.get(MODELS[name], "torch"))
        example, training = map(importlib.import_module, (MODELS[name], "training"))

        def steps_in(mode):
            return call_in(mode, training.Trainer(example.MODELS[name], device, compiled).step)

        first_loss = training.Trainer(example.MODELS[name], device).step()
        ours = steps_in(getattr(example, "complete_recipe", torchops.patch))
        stock, deterministic = steps_in(contextlib.nullcontext), steps_in(training.deterministic)
        row = compare(
            ours,
            check=lambda loss: torch.testing.assert_close(loss, first_loss, rtol=1e-2, atol=0),
            default=stock,
            peers={"deterministic": deterministic},
        )
        row.deterministic = row.peers.pop("deterministic")
        if not compiled:  # Every switch would compile again.
            retime_in_turns(row, ours, stock, deterministic, calls=1 if "moe" in name else 2)
        row.required = 1 if name == "gcn-large" and not compiled else 1 / 1.1
        row.require("speedup", row.speedup, at_least=row.required)
        row.require("speedup over deterministic", row.deterministic_speedup, at_least=1)

    return run


@pytest.mark.cuda
@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_eager_step(time_steps, name):
    time_steps(name, compiled=False)


@pytest.mark.cuda
@pytest.mark.peers
@pytest.mark.parametrize("name", COMPILABLE)
def test_compiled_step(time_steps, name):
    time_steps(name, compiled=True)
