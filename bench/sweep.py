"""Times every strategy on seeded random cases, to set the thresholds and to find cliffs."""

import argparse
import contextlib
import functools
import itertools
import json
import math
import random
import statistics
import time
from collections import Counter
from pathlib import Path

import everyday
import inputs
import torch
from harness import Rival
from known_misses import TIE, is_excused
from report import figure

import torchops
from torchops._routing import force_strategy, strategies
from torchops._tools import timing

detops = torch.ops.detops

# The reference of the tests, which no planner chooses.
NEVER_CHOSEN = {"exact"}
WIDTHS = [1, 3, 7, 33, 100, 1000]
DTYPES = ["float32"] * 4 + ["float16", "bfloat16", "float64", "int32", "int64"]
DRAWS = {
    draw.__name__: draw for draw in (inputs.uniform, inputs.zipf, inputs.ascending, inputs.equal)
}
# rows: an expanded index along dim 0. columns: along dim 1. full: an index for each element.
LAYOUTS = ["rows"] * 3 + ["rows-transposed", "columns", "full-dim0", "full-dim1"]
# PyTorch takes seconds beyond this when all updates go to one slot.
MOST_EQUAL_UPDATES = 10**6
MOST_ELEMENTS = {"cuda": 1e8, "cpu": 1e7}
SLOW_MICROS = 100_000
NEAR_BEST, WANTED_SHARE, LEAST_SPEEDUP = 1.25, 0.95, 0.4
LEAST_EVERYDAY_SPEEDUP = 0.7
# A share of the cases varies far less from run to run than a time does.
SHARE_DRIFT = 0.02


def log_uniform(draw, low, high):
    return round(math.exp(draw.uniform(math.log(low), math.log(max(low, high)))))


def random_values(shape, dtype, device):
    dtype = getattr(torch, dtype)
    if dtype.is_floating_point:
        return torch.randn(shape, dtype=dtype, device=device)
    return torch.randint(-(2**30), 2**30, shape, dtype=dtype, device=device)


def scatter_case(draw, elements, device):
    """The case's description, our operator and its arguments, and PyTorch's call."""
    width, dtype = draw.choice(WIDTHS), draw.choice(DTYPES)
    spread, layout = draw.choice(list(DRAWS)), draw.choice(LAYOUTS) if width > 1 else "scalars"
    most = elements // width
    updates = log_uniform(draw, 100, min(most, MOST_EQUAL_UPDATES) if spread == "equal" else most)
    slots = log_uniform(draw, 2, min(most, 100 * updates))
    op = draw.choice(["scatter_add"] * 3 + ["scatter_add_"])
    case = {"op": op, "updates": updates, "width": width, "slots": slots, "dtype": dtype}
    case |= {"index": spread, "layout": layout}

    # All are made with the scattered dim first; `last` stores that dim innermost.
    last = layout in ("columns", "full-dim1")
    transposed = last or layout == "rows-transposed"
    src = random_values((width, updates) if transposed else (updates, width), dtype, device)
    src = src.T if transposed else src
    target = src.new_zeros(width, slots).T if last else src.new_zeros(slots, width)
    if layout.startswith("full"):
        index = DRAWS[spread](updates * width, slots, device).view(updates, width)
        index = index.T.contiguous().T if last else index
    else:
        index = inputs.expanded(DRAWS[spread](updates, slots, device), src)
    if layout == "scalars":
        arguments = target[:, 0], 0, index[:, 0], src[:, 0]
    else:
        arguments = (target.T, 1, index.T, src.T) if last else (target, 0, index, src)
    return case, arguments, lambda: getattr(torch.Tensor, op)(*arguments)


def reduction_case(draw, elements, device):
    op, dtype = draw.choice(["reduce_axis", "argreduce"]), draw.choice(DTYPES)
    total = log_uniform(draw, 1000, elements)
    inner = draw.choice([width for width in [1, 1, *WIDTHS] if 2 * width <= total])
    length = log_uniform(draw, 2, total // inner)
    outer = max(1, total // (inner * length))
    layout = draw.choice(["dense"] * 3 + ["sliced"])
    if layout == "dense":
        x = random_values((outer, length, inner), dtype, device)
    else:
        x = random_values((outer, length + 1, inner), dtype, device)[:, 1:]
    case = {"op": op, "outer": outer, "length": length, "inner": inner, "dtype": dtype}
    stock = torch.sum if op == "reduce_axis" else torch.max
    return case | {"layout": layout}, (x, 1), lambda: stock(x, 1)


def as_bytes(result):
    parts = result if isinstance(result, tuple) else [result]
    return torch.cat([part.contiguous().view(-1).view(torch.uint8) for part in parts])


def contender(call, mode, budget_ms, keep=lambda result: None):
    """A Rival whose first result `keep` sees. A slow call is made only that once."""
    with mode():
        start = timing.clock()
        result = call()
        micros = (timing.clock() - start) * 1e6
        keep(result)
        del result
    known_micros = micros if micros > SLOW_MICROS else None
    return Rival(call, budget_ms, mode, rewarms=True, known_micros=known_micros)


def micros_in_turns(contenders):
    """Small calls are bound by the host, whose speed drifts by more than their differences."""
    for _ in range(timing.BATCHES):
        for rival in contenders.values():
            rival.run_batch()
    return {name: rival.micros() for name, rival in contenders.items()}


def measure(family, case, arguments, stock, options):
    op = case["op"]
    call = functools.partial(getattr(detops, op), *arguments)
    chosen = torchops.explain(op, *arguments).strategy
    results, disagree, contenders, scratch = [], [], {}, {}
    for name in dict.fromkeys([chosen, *strategies(family, options.device)]):
        mode = functools.partial(force_strategy, "" if name == chosen else name)
        with mode():
            plan = torchops.explain(op, *arguments)
        if plan.strategy != name or name in NEVER_CHOSEN:
            continue
        if op.endswith("_"):
            arguments[0].zero_()
        contenders[name] = contender(
            call, mode, options.budget_ms, lambda result: results.append(as_bytes(result))
        )
        scratch[name] = plan.scratch_bytes
        if name != chosen and not torch.equal(results.pop(), results[0]):
            disagree.append(name)
    contenders["torch"] = contender(stock, contextlib.nullcontext, options.budget_ms)
    if options.device == "cuda" and op.startswith("scatter"):  # Elsewhere the modes are one.
        with contextlib.suppress(torch.OutOfMemoryError):
            contenders["deterministic"] = contender(
                stock, timing.torch_deterministic, options.budget_ms
            )
    times = micros_in_turns(contenders)
    rivals = {name: times.pop(name, None) for name in ("torch", "deterministic")}
    measured = {"chosen": chosen, "times": times, "scratch": scratch, "disagree": disagree}
    return {"case": case, **measured, **rivals}


def measure_operator(family, make_case, draw, options):
    return measure(family, *make_case(draw, int(options.elements), options.device), options)


@contextlib.contextmanager
def patched_with(strategy):
    with torchops.patch(), force_strategy(strategy) as ran:
        yield ran


def measure_everyday(draw, options):
    """A call of everyday.py at other sizes, through the patch. "auto" forces no strategy."""
    name = draw.choice(list(everyday.MIX))
    workload = everyday.varied(everyday.MIX[name], draw)
    shrink = min(1, options.elements / MOST_ELEMENTS["cuda"]) ** 0.5
    workload = workload.resized(int(workload.count * shrink), int(workload.slots * shrink))
    call = workload.make(options.device)
    with torchops.patch():
        result = call.run()
    try:
        call.check(result)
        disagree = []
    except AssertionError:
        disagree = ["auto"]
    del result

    contenders = {"auto": contender(call.run, torchops.patch, options.budget_ms)}
    families = ["scatter", "assign"]
    for strategy in (name for family in families for name in strategies(family, options.device)):
        if strategy in NEVER_CHOSEN:
            continue
        mode = functools.partial(patched_with, strategy)
        with mode() as ran:
            call.run()
        if strategy in ran:
            contenders[strategy] = contender(call.run, mode, options.budget_ms)
    contenders["torch"] = contender(call.run, contextlib.nullcontext, options.budget_ms)
    times = micros_in_turns(contenders)
    rivals = {"torch": times.pop("torch"), "deterministic": None}
    case = {"call": name, "count": workload.count, "slots": workload.slots}
    return {"case": case, "chosen": "auto", "times": times, "disagree": disagree, **rivals}


FAMILIES = {
    "scatter": functools.partial(measure_operator, "scatter", scatter_case),
    "reduce": functools.partial(measure_operator, "reduce", reduction_case),
    "everyday": measure_everyday,
}


def ours_of(record):
    return record["times"][record["chosen"]]


def describe(record):
    times = " ".join(
        f"{'*' * (name == record['chosen'])}{name}={figure(micros)}"
        for name, micros in record["times"].items()
    )
    rivals = f"torch={figure(record['torch'])} determ.={figure(record['deterministic'])}"
    return f"#{record['number']} {' '.join(map(str, record['case'].values()))} | {times} {rivals}"


def removal_costs(records):
    """By strategy, how much slower the best one would be without it: (geometric mean, worst case).

    The worst case is infinite if no other strategy runs it.
    """
    costs = {}
    for name in dict.fromkeys(name for record in records for name in record["times"]):
        losses = [
            min((time for other, time in times.items() if other != name), default=math.inf)
            / min(times.values())
            for times in (record["times"] for record in records)
        ]
        finite = [loss for loss in losses if loss < math.inf]
        costs[name] = statistics.geometric_mean(finite or [1]), max(losses)
    return costs


def holds(key, value, at_least, **tolerances):
    if value >= at_least:
        return True
    excused = is_excused(key, value, at_least=at_least, **tolerances)
    print(f"MISS{' (a tie, or known)' * excused}: {key[-1]} {value:.3g} < {at_least:.3g}")
    return excused


def summarize(family, records, device):
    """Print the findings and return whether every bound held, but for ties and known misses."""
    print(f"\n{family}: {len(records)} cases ({', '.join(records[0]['case'])}); µs, * is chosen")
    print("chosen:", dict(Counter(record["chosen"] for record in records)))
    print("fastest:", dict(Counter(min(r["times"], key=r["times"].get) for r in records)))
    if family != "everyday":  # There "auto" stands in for any strategy.
        for name, (mean, worst) in removal_costs(records).items():
            print(f"without {name}: {mean - 1:+.1%} in the geometric mean, at worst {worst:.2f}×")
    mean = statistics.geometric_mean(r["torch"] / ours_of(r) for r in records)
    print(f"geometric mean speed-up over PyTorch's default: {mean:.2f}")
    least = LEAST_EVERYDAY_SPEEDUP if family == "everyday" else LEAST_SPEEDUP
    rankings = [
        ("the best strategy", lambda r: min(r["times"].values()), 1 / NEAR_BEST, WANTED_SHARE),
        ("PyTorch's default", lambda r: r["torch"], least, 1),
        ("PyTorch's deterministic mode", lambda r: r["deterministic"], 1 - TIE, 1),
    ]
    held = True
    for rival, time_of, bound, wanted in rankings:
        speeds = [(time_of(r) / ours_of(r), r) for r in records if time_of(r)]
        if not speeds:
            continue
        speeds.sort(key=lambda pair: pair[0])
        share = sum(speed >= bound for speed, _ in speeds) / len(speeds)
        print(
            f"at least {bound:g}× the speed of {rival}: {share:.1%} (wanted {wanted:.0%}); worst:"
        )
        for speed, record in speeds[:10]:
            print(f"  {speed:.2f}× {describe(record)}")
        row = device, "sweep", family
        held &= holds(
            (*row, f"share near {rival}"), share, wanted, tie=SHARE_DRIFT, drift=SHARE_DRIFT
        )
        if wanted == 1:
            held &= holds((*row, f"least speed beside {rival}"), speeds[0][0], bound)
    for record in records:
        if record["disagree"]:
            held = False
            print(f"WRONG BYTES from {record['disagree']}: {describe(record)}")
    return held


def sweep(family, options, log):
    deadline = time.monotonic() + options.seconds / len(options.families)
    for number in options.case or itertools.count():
        # Seeded apart, so that one case can be run again alone.
        torch.manual_seed(number)
        draw = random.Random(f"{family} {options.seed} {number}")
        record = {"family": family, "number": number, **FAMILIES[family](draw, options)}
        print(json.dumps(record), file=log, flush=True)
        yield record
        if time.monotonic() > deadline:
            return


def main(argv=None):
    parser = argparse.ArgumentParser("./dev sweep", description=__doc__)
    add = parser.add_argument
    add("--family", action="append", dest="families", choices=FAMILIES, help="default: all")
    add("--seconds", type=float, default=120, help="in all, shared by the families")
    add("--seed", type=int, default=0)
    add("--case", type=int, action="append", help="only the case of this number")
    add("--elements", type=float, help="the largest input (default 1e8; 1e7 on the CPU)")
    add("--budget-ms", type=float, default=4, help="time for each contender")
    add("--device", choices=["cuda", "cpu"], default="cuda" if torch.cuda.is_available() else "cpu")
    add("--report", type=Path, default=".benchmarks/sweep.jsonl", help="a line for each case")
    options = parser.parse_args(argv)
    options.families = options.families or list(FAMILIES)
    options.elements = options.elements or MOST_ELEMENTS[options.device]

    print(f"{timing.device_name(options.device)}, torch {torch.__version__}")
    options.report.parent.mkdir(parents=True, exist_ok=True)
    with options.report.open("w") as log:
        held = [
            summarize(family, list(sweep(family, options, log)), options.device)
            for family in options.families
        ]
    return 0 if all(held) else 1


if __name__ == "__main__":
    raise SystemExit(main())
