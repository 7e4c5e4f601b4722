"""Traces of what a program's operators read and wrote, and their comparison."""

from .recorder import record

__all__ = ["record"]
