"""DTensor's handlers of whole calls.

The public ``register_sharding`` can only choose placements. It would leave a sum over a sharded dim
to a plain all-reduce, which rounds on every rank.
"""

from collections.abc import Callable
from typing import Any

import torch


def call_handlers(dtensor: Any) -> dict[Any, Callable[..., Any]]:
    """Maps an operator to ``handler(op, args, kwargs)``, which runs below autograd."""
    return dtensor._op_dispatcher._custom_op_handlers


def local_tensor(tensor: Any) -> torch.Tensor:
    """This rank's shard. The public ``to_local`` goes through autograd."""
    return tensor._local_tensor


def is_traced(tensor: torch.Tensor) -> bool:
    """Whether a compiler holds this tensor, which then has no values to read."""
    return torch._subclasses.fake_tensor.is_fake(tensor)
