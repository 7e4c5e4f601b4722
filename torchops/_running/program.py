"""The program that a command runs: a script, ``-m module`` or an installed command."""

import argparse
import builtins
import os
import runpy
import shutil
import subprocess
import sys
import traceback
from importlib.machinery import SourceFileLoader
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType


def make_parser(command: str, description: str) -> argparse.ArgumentParser:
    """With the options that every command which runs a program has."""
    parser = argparse.ArgumentParser(
        f"python -m torchops {command}", description=description, allow_abbrev=False
    )
    for flag, meaning in {
        "--deterministic": "also turn on PyTorch's deterministic mode, for what the patch leaves",
        "--randperm": "replace randperm too (changes seeded sequences)",
        "--child-randperm": "as --randperm, and in every child process",
        "--torch-scatter": "make `import torch_scatter` give ours",
    }.items():
        parser.add_argument(flag, action="store_true", help=meaning)
    parser.add_argument(
        "--no-fuse",
        dest="fuse",
        action="store_false",
        help="leave PyTorch Geometric's layers unfused",
    )
    # Whole lists, because argparse would drop a `--` that follows a positional argument.
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="run a module")
    parser.add_argument(
        "command",
        nargs=argparse.REMAINDER,
        help="a script or an installed command, and its arguments",
    )
    return parser


def parse(parser: argparse.ArgumentParser, argv: list[str]) -> tuple[argparse.Namespace, list[str]]:
    """The options, and the program as a command line of its own."""
    options = parser.parse_args(argv)
    if options.module:
        # What follows a `--` went to the other list.
        package = options.module[0].partition(".")[0]
        if not package or find_spec(package) is None:
            parser.error(f"no such module: {options.module[0]}")
        return options, [sys.executable, "-m", *options.module, *options.command]
    if not options.command:
        parser.error("name the script to run")
    name, *arguments = options.command
    if Path(name).is_file() and not _is_other_executable(name):
        return options, [sys.executable, name, *arguments]
    search_path = os.pathsep.join([*os.get_exec_path(), str(Path(sys.executable).parent)])
    if (installed := shutil.which(name, path=search_path)) is None:
        parser.error(f"no such script or command: {name}")
    return options, [installed, *arguments]


def _is_other_executable(path: str) -> bool:
    if path.endswith(".py") or not os.access(path, os.X_OK):
        return False
    with open(path, "rb") as file:
        first_line = file.readline(256)
    return first_line.startswith((b"#!", b"\x7fELF")) and b"python" not in first_line


def is_for_this_process(command: list[str]) -> bool:
    """Whether :func:`run_here` can run it."""
    return (
        command[0] == sys.executable
        and len(command) > 1
        and (command[1] == "-m" or not command[1].startswith("-"))
    )


def wait_for(process: subprocess.Popen[bytes], timeout: float | None = None) -> int:
    """Its status as a shell gives it. Ctrl-C reaches it too, so it decides what that means."""
    while True:
        try:
            status = process.wait(timeout)
        except KeyboardInterrupt:
            continue
        return status if status >= 0 else 128 - status


def run_here(command: list[str]) -> int:
    """Run a script or module as ``python`` would, and return its exit status."""
    # runpy.run_path would take the module away again, while exit handlers still pickle from it.
    module = sys.modules["__main__"] = ModuleType("__main__")
    vars(module)["__builtins__"] = builtins
    try:
        if command[1] == "-m":
            sys.argv = command[2:]
            runpy._run_module_as_main(command[2])  # type: ignore[attr-defined]
        else:
            sys.argv = command[1:]
            _run_script(Path(command[1]), module)
    except SystemExit as request:
        if request.code is not None and not isinstance(request.code, int):
            print(request.code, file=sys.stderr)
            return 1
        return request.code or 0
    except Exception as error:
        frames = error.__traceback__
        while frames is not None and frames.tb_frame.f_globals is not vars(module):
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        return 1
    return 0


def _run_script(path: Path, module: ModuleType) -> None:
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = str(path.resolve().parent)
    script = str(path.absolute())
    loader = SourceFileLoader("__main__", script)
    vars(module).update(__file__=script, __loader__=loader)
    exec(loader.source_to_code(loader.get_data(script), script), vars(module))
