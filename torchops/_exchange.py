"""Exact sums of the ranks' tensors, in the bytes that a ring all-reduce sends.

Each rank is sent one slice of every rank's raw values and sums those exactly. Gathering the results
completes an all-reduce. No range has to be agreed, so nothing here waits for a GPU.
"""

import functools
import weakref
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from ._compat.runtime import all_gather_single
from ._reduce import reduce_axis


def _bytes(tensor: Tensor) -> Tensor:
    """Every backend moves bytes, whatever types it can add."""
    return tensor.view(torch.uint8)


class Exchange:
    """The buffers and steps of one sum of contiguous vectors; ``reduce`` may also be "mean"."""

    def __init__(self, terms: Tensor, group: Any, reduce: Any) -> None:
        self._terms, self._reduce = terms, reduce
        self._group = cast("dist.ProcessGroup", group or dist.group.WORLD)
        self._ranks, count = self._group.size(), terms.numel()
        self._width = -(-count // self._ranks)
        # The last slices may be shorter, or empty.
        self._lengths = [
            min(max(count - rank * self._width, 0), self._width) for rank in range(self._ranks)
        ]
        self._landed = terms.new_empty(self._ranks, self._lengths[self._group.rank()])

    def send(self, async_op: bool = False) -> Any:
        size = self._terms.element_size()
        return dist.all_to_all_single(
            _bytes(self._landed.view(-1)),
            _bytes(self._terms),
            [self._landed.size(1) * size] * self._ranks,
            [length * size for length in self._lengths],
            self._group,
            async_op,
        )

    def own_sums(self) -> Tensor:
        """This rank's slice of the result, once the slices have landed."""
        return reduce_axis(self._landed, 0, self._reduce, dtype=self._terms.dtype)

    def prepare_gather(self) -> tuple[Tensor, Tensor, Tensor]:
        """The bytes to gather into, this rank's bytes, and the result that they will then hold."""
        own, count = self.own_sums(), self._terms.numel()
        if count == self._ranks * self._width:
            return _bytes(self._terms), _bytes(own), self._terms
        gathered = own.new_empty(self._ranks * self._width)
        if len(own) < self._width:
            own = torch.cat([own, own.new_zeros(self._width - len(own))])
        return _bytes(gathered), _bytes(own), gathered[:count]

    def all_reduce(self) -> Tensor:
        """The result, which may have overwritten the terms."""
        self.send()
        gathered, own, result = self.prepare_gather()
        all_gather_single(gathered, own, self._group)
        return result


def all_reduce_in_place(tensor: Tensor, group: Any, reduce: str) -> None:
    if tensor.numel() == 0:
        return
    terms = tensor.detach().resolve_conj().resolve_neg().contiguous().view(-1)
    result = Exchange(terms, group, reduce).all_reduce()
    if terms.data_ptr() != tensor.data_ptr() or result.data_ptr() != tensor.data_ptr():
        tensor.detach().copy_(result.view(tensor.shape))
    else:
        torch.autograd.graph.increment_version(tensor)


class _StreamMeans:
    """For a backend that queues its collectives on a CUDA stream, as NCCL does."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.Stream(device)

    def start(self, terms: Tensor, group: Any) -> Future[Tensor]:
        done: Future[Tensor] = Future(devices=[terms.device])
        self._stream.wait_stream(torch.accelerator.current_stream(terms.device.index))
        terms.record_stream(self._stream)
        with self._stream:
            done.set_result(Exchange(terms, group, "mean").all_reduce())
        return done


class _GlooMeans:
    """gloo finishes a collective on a thread of its own, which then starts the gather.

    gloo matches collectives by their order. So the gathers have their own connections, where they
    cannot cross the caller's collectives, and each starts only after the one before it.
    """

    def __init__(self, group: Any) -> None:
        store = dist.PrefixStore("torchops-gathers", group.get_group_store())
        self._gathers: Any = dist.ProcessGroupGloo(
            store, group.rank(), group.size(), dist.default_pg_timeout
        )
        self._last_started: Future[Any] = Future()
        self._last_started.set_result(None)

    def start(self, terms: Tensor, group: Any) -> Future[Tensor]:
        exchange = Exchange(terms, group, "mean")
        done = Future[Any](devices=[terms.device] if terms.is_cuda else None)
        sent = exchange.send(async_op=True).get_future()
        started: Future[Any] = Future()
        earlier, self._last_started = self._last_started, started

        def finish(result: Tensor, gather: Future[Any]) -> None:
            try:
                gather.value()
                done.set_result(result)
            except Exception as error:
                done.set_exception(error)

        def start_gather(_: Future[Any]) -> None:
            try:
                sent.value()
                gathered, own, result = exchange.prepare_gather()
                work = self._gathers.allgather(list(gathered.view(-1, len(own))), own)
                work.get_future().add_done_callback(functools.partial(finish, result))
            except Exception as error:
                done.set_exception(error)
            finally:
                started.set_result(None)

        earlier.add_done_callback(lambda _: sent.add_done_callback(start_gather))
        return done


_means = weakref.WeakKeyDictionary[Any, dict[Any, _StreamMeans | _GlooMeans]]()


def start_mean(terms: Tensor, group: Any) -> Future[Tensor]:
    """The mean of the ranks' contiguous vectors, while the caller goes on."""
    on_stream = terms.is_cuda and "cuda:gloo" not in dist.get_backend_config(group)
    routes, route = _means.setdefault(group, {}), terms.device if on_stream else "gloo"
    if route not in routes:
        routes[route] = _StreamMeans(terms.device) if on_stream else _GlooMeans(group)
    return routes[route].start(terms, group)
