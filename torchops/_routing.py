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


_INTERNAL_NAMES = {name: f"_{name}" for name in ("index_add", "index_reduce", "index_put")}


def _unversioned(value: Any) -> Any:
    """``.data`` has its own version counter, so autograd does not see an in-place call."""
    return value.data if isinstance(value, torch.Tensor) else value


def explain(op_name: str, /, *args: Any, **kwargs: Any) -> Plan:
    """Return the plan of a call to the operator ``op_name`` without running it.

    A call that needs no kernel, such as one on empty tensors, has the strategy ``"none"``.
    """
    op = getattr(torch.ops.detops, _INTERNAL_NAMES.get(op_name, op_name), None)
    if not isinstance(op, torch._ops.OpOverloadPacket):
        raise ValueError(f"explain(): torchops has no operator {op_name!r}")
    args = tuple(map(_unversioned, args))
    kwargs = {name: _unversioned(value) for name, value in kwargs.items()}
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
