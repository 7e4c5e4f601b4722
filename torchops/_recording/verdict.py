"""Compares two traces, process by process and thread by thread, and says what it found."""

import itertools
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from .._text import plain
from . import trace, wording
from .differences import Cause, Comparison
from .trace import Process, Site, TraceError


class Verdict(NamedTuple):
    agrees: bool
    lines: list[str]
    is_main_cut: bool = False


class _Thread(NamedTuple):
    name: str  # empty for the main thread of the first process
    # Workers and side threads get their work by chance, so only what they deliver is judged.
    is_judged: bool
    process: Process
    number: int


def _threads(path: Path) -> dict[str, _Thread]:
    threads: dict[str, _Thread] = {}
    namesakes: Counter[str] = Counter()
    for process in sorted(trace.read(path), key=lambda process: process.launched):
        if not process.threads:
            continue
        namesakes[process.name] += 1
        name = "" if process.name == "main" else process.name.removeprefix("main > ")
        name += f" #{namesakes[process.name]}" if namesakes[process.name] > 1 else ""
        for number in sorted(process.threads):
            label = f"{name or 'main'}, thread {number}" if number else name
            is_judged = not process.is_worker and (
                number == 0 or number in process.training_threads
            )
            threads[label] = _Thread(label, is_judged, process, number)
    if not threads:
        raise TraceError(f"{path} holds no operators")
    if not any(thread.is_judged for thread in threads.values()):
        return {label: thread._replace(is_judged=True) for label, thread in threads.items()}
    return threads


def compare(
    paths: tuple[Path, Path],
    labels: tuple[str, str],
    list_all: bool = False,
    tick: Callable[[int], None] = lambda step: None,
) -> Verdict:
    a, b = map(_threads, paths)
    judged: dict[str, Comparison] = {}
    others: dict[str, Comparison] = {}
    for name in sorted(a.keys() & b.keys()):
        comparison = Comparison(a[name].process, b[name].process, a[name].number)
        comparison.run(list_all, tick)
        (judged if a[name].is_judged or b[name].is_judged else others)[name] = comparison
    is_cut = any(comparison.is_cut for comparison in judged.values())
    alone = [
        f"  {plain(name or 'main')} ran operators only in {label}"
        for label, own, other in zip(labels, (a, b), (b, a), strict=True)
        for name, thread in own.items()
        if thread.is_judged and name not in other
    ]

    found = [(name, c.first) for name, c in judged.items() if c.first is not None]
    found.sort(key=lambda item: (item[1].cause is Cause.RECEIVED, item[1].call.step, item[1].place))
    agrees = not found and (not alone or (is_cut and bool(judged)))
    both = " and ".join(labels)
    if found:
        lines = [f"{both} differ. The first difference:"]
        lines += wording.in_full(found[0][1], found[0][0], labels)
        lines += [f"  In {plain(name or 'main')}: {wording.briefly(d)}" for name, d in found[1:9]]
    elif agrees:
        calls = sum(comparison.calls for comparison in judged.values())
        steps = max(a[name].process.steps or judged[name].steps for name in judged)
        extent = f"{calls:,} operators and {steps:,} optimizer steps"
        extent += f", in {len(judged)} processes or threads" if len(judged) > 1 else ""
        lines = [f"{both} agree{' as far as both go' if is_cut else ''}: {extent}."]
    else:
        lines = [f"{both} differ in their processes:"]
    lines += alone
    if is_cut:
        lines.append("  A trace was cut short, as by a crash.")
    lines += _notes(judged, others, bool(found))
    if list_all:
        lines += _operators_that_varied([*judged.values(), *others.values()])
    return Verdict(agrees, lines, "" in judged and judged[""].is_cut)


def _notes(judged: dict[str, Comparison], others: dict[str, Comparison], found: bool) -> list[str]:
    notes = [
        f"note: with no effect{' of its own' if found else ''}, {wording.briefly(difference)}"
        for comparison in judged.values()
        for difference in comparison.notes()
    ]
    for name, comparison in others.items():
        for difference in [comparison.first] if comparison.first else comparison.notes()[:1]:
            notes.append(f"note: in {plain(name)}, {wording.briefly(difference)}")
    if unhashed := sum(comparison.unhashed for comparison in judged.values()):
        notes.insert(0, f"note: {unhashed:,} results had a layout or device that is not hashed")
    return list(itertools.islice(dict.fromkeys(notes), 8))


def _table(varied: Counter[str], judged: Counter[str], sites: dict[str, Site | None]) -> list[str]:
    width = max(map(len, varied))
    return [
        f"  {varied[name]:>8,} of {judged[name]:<8,} {plain(name):{width}}  {wording.where(site)}"
        for name, site in sites.items()
    ]


def _operators_that_varied(comparisons: list[Comparison]) -> list[str]:
    judged, varied, unjudged = (
        sum((getattr(comparison, counts) for comparison in comparisons), Counter[str]())
        for counts in ("judged", "varied", "unjudged")
    )
    sites = {name: call.site for c in comparisons for name, call in c.first_varied.items()}
    lines = [f"Operators that differed on equal inputs:{'' if varied else ' none'}"]
    lines += _table(varied, judged, sites) if varied else []
    never = sorted(map(plain, unjudged.keys() - judged.keys()))
    lines.append(
        f"Not judged, for want of a call with equal inputs: {unjudged.total():,} calls, "
        f"with every call of {len(never)} kinds{': ' if never else ''}{', '.join(never)}"
    )
    return lines


def against_cpu(path: Path) -> Verdict:
    """From a trace whose operators were each repeated on the CPU."""
    judged: Counter[str] = Counter()
    varied: Counter[str] = Counter()
    unjudged: Counter[str] = Counter()
    sites: dict[str, Site | None] = {}
    for process in trace.read(path):
        for site, name, verdict in process.replays():
            if verdict not in ("same", "differs"):
                unjudged[f"{name} ({verdict})"] += 1
                continue
            judged[name] += 1
            if verdict == "differs":
                varied[name] += 1
                sites.setdefault(name, site)
    if not judged:
        raise TraceError("the program ran no operator that could be repeated on the CPU")
    lines = [f"{len(varied)} of {len(judged)} kinds of operator gave other bits on the CPU."]
    lines += _table(varied, judged, sites) if varied else []
    lines += ["Not judged:"] if unjudged else []
    lines += [f"  {count:>8,}  {plain(entry)}" for entry, count in unjudged.most_common()]
    return Verdict(not varied, lines)
