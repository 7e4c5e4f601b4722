"""Which kernel a call takes."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from . import _C
from ._compat.runtime import is_operator_packet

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
    if not is_operator_packet(op):
        raise ValueError(f"explain(): torchops has no operator {op_name!r}")
    args = tuple(map(_unversioned, args))
    kwargs = {name: _unversioned(value) for name, value in kwargs.items()}
    _C.begin_explaining()
    try:
        op(*args, **kwargs)
    finally:
        plan = _C.end_explaining()
    return Plan("none", 0, 0) if plan is None else Plan(*plan)


def strategies(family: str, device: str) -> dict[str, frozenset[str]]:
    """Return the table of ``"scatter"``, ``"reduce"`` or ``"deposit"`` on ``"cpu"`` or ``"cuda"``.

    A scatter strategy's name maps to the needs that it serves, as in ``scatter_needs.h``.
    """
    table = {row[2]: frozenset(row[3]) for row in _C.strategies() if row[:2] == (family, device)}
    if not table:
        raise ValueError(f"strategies(): there is no table for {family!r} on {device!r}")
    return table


_NAMES = frozenset(row[2] for row in _C.strategies())


def _check_name(name: str) -> None:
    team = re.fullmatch(r"(\w+)(:[0-9]+){1,3}", name)
    if name and name not in _NAMES and not (team and team[1] in strategies("reduce", "cuda")):
        known = ", ".join(sorted(_NAMES))
        raise ValueError(f"force_strategy(): unknown strategy {name!r}; expected one of {known}")


@contextlib.contextmanager
def force_strategy(name: str) -> Iterator[set[str]]:
    """Use the strategy ``name`` in every thread, wherever it can run. For tests and tuning.

    A call that it cannot run takes the planner's choice, so this yields a set, which on exit holds
    the strategies that did run. The empty name forces and records nothing. A CUDA reduction's name
    may go on with ``:lanes:splits:width``.
    """
    _check_name(name)
    previous, before = _C.forced_strategy(), _C.forced_runs()
    ran: set[str] = set()
    _C.force_strategy(name)
    try:
        yield ran
    finally:
        _C.force_strategy(previous)
        ran.update(key for key, runs in _C.forced_runs().items() if runs > before.get(key, 0))
