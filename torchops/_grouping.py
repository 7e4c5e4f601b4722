"""An index that is grouped once and used many times."""

import copy
from typing import Any

import torch
from torch import Tensor

from . import _grouping_state
from ._compat.modules import Conversion, move_with_holders
from ._compat.optional import optional_feature
from ._compat.serialization import is_loading_without_data

__all__ = ["Grouping"]


def softmax_in_groups(src: Tensor, groups: list[Tensor]) -> Tensor:
    reduce = torch.ops.detops._group_reduce.default

    def of_own_group(values: Tensor, reduction: str) -> Tensor:
        return reduce(reduce(values, groups, [], None, reduction), [], groups, None, "sum")

    powers = (src - of_own_group(src.detach(), "amax")).exp()
    return powers / of_own_group(powers, "sum")


def _tensors_of(gather: object, method: str) -> list[Tensor]:
    if not isinstance(gather, Grouping):
        raise TypeError(
            f"Grouping.{method}(): gather must be a Grouping, got {type(gather).__name__}; "
            "make one with Grouping(index, len(src)) and keep it"
        )
    return gather._tensors


class Grouping:
    """The updates of a fixed 1-D ``index``, such as a graph's edges, grouped by slot.

    Update ``u`` belongs to group ``index[u]``, one of ``size``. The grouping keeps its own copy,
    on the device of ``index``, so later changes to ``index`` do not affect it. A value out of
    range raises ``IndexError``: at once on the CPU, and without waiting on CUDA, where results
    that depend on it are NaN.

    As an attribute of a module it moves with that module, as a buffer does.
    """

    def __init__(self, index: Tensor, size: int) -> None:
        self._tensors: list[Tensor] = torch.ops.detops._group_index(index, size)

    @classmethod
    def from_offsets(cls, offsets: Tensor, count: int) -> "Grouping":
        """Group ``count`` updates by CSR offsets: group ``g`` is ``offsets[g]:offsets[g + 1]``.

        The offsets must run from 0 to ``count`` without decreasing; any others are a bad index.
        """
        grouping = cls.__new__(cls)
        grouping._tensors = torch.ops.detops._group_offsets(
            offsets, count, False, "Grouping.from_offsets"
        )
        return grouping

    @property
    def size(self) -> int:
        """The number of groups."""
        return self._tensors[0].size(0) - 1

    @property
    def count(self) -> int:
        """The number of updates."""
        return self._tensors[1].size(0)

    @property
    def device(self) -> torch.device:
        return self._tensors[0].device

    @property
    def index(self) -> Tensor:
        """The group of each update, as a new int64 tensor."""
        own = self.__dict__.get("index")
        return self._tensors[1].to(torch.int64, copy=True) if own is None else own

    @index.setter
    def index(self, value: Tensor) -> None:
        # Programs from before this property keep an attribute of their own under its name.
        self.__dict__["index"] = value

    def reduce(
        self,
        src: Tensor,
        reduce: str = "sum",
        *,
        gather: "Grouping | None" = None,
        weights: Tensor | None = None,
    ) -> Tensor:
        """Reduce the rows of ``src``, of shape ``(count, ...)``, to ``(size, ...)``.

        Args:
            reduce: ``"sum"``, ``"mean"``, ``"prod"``, ``"amax"``, ``"amin"`` or ``"set"``, with
                the results of ``det_scatter``. An empty group gives 0, or 1 for ``"prod"``.
            gather: another grouping of the same updates, such as the edges by their source.
                The result is that for ``gather.gather(src)``, but neither this call nor its
                backward pass stores that tensor. Not with ``"prod"`` or ``"set"``.
            weights: one for each update, or for each update and head: ``(count, heads)`` beside
                rows of ``(heads, channels)``. A term is the rounded product of weight and element.
                They have the dtype of ``src``, or one of the two is float32 and the other has 16
                bits, which gives float32. Only with ``"sum"`` and ``"mean"``.
        """
        sources = [] if gather is None else _tensors_of(gather, "reduce")
        return torch.ops.detops._group_reduce(src, self._tensors, sources, weights, reduce)

    def gather(self, src: Tensor) -> Tensor:
        """Return ``src[index]``. Its gradient is an exact sum that reuses this grouping."""
        return torch.ops.detops._group_reduce(src, [], self._tensors, None, "sum")

    def softmax(self, src: Tensor) -> Tensor:
        """The softmax of ``src``, of shape ``(count, ...)``, over the updates of each group."""
        if not src.is_floating_point():
            raise TypeError(f"Grouping.softmax(): src must be floating-point, got {src.dtype}")
        return softmax_in_groups(src, self._tensors)

    def dot(
        self, own: Tensor, other: Tensor, *, gather: "Grouping", dtype: torch.dtype | None = None
    ) -> Tensor:
        """``(self.gather(own) * gather.gather(other)).sum(-1)``, with no row stored for an update.

        Args:
            dtype: ``torch.float32`` rounds a sum of 16-bit products to float32 instead.
        """
        sources = _tensors_of(gather, "dot")
        return torch.ops.detops._group_dot(own, other, self._tensors, sources, own.dim() - 2, dtype)

    def additive_score(
        self,
        own: Tensor,
        other: Tensor,
        attention: Tensor,
        *,
        gather: "Grouping",
        negative_slope: float = 0.2,
        dtype: torch.dtype | None = None,
    ) -> Tensor:
        """GATv2's ``(leaky_relu(self.gather(own) + gather.gather(other)) * attention).sum(-1)``.

        Args:
            attention: has the shape of a row, and its dtype, or float32 beside 16-bit rows.
            dtype: as for :meth:`dot`.
        """
        sources = _tensors_of(gather, "additive_score")
        return torch.ops.detops._group_score(
            own, other, attention, self._tensors, sources, negative_slope, dtype
        )

    def to(self, *args: Any, **kwargs: Any) -> "Grouping":
        """Return this grouping on another device. Like a tensor's ``to``, it changes nothing."""
        return _moved(self, lambda tensor: tensor.to(*args, **kwargs))

    def cpu(self) -> "Grouping":
        return self.to("cpu")

    def cuda(self, device: int | torch.device | None = None) -> "Grouping":
        return _moved(self, lambda tensor: tensor.cuda(device))

    def __getstate__(self) -> dict[str, Any]:
        stored = _grouping_state.state_of(self._tensors)
        return vars(self) | stored

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({k: v for k, v in state.items() if k not in _grouping_state.KEYS})
        if is_loading_without_data():
            self._unchecked_state = state
        else:
            self._tensors = _grouping_state.checked_tensors(state)

    def __getattr__(self, name: str) -> Any:
        if name == "_tensors" and "_unchecked_state" in vars(self):
            self._tensors = _grouping_state.checked_tensors(self._unchecked_state)
            del self._unchecked_state
            return self._tensors
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    # Copies need no check, which would wait for the GPU.

    def __copy__(self) -> "Grouping":
        twin = type(self).__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> "Grouping":
        twin = memo[id(self)] = type(self).__new__(type(self))
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    def __repr__(self) -> str:
        return f"Grouping(count={self.count}, size={self.size}, device='{self.device}')"


def _moved(grouping: Grouping, convert: Conversion) -> Grouping:
    if grouping.device.type == "meta":  # It has no values to move.
        return grouping
    # Only the device is taken from `convert`: `to_empty` and `type` would spoil the arrays.
    device = convert(grouping._tensors[0].new_empty(0)).device
    if device == grouping.device:
        return grouping
    twin = copy.copy(grouping)
    twin._tensors = [tensor.to(device) for tensor in grouping._tensors]
    return twin


torch.serialization.add_safe_globals([Grouping])
with optional_feature("moving a Grouping with the module that holds it"):
    move_with_holders(Grouping, _moved)
