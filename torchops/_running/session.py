"""This process's part in a command: its patch, and the files that it leaves behind."""

import atexit
import contextlib
import dataclasses
import json
import os
import time
import uuid
from pathlib import Path
from typing import NoReturn

import torch

from .. import _patching
from .._recording import recorder
from . import children
from .settings import Settings


class _Member:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._open_files()
        self._patch = None
        if settings.patched:
            self._patch = _patching.patch(
                settings.strict and not settings.parent,
                settings.child_randperm or (settings.randperm and not settings.parent),
                torch_scatter=settings.torch_scatter,
                deterministic=settings.deterministic,
                fuse=settings.fuse,
            )

    def for_child(self) -> Settings:
        return dataclasses.replace(
            self.settings,
            parent=self._name,
            parent_rank=children.current_rank(),
            launched=time.monotonic_ns(),
        )

    def announce(self) -> None:
        self._name = children.process_name(self.settings)
        os.environ.update(self.for_child().variables(os.environ))
        if self.settings.trace:
            recorder.name_process(self._name, children.is_worker(), self.settings.launched)
            return
        with contextlib.suppress(FileNotFoundError):
            self._stem.with_suffix(".name").write_text(json.dumps(self._name))

    def continue_in_fork(self) -> None:
        self.settings = self.for_child()
        if self._patch is not None and self._patch._strict:
            self._patch._strict = False
            _patching._apply()
        self._open_files()

    def _open_files(self) -> None:
        self._stem = Path(self.settings.folder, str(uuid.uuid4()))
        # A child that starts after the command has ended is patched, with nobody to report to.
        if self._stem.parent.is_dir() and not self.settings.trace:
            torch.ops.detops._start_audit(str(self._stem.with_suffix(".tally")))
        elif self._stem.parent.is_dir():
            recorder.start(self._claim_trace(), replays=self.settings.against is not None)
        self.announce()

    def _claim_trace(self) -> Path:
        """One process writes straight to the user's file, so that a crash of all leaves a trace."""
        try:
            Path(self.settings.folder, "claimed").touch(exist_ok=False)
        except FileExistsError:
            return self._stem.with_suffix(".trace")
        return Path(self.settings.trace)


_members: list[_Member] = []


def _end_trace_at_exit() -> None:
    exit_at_once = os._exit  # as forked children do, without running exit handlers

    def stop_and_exit(status: int) -> NoReturn:
        try:
            recorder.stop()
        finally:
            exit_at_once(status)

    os._exit = stop_and_exit
    atexit.register(recorder.stop)


def start(settings: Settings) -> None:
    """Do what the settings ask for the rest of this process, and have its children do so."""
    _members.append(_Member(settings))
    if len(_members) == 1:  # Otherwise one command runs another, and the inner one reports.
        children.follow(lambda: _members[-1].for_child(), lambda: _members[-1].announce())
        os.register_at_fork(after_in_child=lambda: _members[-1].continue_in_fork())
        if settings.trace:
            _end_trace_at_exit()


def join(inherited: str) -> None:
    """Called by ``startup/sitecustomize.py``."""
    start(Settings(**json.loads(inherited)))
