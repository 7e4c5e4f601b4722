"""How an index lines up with its source."""

from torch import Tensor


def broadcast(src: Tensor, other: Tensor, dim: int) -> Tensor:
    """Expand ``src`` to the shape of ``other``: along ``dim`` if it is 1-D, else from the left."""
    return _aligned(src, other.dim(), dim).expand(other.shape)


def _aligned(index: Tensor, dims: int, dim: int) -> Tensor:
    """``index`` with the dims of size one that make it broadcast."""
    if index.dim() >= dims:
        return index
    leading = dim % dims if index.dim() == 1 else 0
    return index.view([1] * leading + list(index.shape) + [1] * (dims - leading - index.dim()))
