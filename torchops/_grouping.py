"""An index that is grouped once and used many times."""

import torch
from torch import Tensor

__all__ = ["Grouping"]


class Grouping:
    """The updates of a fixed 1-D ``index``, such as a graph's edges, grouped by slot.

    Update ``u`` belongs to group ``index[u]``, one of ``size``. The grouping keeps its own copy,
    on the device of ``index``, so later changes to ``index`` do not affect it. A value out of
    range raises ``IndexError``: at once on the CPU, and without waiting on CUDA, where results
    that depend on it are NaN.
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
            weights: one for each update, in the dtype of ``src``. A term is the rounded product
                of weight and element. Only with ``"sum"`` and ``"mean"``.
        """
        if gather is not None and not isinstance(gather, Grouping):
            raise TypeError(
                f"Grouping.reduce(): gather must be a Grouping, got {type(gather).__name__}; "
                "make one with Grouping(index, len(src)) and keep it"
            )
        sources = [] if gather is None else gather._tensors
        return torch.ops.detops._group_reduce(src, self._tensors, sources, weights, reduce)

    def gather(self, src: Tensor) -> Tensor:
        """Return ``src[index]``. Its gradient is an exact sum that reuses this grouping."""
        return torch.ops.detops._group_reduce(src, [], self._tensors, None, "sum")

    def __repr__(self) -> str:
        return f"Grouping(count={self.count}, size={self.size}, device='{self.device}')"
