"""Tells torch.compile how to treat our functions and operators."""

import functools
import sys
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch

from .optional import optional_feature

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def never_compiled(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Keep torch.compile out of a function whose shapes or collectives depend on the data.

    The public ``torch.compiler.disable`` imports the compiler, which takes seconds.
    """
    disabled = function
    with optional_feature("calling ExactSum and the distributed sums from compiled code"):
        disabled = torch._disable_dynamo(function)

    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        return (disabled if "torch._dynamo" in sys.modules else function)(*args, **kwargs)

    return call


def must_compile_whole() -> bool:
    """Whether the code that torch.compile is tracing may have no graph break."""
    with optional_feature("raising a bad index before a compiled optimizer step"):
        from torch._dynamo.symbolic_convert import InstructionTranslator

        tracer = InstructionTranslator.current_tx()
        return bool(tracer.one_graph or tracer.error_on_graph_break)
    return True


# What torch.compiler.assume_constant_result does, without its import of the compiler.
must_compile_whole._dynamo_marked_constant = True  # type: ignore[attr-defined]


def keep_every_call(operator: str) -> None:
    """Stop torch.compile from merging two calls of a random operator that have equal arguments.

    The public way to declare an effect is only for operators that are defined in Python.
    """
    with optional_feature(f"keeping equal calls of {operator} apart in compiled code"):
        from torch._library.effects import EffectType

        torch.library._register_effectful_op(operator, EffectType.ORDERED)


def check_symbolic(condition: bool, message: Callable[[], str]) -> None:
    """Raise ``RuntimeError`` unless a condition on sizes holds.

    A plain ``if`` cannot be traced for a size that depends on data; this defers it to run time.
    """
    torch._check(condition, message)
