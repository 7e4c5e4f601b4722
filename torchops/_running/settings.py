"""What a command asks of every process of a program, and how that reaches them."""

import argparse
import dataclasses
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

_STARTUP = str(Path(__file__).with_name("startup"))
_VARIABLE = "TORCHOPS_SESSION"


@dataclasses.dataclass(frozen=True)
class Settings:
    folder: str  # where each process leaves its files
    patched: bool = True
    strict: bool = False  # as randperm, only for the program's first process
    randperm: bool = False
    child_randperm: bool = False
    torch_scatter: bool = False
    deterministic: bool = False
    fuse: bool = True
    trace: str = ""  # the first process's; empty to count calls for a report instead
    against: str | None = None
    # Set by the process that starts another.
    parent: str = ""  # its name; empty for the program's first process
    parent_rank: str = ""
    launched: int = 0  # when, which orders processes of one name

    @classmethod
    def from_options(cls, options: argparse.Namespace, **others: Any) -> "Settings":
        names = {field.name for field in dataclasses.fields(cls)}
        return cls(**{k: v for k, v in (vars(options) | others).items() if k in names})

    def is_replaced_in(self, environment: Mapping[str, str]) -> bool:
        """Whether the program is one of our commands, and starts a session of its own."""
        inherited = environment.get(_VARIABLE)
        return inherited is not None and json.loads(inherited)["folder"] != self.folder

    def variables(self, environment: Mapping[str, str]) -> dict[str, str]:
        """What a child's environment needs, for a Python in it to join."""
        paths = environment.get("PYTHONPATH")
        others = [p for p in os.fspath(paths).split(os.pathsep) if p != _STARTUP] if paths else []
        return {
            "PYTHONPATH": os.pathsep.join([_STARTUP, *others]),
            _VARIABLE: json.dumps(dataclasses.asdict(self)),
        }
