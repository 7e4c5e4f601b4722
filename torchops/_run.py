"""``python -m torchops run``: run a script under the patch, then report what it used."""

import argparse
import atexit
import builtins
import sys
import traceback
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType

import torch

from ._errors import raise_pending_errors
from ._patching import Patch, patch


def _parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m torchops run",
        description="Run a Python script under torchops.patch() and report what it used.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--strict", action="store_true", help="raise instead of passing a call on to PyTorch"
    )
    parser.add_argument(
        "--randperm", action="store_true", help="replace randperm too (changes seeded sequences)"
    )
    parser.add_argument(
        "--torch-scatter", action="store_true", help="make `import torch_scatter` give ours"
    )
    # One list, because argparse would drop a `--` that follows a positional argument.
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="script.py [args]")
    options = parser.parse_args(argv)
    if not options.command:
        parser.error("name the script to run")
    if not Path(options.command[0]).is_file():
        parser.error(f"no such script: {options.command[0]}")
    return options


def _run_script(script: str) -> int:
    """Run it as ``python script`` would, and return its exit status."""
    # runpy would take the module away again, while threads and exit handlers still pickle from it.
    module = sys.modules["__main__"] = ModuleType("__main__")
    script = str(Path(script).absolute())
    loader = SourceFileLoader("__main__", script)
    vars(module).update(__file__=script, __loader__=loader, __builtins__=builtins)
    try:
        exec(loader.source_to_code(loader.get_data(script), script), vars(module))
    except SystemExit as request:
        if request.code is not None and not isinstance(request.code, int):
            print(request.code, file=sys.stderr)
            return 1
        return request.code or 0
    except Exception as error:
        frames = error.__traceback__
        while frames is not None and frames.tb_frame.f_code.co_filename != script:
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        return 1
    return 0


def _print_report(handle: Patch) -> None:
    nondeterministic, third_party = torch.ops.detops._finish_audit()
    sections = {
        "served by torchops": handle.served,
        "passed on to PyTorch": handle.passed,
        "non-deterministic PyTorch operators": nondeterministic,
        "third-party operators, unchecked": third_party,
    }
    lines = ["torchops report"]
    for title, counts in sections.items():
        lines.append(f"  {title}:" if counts else f"  {title}: none")
        for name, count in sorted(counts.items(), key=lambda item: (-item[1], item[0])):
            lines.append(f"  {count:>10,}  {name}")
    sys.stdout.flush()
    print(*lines, sep="\n", file=sys.stderr)


def main(argv: list[str]) -> int:
    """Patch this process for good, run the script, and return its exit status."""
    options = _parse(argv)
    script = options.command[0]
    sys.argv = options.command
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = str(Path(script).resolve().parent)

    handle = patch(options.strict, options.randperm, torch_scatter=options.torch_scatter)
    torch.ops.detops._start_audit()
    # At exit, the script's threads and its own exit handlers have made their calls too.
    atexit.register(_print_report, handle)
    status = _run_script(script)
    if status == 0:
        raise_pending_errors()
    return status
