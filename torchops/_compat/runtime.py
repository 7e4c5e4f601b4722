"""PyTorch's operator objects and global settings."""

from collections.abc import Callable
from typing import Any, TypeGuard

import torch


def is_operator_packet(op: object) -> TypeGuard[Callable[..., Any]]:
    """Whether ``op`` is a ``torch.ops.namespace.name``, whose class has no public name."""
    return isinstance(op, torch._ops.OpOverloadPacket)


def set_eager_deterministic(enabled: bool) -> None:
    """Switch the deterministic mode for eager calls.

    The public ``torch.use_deterministic_algorithms`` also imports Inductor, which takes seconds.
    """
    torch._C._set_deterministic_algorithms(enabled)


def is_func_or_forward_mode_active() -> bool:
    """Whether a ``torch.func`` transform or a level of forward-mode differentiation is open."""
    return (
        torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0
    )


def all_gather_single(gathered: torch.Tensor, own: torch.Tensor, group: Any) -> None:
    """Its older name warns in the releases that have this one."""
    dist = torch.distributed
    (getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor)(gathered, own, group)


def overloads_of(namespace: str) -> list[Any]:
    """Every operator of a library that has no named overloads. ``torch.ops`` cannot list them."""
    names = (name.partition("::") for name in torch._C._dispatch_get_all_op_names())
    library = getattr(torch.ops, namespace)
    return [getattr(library, name).default for space, _, name in names if space == namespace]
