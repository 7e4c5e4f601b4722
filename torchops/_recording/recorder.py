"""Starts and stops the recorder of csrc/ops/record."""

import contextlib
import functools
import json
import os
from collections.abc import Iterator
from pathlib import Path

import torch

import torchops

from .. import _C
from .._compat import compiled_regions
from . import trace


@functools.cache
def _watch_saves() -> None:
    # A tagger sees each storage that is saved, and by returning None leaves it to the next.
    torch.serialization.register_package(-1009, _C.record_saved, lambda storage, location: None)


def create(path: Path) -> None:
    """Make an empty file for a trace. It replaces an older trace, and nothing else."""
    if path.is_file() and path.stat().st_size > 0 and not trace.looks_like_trace(path):
        raise FileExistsError(f"{path} exists and is not a trace; choose another name")
    path.write_bytes(b"")


def start(path: Path, replays: bool = False) -> None:
    """Append this process's section to a file."""
    versions = {"torch": str(torch.__version__), "torchops": torchops.__version__}
    _C.start_recording(
        os.fsencode(path), json.dumps([trace.MAGIC, trace.VERSION, versions]), replays
    )
    _watch_saves()
    compiled_regions.hooks.set_enabled(True)


def name_process(name: str, is_worker: bool, launched: int) -> None:
    _C.record_line(json.dumps(["process", name, is_worker, launched]))


def stop() -> None:
    compiled_regions.hooks.set_enabled(False)
    _C.stop_recording()


@contextlib.contextmanager
def record(path: str | os.PathLike[str]) -> Iterator[None]:
    """Write a trace of the operators that this process runs in the block, in every thread.

    ``python -m torchops compare A B`` finds the first difference between two traces. Recording
    does not patch, and changes no result.
    """
    if _C.is_recording():
        raise RuntimeError("torchops is already recording this process")
    create(Path(path))
    start(Path(path))
    try:
        _C.record_line('["partial"]')
        yield
    finally:
        stop()
