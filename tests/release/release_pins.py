"""Reads the folders that record.py wrote, one for each release."""

import json
from pathlib import Path

import pytest

HERE = Path(__file__).parent


def pins(kind, prefix=""):
    """Parameters (release, name, pinned), from each release's file of that kind."""
    found = [
        pytest.param(path.parent, name, pinned, id=f"{path.parent.name}-{name}")
        for path in sorted(HERE.glob(f"*/{kind}.json"))
        for name, pinned in json.loads(path.read_text()).items()
        if name.startswith(prefix)
    ]
    assert found, f"no release has a {kind}.json"
    return pytest.mark.parametrize(("release", "name", "pinned"), found)
