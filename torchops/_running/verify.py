"""``python -m torchops verify``, ``record`` and ``compare``."""

import argparse
import contextlib
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from .._recording import recorder, verdict
from .._recording.trace import TraceError
from .._text import plain
from . import program
from .report import unpatched_processes
from .settings import Settings

AGREE, DIFFER, CANNOT_JUDGE, PROGRAM_FAILED = range(4)
PROGRESS_SECONDS = 10.0


def _say(*lines: str) -> None:
    print(f"torchops: {lines[0]}", *lines[1:], sep="\n", file=sys.stderr, flush=True)


class _Progress:
    def __init__(self, activity: str) -> None:
        self._activity = activity
        self._start = self._last = time.monotonic()

    def __call__(self, step: int) -> None:
        if (now := time.monotonic()) - self._last >= PROGRESS_SECONDS:
            self._last = now
            _say(f"{self._activity}: {now - self._start:.0f} s, at step {step + 1:,}")


def _latest_step(traces: list[Path]) -> int:
    steps = [0]
    for path in traces:
        with path.open("rb") as file:
            file.seek(max(0, path.stat().st_size - (1 << 16)))
            steps += map(int, re.findall(rb'\["call",\d+,(\d+),', file.read())[-1:])
    return max(steps)


def _append_whole_lines(part: Path, trace: Path) -> None:
    with trace.open("rb+") as file, part.open("rb") as lines:
        # Either may end in a line that a crash cut short.
        start = file.seek(max(0, trace.stat().st_size - (1 << 24)))
        file.seek(start + file.read().rfind(b"\n") + 1)
        file.truncate()
        file.writelines(line for line in lines if line.endswith(b"\n"))


def _record(options: argparse.Namespace, command: list[str], trace: Path, activity: str) -> int:
    """The first process writes to the trace itself, and the others' sections follow at the end."""
    recorder.create(trace)
    with tempfile.TemporaryDirectory(prefix="torchops-", ignore_cleanup_errors=True) as name:
        folder = Path(name)
        settings = Settings.from_options(options, folder=name, trace=str(trace.absolute()))
        process = subprocess.Popen(command, env=dict(os.environ) | settings.variables(os.environ))
        progress, status = _Progress(activity), None
        while status is None:
            try:
                status = program.wait_for(process, PROGRESS_SECONDS)
            except subprocess.TimeoutExpired:
                progress(_latest_step([trace, *folder.glob("*.trace")]))
        for part in sorted(folder.glob("*.trace")):
            _append_whole_lines(part, trace)
        for line in unpatched_processes(folder):
            _say(f"not recorded: {line}")
    return status


def _make_parser(command: str, description: str) -> argparse.ArgumentParser:
    parser = program.make_parser(command, description)
    parser.add_argument("--stock", dest="patched", action="store_false", help="do not patch")
    return parser


def _parse(
    parser: argparse.ArgumentParser, argv: list[str]
) -> tuple[argparse.Namespace, list[str]]:
    options, command = program.parse(parser, argv)
    asks_for_patch = options.randperm or options.child_randperm or options.torch_scatter
    if not options.patched and (asks_for_patch or options.deterministic):
        parser.error("--stock leaves out the patch, so it takes none of the patch's options")
    return options, command


def record(argv: list[str]) -> int:
    parser = _make_parser("record", "Run a program once, and write a trace for `compare`.")
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="FILE")
    options, command = _parse(parser, argv)
    try:
        status = _record(options, command, options.output, "recording")
    except OSError as error:
        parser.error(str(error))
    if options.output.stat().st_size == 0:
        _say("nothing was recorded: no process imported torch")
        return status or CANNOT_JUDGE
    _say(f"wrote {plain(str(options.output))}")
    return status


def compare(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        "python -m torchops compare", description="Find the first difference between two traces."
    )
    parser.add_argument("traces", nargs=2, type=Path, metavar="TRACE")
    parser.add_argument(
        "--all", action="store_true", help="list every operator that differed on equal inputs"
    )
    options = parser.parse_args(argv)
    a, b = options.traces
    try:
        labels = plain(str(a)), plain(str(b))
        result = verdict.compare((a, b), labels, options.all, _Progress("comparing"))
    except TraceError as error:
        _say(plain(str(error)))
        return CANNOT_JUDGE
    print(*result.lines, sep="\n")
    return AGREE if result.agrees else DIFFER


@contextlib.contextmanager
def _input_is_rewound() -> Iterator[None]:
    """So that each run reads the same standard input, if that is a file."""
    start = None
    with contextlib.suppress(OSError):
        start = os.lseek(0, 0, os.SEEK_CUR)
    yield
    if start is not None:
        os.lseek(0, start, os.SEEK_SET)


def _verify(options: argparse.Namespace, command: list[str], folder: Path) -> int:
    runs = 1 if options.against else options.runs
    first, later = folder / "run 1", folder / "later run"
    for run in range(1, runs + 1):
        trace, activity = (first if run == 1 else later), f"run {run} of {runs}"
        _say(activity)
        with _input_is_rewound():
            status = _record(options, command, trace, activity)
        if status != 0:
            _say(f"the program failed in run {run}, with status {status}")
            return PROGRAM_FAILED
        if trace.stat().st_size == 0:
            raise TraceError("nothing was recorded: no process imported torch")
        if options.against:
            result = verdict.against_cpu(trace)
        elif run > 1:
            labels = "run 1", f"run {run}"
            result = verdict.compare((first, trace), labels, options.all, _Progress("comparing"))
        else:
            continue
        _say(*result.lines)
        if not result.agrees:
            return DIFFER
        if result.is_main_cut:
            raise TraceError("the program ended without closing its trace, so its end is unchecked")
    return AGREE


def verify(argv: list[str]) -> int:
    parser = _make_parser("verify", "Say whether a program repeats, and where it first does not.")
    how = parser.add_mutually_exclusive_group()
    how.add_argument("--runs", type=int, default=2, metavar="N", help="default: 2")
    how.add_argument(
        "--against", choices=["cpu"], help="run once, and repeat each operator on CPU copies"
    )
    parser.add_argument(
        "--all", action="store_true", help="list every operator that differed on equal inputs"
    )
    options, command = _parse(parser, argv)
    if options.runs < 2:
        parser.error("--runs must be at least 2")
    with tempfile.TemporaryDirectory(prefix="torchops-") as folder:
        try:
            return _verify(options, command, Path(folder))
        except TraceError as error:
            _say(plain(str(error).replace(folder + os.sep, "")))
            return CANNOT_JUDGE
