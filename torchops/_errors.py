"""Bad indices that CUDA kernels have recorded, and the hooks that raise them before a step."""

import atexit
import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from . import _C
from ._compat.compiler import must_compile_whole, never_compiled

__all__ = ["raise_pending_errors"]


def raise_pending_errors() -> None:
    """Wait for the GPU, then raise ``IndexError`` if a call by this thread met a bad index.

    CUDA calls never wait, so otherwise the error comes from the thread's next call that sees it,
    and at the latest from its next optimizer step. Threads that have ended count as this one.
    """
    _C.raise_pending_errors()


@never_compiled
def _wait_outside_graph() -> None:
    _C.raise_before_step()


def _wait_for_index_checks() -> None:
    if not torch.compiler.is_dynamo_compiling():
        _C.raise_before_step()
    elif not must_compile_whole():
        _wait_outside_graph()


class _CheckedClosure:
    """The closure of a step, whose forward and backward passes come after the step's own check."""

    def __init__(self, closure: Callable[..., Any]) -> None:
        self.__wrapped__ = closure

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        loss = self.__wrapped__(*args, **kwargs)
        _wait_for_index_checks()
        return loss

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "__wrapped__"), name)


@functools.cache
def _closure_position(step: Callable[..., Any]) -> int | None:
    """Where ``step`` takes its closure. One that only forwards ``*args`` is taken to be usual."""
    parameters = list(inspect.signature(step).parameters.values())
    for position, parameter in enumerate(parameters):
        if parameter.name == "closure":
            return position
        if parameter.kind is parameter.VAR_POSITIONAL:
            return 1 if position <= 1 else None
    return None


_Call = tuple[tuple[Any, ...], dict[str, Any]]


@never_compiled
def _with_checked_closure(optimizer: Optimizer, args: Any, kwargs: Any) -> _Call:
    if callable(kwargs.get("closure")):
        return args, {**kwargs, "closure": _CheckedClosure(kwargs["closure"])}
    position = _closure_position(type(optimizer).step)
    if position is not None and position < len(args) and callable(args[position]):
        args = (*args[:position], _CheckedClosure(args[position]), *args[position + 1 :])
    return args, kwargs


def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> _Call | None:
    _wait_for_index_checks()
    has_arguments = len(args) > 1 or len(kwargs) > 0  # the first is the optimizer
    if not has_arguments or (torch.compiler.is_dynamo_compiling() and must_compile_whole()):
        return None
    return _with_checked_closure(optimizer, args, kwargs)


def _checking_first(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def checked(*args: Any, **kwargs: Any) -> Any:
        _wait_for_index_checks()
        return method(*args, **kwargs)

    return checked


register_optimizer_step_pre_hook(_before_step)
# GradScaler has no hooks. It would take the NaN of a bad index for an overflow and skip the step,
# and an error from inside its step would leave it with the wrong scale for the next one.
for _name in ("unscale_", "step"):
    setattr(torch.amp.GradScaler, _name, _checking_first(getattr(torch.amp.GradScaler, _name)))


@atexit.register
def _report_at_exit() -> None:
    while True:
        try:
            return _C.raise_errors_of_any_thread()
        except IndexError as error:
            print(f"torchops: unraised IndexError: {error}", file=sys.stderr)
        except RuntimeError:
            return  # A lost context cannot wait, and has nothing of ours to report.
