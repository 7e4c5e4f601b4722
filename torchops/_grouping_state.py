"""The stored form of a ``Grouping``, and its check.

Version 1 is ``{"_tensors": [offsets, index, flag, order]}``, without the order if the grouping was
made from offsets. Version 2 adds ``_version`` and ``_shape``, which is ``(size, count)``.

The index determines the offsets and the order, and offsets determine their index. So grouping again
finds any one changed value, and no checksum is needed.
"""

from typing import Any

import torch
from torch import Tensor

VERSION = 2
KEYS = ("_tensors", "_version", "_shape")


def state_of(tensors: list[Tensor]) -> dict[str, Any]:
    return {"_tensors": tensors, "_version": VERSION, "_shape": _shape_of(tensors)}


def checked_tensors(state: dict[str, Any]) -> list[Tensor]:
    """The tensors of a stored grouping. Raises ``ValueError`` unless they are whole."""
    is_first_version = not state.keys() & {"_version", "_shape"}
    version = 1 if is_first_version else state.get("_version")
    if not is_first_version and version != VERSION:
        raise ValueError(
            f"Grouping: cannot load format version {version!r}; "
            f"this torchops reads versions 1 and {VERSION}"
        )
    tensors = state.get("_tensors")
    if not (
        isinstance(tensors, list)
        and len(tensors) in (3, 4)
        and all(_is_integer_vector(tensor) for tensor in tensors)
        and len({tensor.device for tensor in tensors}) == 1
    ):
        raise _damaged("it does not hold three or four vectors of integers")
    if not is_first_version and state.get("_shape") != _shape_of(tensors):
        raise _damaged("its arrays do not have the recorded lengths")
    if not tensors[0].is_meta:
        _check_values([tensor.cpu() for tensor in tensors])  # where a bad index raises at once
    return [tensor.contiguous() for tensor in tensors]


def _shape_of(tensors: list[Tensor]) -> tuple[int, int]:
    return tensors[0].size(0) - 1, tensors[1].size(0)


def _is_integer_vector(value: object) -> bool:
    return (
        isinstance(value, Tensor) and value.dim() == 1 and value.dtype in (torch.int32, torch.int64)
    )


def _check_values(tensors: list[Tensor]) -> None:
    size, count = _shape_of(tensors)
    try:
        if len(tensors) == 4:
            expected = torch.ops.detops._group_index(tensors[1], size)
        else:
            expected = torch.ops.detops._group_offsets(tensors[0], count, False, "Grouping")
    except (IndexError, RuntimeError) as error:
        raise _damaged(str(error)) from error
    for name, found, wanted in zip(
        ("offsets", "index", "flag", "order"), tensors, expected, strict=False
    ):
        if found.dtype != wanted.dtype or not torch.equal(found, wanted):
            raise _damaged(f"the {name} and the other arrays disagree")


def _damaged(reason: str) -> ValueError:
    return ValueError(f"Grouping: the stored grouping is damaged: {reason}")
