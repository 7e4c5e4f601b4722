"""In deterministic mode ``torch.nn.functional`` swaps some CUDA operators for decompositions, whose
gradients are slow and round many times. It looks these up by name in each call."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import torch

from .. import hooks


def _resize(image: torch.Tensor, *args: Any) -> Any:
    resize = (
        torch._C._nn.upsample_bilinear2d if image.dim() == 4 else torch._C._nn.upsample_trilinear3d
    )
    return resize(image, *args)


_OPERATORS: dict[str, Callable[..., Any]] = {
    "_upsample_linear_vec": _resize,
    "_replication_pad": lambda image, padding: torch._C._nn.pad(image, padding, "replicate"),
    "max_pool3d_with_indices": torch._C._nn.max_pool3d_with_indices,  # not in every version
}

_SERVED_DESPITE_ALERT = ("max_unpooling", "median CUDA", "_histc_cuda")


def _in_place_of(decomposition: Callable[..., Any], operator: Callable[..., Any]) -> Any:
    @functools.wraps(decomposition)
    def call(image: torch.Tensor, *args: Any) -> Any:
        is_served = image.is_cuda and image.is_floating_point()
        return (operator if is_served else decomposition)(image, *args)

    return call


@hooks.on_import("torch._decomp.decompositions")
def _skip_decompositions(module: ModuleType, just_imported: bool) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for name, operator in _OPERATORS.items():
            if decomposition := getattr(module, name, None):
                replacement = _in_place_of(decomposition, operator)
                stack.enter_context(hooks.replaced(module, name, replacement))
        yield


@hooks.on_import("torch._prims_common")
def _allow_fake_kernels(module: ModuleType, just_imported: bool) -> Iterator[None]:
    """Some kernels that give a result's shape while compiling raise as the real ones would."""
    alert = module.alert_not_deterministic

    def alert_unless_served(caller: str) -> None:
        if not caller.startswith(_SERVED_DESPITE_ALERT):
            alert(caller)

    with hooks.replaced(module, "alert_not_deterministic", alert_unless_served):
        yield
