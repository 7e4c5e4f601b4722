"""Reductions by an index in any order.

``index`` broadcasts to ``src``, and names slots along ``dim``. The result has ``dim_size`` slots,
by default one more than the largest index (which waits for the GPU). If ``out`` is given, its
values take part and it receives the result.
"""

from torch import Tensor

from ._shared import scatter_average, scatter_extreme, scatter_into


def scatter_sum(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
) -> Tensor:
    """The exact sum of each slot, rounded once."""
    return scatter_into("scatter_sum", "sum", src, index, dim, out, dim_size)


def scatter_add(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
) -> Tensor:
    """Another name for ``scatter_sum``."""
    return scatter_into("scatter_add", "sum", src, index, dim, out, dim_size)


def scatter_mul(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
) -> Tensor:
    """The product of each slot; 1 for an empty one."""
    return scatter_into("scatter_mul", "prod", src, index, dim, out, dim_size)


def scatter_mean(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
) -> Tensor:
    """The mean of each slot; 0 for an empty one. An integer mean rounds down."""
    return scatter_average("scatter_mean", "floor", src, index, dim, out, dim_size)


def scatter_min(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Each slot's first minimum and its position; 0 and ``src.size(dim)`` for an empty slot."""
    return scatter_extreme("scatter_min", False, src, index, dim, out, dim_size)


def scatter_max(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Each slot's first maximum and its position; 0 and ``src.size(dim)`` for an empty slot."""
    return scatter_extreme("scatter_max", True, src, index, dim, out, dim_size)


def scatter(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    reduce: str = "sum",
) -> Tensor:
    """Reduce by ``"sum"`` (or ``"add"``), ``"mul"``, ``"mean"``, ``"min"`` or ``"max"``."""
    if reduce in ("sum", "add", "mul"):
        name = "prod" if reduce == "mul" else "sum"
        return scatter_into("scatter", name, src, index, dim, out, dim_size)
    if reduce == "mean":
        return scatter_average("scatter", "floor", src, index, dim, out, dim_size)
    if reduce in ("min", "max"):
        return scatter_extreme("scatter", reduce == "max", src, index, dim, out, dim_size)[0]
    raise ValueError(f"scatter(): reduce must be sum, add, mul, mean, min or max, got '{reduce}'")
