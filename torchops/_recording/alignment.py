"""Pairs the calls of two runs, which may have some in another order and some of their own."""

import itertools
from collections import OrderedDict
from collections.abc import Hashable, Iterator

from .trace import Call

_LOOKAHEAD = 2000  # calls


def _problem(call: Call) -> Hashable:
    """Equal for two calls that must give the same result."""
    inputs = tuple([value[2:4] for value in call.inputs])
    return call.name, call.arguments, call.generator, inputs


def _kind(call: Call) -> Hashable:
    return call.name, tuple([value.shape for value in call.inputs])


class Upcoming:
    """The calls of one run that have no partner yet. It reads ahead only if the runs disagree."""

    def __init__(self, calls: Iterator[Call]) -> None:
        self._unread = enumerate(calls)
        self._calls: OrderedDict[int, Call] = OrderedDict()
        self._places: dict[Hashable, dict[int, None]] = {}  # by problem, and by kind

    def first(self) -> Call | None:
        if not self._calls:
            self._calls.update(itertools.islice(self._unread, 1))
        return next(iter(self._calls.values()), None)

    def look_ahead(self) -> None:
        unlisted = [] if self._places else list(self._calls.items())
        unlisted += itertools.islice(self._unread, _LOOKAHEAD - len(self._calls))
        for place, call in unlisted:
            self._calls[place] = call
            for key in (_problem(call), _kind(call)):
                self._places.setdefault(key, {})[place] = None

    def find(self, key: Hashable) -> int | None:
        """How many calls ahead the next with this problem or kind lies."""
        if (places := self._places.get(key)) is None:
            return None
        return next(iter(places)) - next(iter(self._calls))

    def take(self, ahead: int = 0) -> Call:
        place = next(iter(self._calls)) + ahead
        call = self._calls.pop(place)
        if self._places:
            for key in (_problem(call), _kind(call)):
                del self._places[key][place]
                if not self._places[key]:
                    del self._places[key]
        return call

    def uses(self, digest: str | None) -> bool:
        """Whether a call that lies ahead has these arguments, or an input with this hash."""
        return any(
            call.arguments == digest or any(value.hash == digest for value in call.inputs)
            for call in self._calls.values()
        )


def pairs(a: Upcoming, b: Upcoming) -> Iterator[tuple[Call | None, Call | None]]:
    """Until either run ends. None stands for the partner of a call that only one run made."""
    while (in_a := a.first()) and (in_b := b.first()):
        if _problem(in_a) == _problem(in_b):
            yield a.take(), b.take()
            continue
        a.look_ahead()
        b.look_ahead()
        same_kind = _kind(in_a) == _kind(in_b)
        ahead_in_b, ahead_in_a = b.find(_problem(in_a)), a.find(_problem(in_b))
        if ahead_in_b is not None and ahead_in_a is not None:
            yield a.take(), b.take(ahead_in_b)
        elif same_kind or (in_a.name == in_b.name and in_a.site == in_b.site):
            yield a.take(), b.take()
        else:  # Skip the fewest calls that bring the runs back in step.
            skip_in_b, skip_in_a = b.find(_kind(in_a)), a.find(_kind(in_b))
            if skip_in_b is None or (skip_in_a is not None and skip_in_a <= skip_in_b):
                yield a.take(), None
            else:
                yield None, b.take()


def leftovers(a: Upcoming, b: Upcoming) -> Iterator[tuple[Call | None, Call | None]]:
    while a.first():
        yield a.take(), None
    while b.first():
        yield None, b.take()
