"""Keeps torch.compile out of code whose shapes and collectives depend on the data."""

import functools
import sys
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def never_compiled(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """``torch.compiler.disable``, but without the seconds that importing the compiler takes."""
    disabled = torch._disable_dynamo(function)

    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        return (disabled if "torch._dynamo" in sys.modules else function)(*args, **kwargs)

    return call
