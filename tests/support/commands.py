"""Runs `python -m torchops` on programs that a test writes."""

import os
import subprocess
import sys
from pathlib import Path

import torchops

ROOT = Path(torchops.__file__).parents[1]


def torchops_command(*arguments, cwd, paths=()):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [*paths, ROOT]))}
    command = [sys.executable, "-m", "torchops", *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)


def line_of(text, marker):
    (number,) = (n for n, line in enumerate(text.splitlines(), 1) if marker in line)
    return number
