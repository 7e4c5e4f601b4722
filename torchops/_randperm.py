"""Random permutations that need no sort and agree on every device."""

import copy
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch.compiler import is_compiling
from torch.types import Device

from . import _C
from ._compat.compiler import check_symbolic, keep_every_call

__all__ = ["Permutation", "PermutationSampler", "randperm"]

_MAX_SIZE = 2**62
# Positions that an iterator evaluates at a time.
_CHUNK = 4096

_randperm = torch.ops.detops.randperm.default

keep_every_call("detops::randperm")


@torch.library.register_fake("detops::randperm")
def _fake_randperm(
    n: int, *, generator: Any = None, dtype: torch.dtype | None = None, device: Device = None
) -> torch.Tensor:
    check_symbolic(n >= 0, lambda: f"randperm(): n must be non-negative, got {n}")
    return torch.empty(n, dtype=dtype or torch.int64, device=device or "cpu")


@torch.library.register_fake("detops::_permutation_slice")
def _fake_slice(*arguments: Any) -> torch.Tensor:
    *_, count, device = arguments
    return torch.empty(count, dtype=torch.int64, device=device)


@torch.library.register_fake("detops::_permutation_at")
def _fake_at(positions: torch.Tensor, *_: Any) -> torch.Tensor:
    return positions.new_empty(positions.shape, dtype=torch.int64)


def _default_device() -> torch.device:
    return torch.empty(0).device  # torch.compile cannot trace torch.get_default_device


def randperm(
    n: int,
    *,
    generator: torch.Generator | None = None,
    dtype: torch.dtype | None = None,
    device: Device = None,
) -> torch.Tensor:
    """Return a random permutation of ``0 ... n - 1``, like ``torch.randperm``.

    The first call after seeding gives ``Permutation(n, seed)[:]``, on any device and in any type.
    Above 1,024 elements the method is pseudorandom: it is not for cryptography.
    """
    if device is None:
        device = _default_device()
    if not is_compiling():
        result = _C.randperm(n, generator, dtype, device)
        if result is not NotImplemented:
            return result
    return _randperm(n, generator=generator, dtype=dtype, device=device)


def _signed_64(value: int) -> int:
    return (value + 2**63) % 2**64 - 2**63


class Permutation:
    """A shuffle of ``0 ... n - 1`` that is never stored, and depends on ``n`` and ``seed`` alone.

    Index it like an int64 tensor: with an integer, a slice or a tensor of positions. The cost
    follows the number of positions, so ``n`` may be as large as ``2**62``. Results are on
    ``device``; without one, beside the positions or on the default device.
    """

    def __init__(self, n: int, seed: int, device: Device = None) -> None:
        n, seed = operator.index(n), operator.index(seed)
        if not 0 <= n <= _MAX_SIZE:
            raise ValueError(f"Permutation(): n must be in [0, 2**62], got {n}")
        if not -(2**63) <= seed < 2**64:
            raise ValueError(f"Permutation(): seed must fit in 64 bits, got {seed}")
        self._n = n
        self._seed = _signed_64(seed)
        self._device = None if device is None else torch.device(device)
        self._stream = 0
        self._inverted = False

    def __len__(self) -> int:
        return self._n

    def __repr__(self) -> str:
        device = "" if self._device is None else f", device='{self._device}'"
        return f"Permutation({self._n}, {self._seed}{device})" + ".inverse()" * self._inverted

    def __getitem__(self, positions: int | slice | torch.Tensor) -> torch.Tensor:
        definition = (self._n, self._seed, self._stream, self._inverted)
        if isinstance(positions, torch.Tensor):
            return torch.ops.detops._permutation_at(positions.to(device=self._device), *definition)
        if isinstance(positions, slice):
            span = range(self._n)[positions]
            count = len(span)
            step = span.step if count > 1 else 1  # a longer step may not fit in 64 bits
            device = self._device or _default_device()
            return torch.ops.detops._permutation_slice(*definition, span.start, step, count, device)
        position = operator.index(positions)
        if not -self._n <= position < self._n:
            raise IndexError(
                f"Permutation(): index {position} is out of range [{-self._n}, {self._n})"
            )
        position %= self._n
        return self[position : position + 1][0]

    def __iter__(self) -> Iterator[int]:
        return self._values(range(self._n))

    def inverse(self) -> "Permutation":
        """Return the permutation that maps each value back to its position."""
        inverse = copy.copy(self)
        inverse._inverted = not self._inverted
        return inverse

    def _values(self, positions: range) -> Iterator[int]:
        for first in range(0, len(positions), _CHUNK):
            chunk = positions[first : first + _CHUNK]
            yield from self[chunk.start : chunk.stop : chunk.step].tolist()


class PermutationSampler(torch.utils.data.Sampler[int]):
    """A ``DataLoader`` sampler over ``n`` items, sharded by rank, in constant memory.

    Each epoch has one global order, whatever the world size, and the ranks take its items in turn.
    To give them equal counts, the last turn is filled from the start of the order, or left out if
    ``drop_last``. ``rank`` and ``world_size`` default to those of ``torch.distributed``, or to
    one process where that is not initialized.
    """

    def __init__(
        self,
        n: int,
        seed: int = 0,
        *,
        rank: int | None = None,
        world_size: int | None = None,
        drop_last: bool = False,
    ) -> None:
        distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        if world_size is None:
            world_size = torch.distributed.get_world_size() if distributed else 1
        if rank is None:
            if world_size > 1 and not distributed:
                raise ValueError("PermutationSampler(): pass rank, or initialize torch.distributed")
            rank = torch.distributed.get_rank() if distributed else 0
        self._rank, self._world_size = operator.index(rank), operator.index(world_size)
        if not 0 <= rank < world_size:
            raise ValueError(f"PermutationSampler(): rank {rank} is not in [0, {world_size})")
        self._drop_last = drop_last
        self._order = Permutation(n, seed, "cpu")
        self._start = 0

    def set_epoch(self, epoch: int, start: int = 0) -> None:
        """Select the order of ``epoch``, and skip its first ``start`` items.

        To resume, pass the number of items that all ranks together have consumed in this epoch.
        The world size may differ from the one that consumed them.
        """
        epoch, start = operator.index(epoch), operator.index(start)
        if not 0 <= epoch < 2**63:
            raise ValueError(f"set_epoch(): epoch must be in [0, 2**63), got {epoch}")
        if start < 0:
            raise ValueError(f"set_epoch(): start must be non-negative, got {start}")
        # A copy, so that iterators already handed out keep their order. Streams count down
        # because those of a CUDA generator count up.
        self._order = copy.copy(self._order)
        self._order._stream = -epoch
        self._start = min(start, len(self._order))

    def __len__(self) -> int:
        turns, rest = divmod(len(self._order) - self._start, self._world_size)
        return turns + (rest > 0 and not self._drop_last)

    def __iter__(self) -> Iterator[int]:
        first = self._start + self._rank
        positions = range(first, first + len(self) * self._world_size, self._world_size)
        return _wrapped_values(self._order, positions)


def _wrapped_values(order: Permutation, positions: range) -> Iterator[int]:
    """The values at ``positions``, of which only the last may lie past the end."""
    if positions:
        yield from order._values(positions[:-1])
        yield int(order[positions[-1] % len(order)])
