"""Which kernel a call takes."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from . import _C

__all__ = ["Plan", "explain"]


class Plan(NamedTuple):
    """How a call would run. No strategy changes the result."""

    strategy: str
    launches: int
    scratch_bytes: int


def explain(op_name: str, *args: Any, **kwargs: Any) -> Plan:
    """Return the plan of ``torch.ops.detops.<op_name>(*args, **kwargs)`` without running it.

    A call that needs no kernel, such as one on empty tensors, has the strategy ``"none"``.
    """
    op = getattr(torch.ops.detops, op_name, None)
    if op is None:
        raise ValueError(f"explain(): torch.ops.detops has no operator {op_name!r}")
    # `.data` has its own version counter, so autograd does not see an in-place call.
    args = tuple(arg.data if isinstance(arg, torch.Tensor) else arg for arg in args)
    _C.begin_explaining()
    try:
        op(*args, **kwargs)
    finally:
        plan = _C.end_explaining()
    return Plan("none", 0, 0) if plan is None else Plan(*plan)


@contextlib.contextmanager
def force_strategy(name: str) -> Iterator[None]:
    """Use the strategy ``name`` in every thread, wherever it can run. For tests and tuning."""
    previous = _C.forced_strategy()
    _C.force_strategy(name)
    try:
        yield
    finally:
        _C.force_strategy(previous)
