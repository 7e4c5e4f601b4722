"""What the patch costs a small call, and the step times of the models in examples/."""

import atexit
import contextlib
import functools
import importlib.util
import itertools
import multiprocessing
import os
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor, wait
from pathlib import Path

import pytest
import torch

import torchops
from torchops._tools import timing

aten, detops = torch.ops.aten, torch.ops.detops

TURNS = 21
EXAMPLES = Path(__file__).parents[1] / "examples"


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
COMPILABLE = ["gcn", "sage", "gat", "gcn-large", "recommender", "moe"]
NEEDS = {"graph_networks": "torch_geometric", "mixture_of_experts": "transformers"}
MODES = ("patched", "stock", "deterministic")
WARM_UP_STEPS, STEPS_PER_TURN, COMPILED_TURNS = 10, 3, 41


def load(name):
    """A function that makes the model's trainer, and the context manager of each of MODES."""
    if str(EXAMPLES) not in sys.path:
        sys.path.append(str(EXAMPLES))
    example, training = map(importlib.import_module, (MODELS[name], "training"))
    patched = getattr(example, "complete_recipe", torchops.patch)
    modes = patched, contextlib.nullcontext, training.deterministic
    return functools.partial(training.Trainer, example.MODELS[name]), modes


def is_installed(name):
    return importlib.util.find_spec(NEEDS.get(MODELS[name], "torch")) is not None


@pytest.fixture
def name(request):
    if not is_installed(request.param):
        pytest.skip(f"needs {NEEDS[MODELS[request.param]]}")
    return request.param


def require_speed(row, over_stock=1 / 1.1):
    row.required = over_stock
    row.require("speedup", row.speedup, at_least=over_stock)
    row.require("speedup over deterministic", row.deterministic_speedup, at_least=1)


def assert_same_loss(loss, expected):
    assert float(loss) == pytest.approx(float(expected), rel=1e-2)


@pytest.mark.cuda
@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS, indirect=True)
def test_eager_step(compare, call_in, device, name):
    make_trainer, modes = load(name)
    first_loss = make_trainer(device).step()
    steps = [call_in(mode, make_trainer(device).step) for mode in modes]
    row = compare(steps[0], check=lambda loss: assert_same_loss(loss, first_loss))
    retime_in_turns(row, *steps, calls=1 if "moe" in name else 2)
    require_speed(row, 1 if name == "gcn-large" else 1 / 1.1)


class Worker:
    """One compiled model in one mode. Each has a process, as patching discards compiled code."""

    mode = contextlib.ExitStack()

    @classmethod
    def start(cls, name, mode, device):
        os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # The workers fill the cores.
        make_trainer, modes = load(name)
        cls.mode.enter_context(modes[MODES.index(mode)]())
        atexit.register(cls.mode.close)
        cls.trainer = make_trainer(device, compiled=True)
        return [cls.trainer.step() for _ in range(WARM_UP_STEPS)][-1].item()

    @staticmethod
    def keep_to(cores):
        for thread in os.listdir("/proc/self/task"):
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread), cores)

    @classmethod
    def step_micros(cls):
        cls.trainer.step()  # refills the caches after the other workers' turns
        return timing.batch_micros(cls.trainer.step, STEPS_PER_TURN)


@pytest.fixture(scope="module")
def workers(request, device):
    """By model and mode, a worker and its future loss. All compile at once, before any timing."""
    tests = [item for item in request.session.items if "workers" in item.fixturenames]
    names = filter(is_installed, (test.callspec.params["name"] for test in tests))
    context = multiprocessing.get_context("spawn")
    with contextlib.ExitStack() as stack:
        started = {}
        for key in itertools.product(names, MODES):
            pool = stack.enter_context(ProcessPoolExecutor(1, context))
            started[key] = pool, pool.submit(Worker.start, *key, device)
        wait(loss for _, loss in started.values())
        # One core for the main thread and one for autograd's. Shared by all, they never go idle
        # for long, and no worker gets a faster pair.
        cores = sorted(os.sched_getaffinity(0))[-2:]
        for pool, _ in started.values():
            pool.submit(Worker.keep_to, cores).result()
        yield started


def median_interval(samples):
    """Holds the true median 95 times in 100, whatever the distribution."""
    ordered = sorted(samples)
    outside = int(len(ordered) / 2 - 0.98 * len(ordered) ** 0.5)
    return ordered[outside], ordered[-1 - outside]


@pytest.mark.cuda
@pytest.mark.peers
@pytest.mark.parametrize("name", COMPILABLE, indirect=True)
def test_compiled_step(compare, workers, name):
    pools, losses = zip(*(workers[name, mode] for mode in MODES), strict=True)
    patched_loss, stock_loss, _ = (loss.result() for loss in losses)
    steps = [lambda pool=pool: pool.submit(Worker.step_micros).result() for pool in pools]
    row = compare(steps[0], check=lambda _: assert_same_loss(patched_loss, stock_loss))
    turns = [[micros() for micros in steps] for _ in range(COMPILED_TURNS)]
    row.ours, row.default["torch"], row.deterministic = map(
        statistics.median, zip(*turns, strict=True)
    )
    low, high = median_interval(stock / ours for ours, stock, _ in turns)
    row.strategy = f"speedup within a turn {low:.2f} to {high:.2f}"
    row.scratch.clear()  # It was the workers'.
    require_speed(row)
