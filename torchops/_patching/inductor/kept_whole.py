"""The ATen operators that compiled code must call, so that it reaches their overrides.

Inductor would decompose them, or generate its own kernels. This module does not import it.
"""

from typing import Any

import torch

_names: set[str] = set()


def keep_whole(*overloads: str) -> None:
    """Call it on import of torchops, with names such as ``"cumsum"`` or ``"var.correction"``.

    The override's result must have the strides that PyTorch's fake kernel gives it.
    """
    _names.update(overloads)


def names() -> list[str]:
    return sorted(_names)


def operators() -> set[Any]:
    parts = (name.partition(".") for name in _names)
    return {
        getattr(getattr(torch.ops.aten, op), overload or "default") for op, _, overload in parts
    }
