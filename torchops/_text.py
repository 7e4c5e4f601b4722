"""Writes a program's own names into our reports."""

import os


def plain(text: str) -> str:
    """With control characters escaped, so that a name cannot add lines or steer the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def position(file: str, line: int) -> str:
    return plain(f"{file.removeprefix(os.getcwd() + os.sep)}:{line}")
