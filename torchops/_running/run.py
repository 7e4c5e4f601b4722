"""``python -m torchops run``: run a program under the patch, then report what it used."""

import atexit
import multiprocessing.util
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from .._errors import raise_pending_errors
from . import program, session
from .report import report
from .settings import Settings


def _print_report(folder: str, owner: int) -> None:
    if os.getpid() != owner:  # A forked child runs its parent's exit handlers.
        return
    # It would otherwise wait for the children that the program left running only after this.
    multiprocessing.util._exit_function()  # type: ignore[attr-defined]
    sys.stdout.flush()
    print(report(Path(folder)), file=sys.stderr)
    shutil.rmtree(folder, ignore_errors=True)


def main(argv: list[str]) -> int:
    """Patch this process for good, run the program, and return its exit status."""
    parser = program.make_parser("run", "Run a program under torchops.patch(), and report.")
    parser.add_argument(
        "--strict",
        action="store_true",
        help="raise instead of passing a call on to PyTorch (child processes only report it)",
    )
    options, command = program.parse(parser, argv)
    settings = Settings.from_options(options, folder=tempfile.mkdtemp(prefix="torchops-"))
    # At exit, the program's threads and its own exit handlers have made their calls too.
    atexit.register(_print_report, settings.folder, os.getpid())
    if not program.is_for_this_process(command):
        environment = dict(os.environ) | settings.variables(os.environ)
        return program.wait_for(subprocess.Popen(command, env=environment))
    session.start(settings)
    status = program.run_here(command)
    if status == 0:
        raise_pending_errors()
    return status
