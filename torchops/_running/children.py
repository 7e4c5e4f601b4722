"""Keeps a session's variables in the environment of every child, and names each process."""

import functools
import inspect
import json
import multiprocessing.process
import multiprocessing.util
import os
import re
import subprocess
import sys
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .settings import Settings

_WORKER_MODULES = ("multiprocessing.pool", "concurrent.futures", "torch.utils.data")


def current_rank() -> str:
    return os.environ.get("RANK") or os.environ.get("LOCAL_RANK", "")


def _target_module() -> str:
    target = getattr(multiprocessing.current_process(), "_target", None)
    return getattr(target, "__module__", None) or ""


def is_worker() -> bool:
    """Whether this process serves a pool or a loader, which hand out work by chance."""
    return _target_module().startswith(_WORKER_MODULES)


def process_name(settings: Settings) -> str:
    """A name that is the same in every run, such as ``main > rank 1``."""
    process = multiprocessing.current_process()
    if not settings.parent:
        return "main"
    if _target_module() == "torch.multiprocessing.spawn":
        name = f"rank {process._args[1]}"  # type: ignore[attr-defined]
    elif current_rank() not in ("", settings.parent_rank):
        name = f"rank {current_rank()}"
    elif process.name != "MainProcess":
        name = process.name
    else:
        name = Path(sys.argv[0]).name if sys.argv else "python"
    return f"{settings.parent} > {name}"


def _ignores_environment(command: list[str]) -> bool:
    if not command or not re.fullmatch(r"python[\d.]*", Path(command[0]).name):
        return False
    for word in command[1:]:
        if re.match(r"-[bBdiOPqsuvx]*[EIS]", word):
            return True
        if not re.fullmatch(r"-[bBdiOPqsuvx]+", word):
            break
    return False


def follow(for_child: Callable[[], Settings], on_start: Callable[[], None]) -> None:
    """Pass the settings on even where the program replaces PYTHONPATH or the whole environment.

    Args:
        on_start: Called in a ``multiprocessing`` child, once it knows its name and target.
    """
    start_subprocess = subprocess.Popen.__init__
    signature = inspect.signature(start_subprocess)
    start_interpreter = multiprocessing.util.spawnv_passfds
    bootstrap = multiprocessing.process.BaseProcess._bootstrap  # type: ignore[attr-defined]

    @functools.wraps(start_subprocess)
    def popen(*args: Any, **kwargs: Any) -> None:
        call, settings = signature.bind(*args, **kwargs), for_child()
        if (given := call.arguments.get("env")) is None:
            os.environ.update(settings.variables(os.environ))
        else:
            environment = {os.fsdecode(name): os.fsdecode(value) for name, value in given.items()}
            if not settings.is_replaced_in(environment):
                call.arguments["env"] = environment | settings.variables(environment)
        start_subprocess(*call.args, **call.kwargs)
        words = call.arguments["args"]
        command = [os.fsdecode(word) for word in words] if isinstance(words, list | tuple) else []
        if _ignores_environment(command) and os.path.isdir(settings.folder):
            word = [command[:3], "its Python was told to ignore PYTHONPATH or sitecustomize"]
            Path(settings.folder, f"{uuid.uuid4()}.unpatched").write_text(json.dumps(word))

    def spawn(*args: Any) -> int:
        os.environ.update(for_child().variables(os.environ))
        return start_interpreter(*args)

    def bootstrap_and_tell(process: Any, *args: Any, **kwargs: Any) -> int:
        run = process.run

        def tell_and_run() -> None:
            del process.run
            on_start()
            run()

        process.run = tell_and_run
        return int(bootstrap(process, *args, **kwargs))

    subprocess.Popen.__init__ = popen  # type: ignore[method-assign]
    multiprocessing.util.spawnv_passfds = spawn  # type: ignore[assignment]
    multiprocessing.process.BaseProcess._bootstrap = bootstrap_and_tell  # type: ignore[attr-defined]
