"""Follows each difference between two runs from where it arises, to see whether it has an effect.

A storage that holds differing values is *tainted* by the earliest difference that they come from.
Taint passes from a call's differing inputs to its differing outputs, and ends when the runs agree
on the storage again. It has an effect once it reaches Python, a saved file, an optimizer's
parameters or state, or a result that is alive at the end.
"""

import dataclasses
import enum
import itertools
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable
from typing import NamedTuple

from .alignment import Upcoming, leftovers, pairs
from .trace import Call, Process, Site, Value

_REMEMBERED_STORAGES = 50_000
_PATIENCE = 100_000  # calls in which an earlier difference may yet turn out to have an effect
_MAX_NOTES = 5


class Cause(enum.Enum):
    OPERATOR = enum.auto()
    GENERATOR = enum.auto()
    DATA = enum.auto()
    ORDER = enum.auto()
    OUTSIDE = enum.auto()
    RECEIVED = enum.auto()
    UNWRITTEN = enum.auto()
    WORKSPACE = enum.auto()


# Such memory often differs and is mostly not used, so any other cause explains a result better.
_WEAK = (Cause.UNWRITTEN, Cause.WORKSPACE)


@dataclasses.dataclass
class Difference:
    cause: Cause
    place: int
    calls: tuple[Call | None, Call | None]
    last_agreed: Call | None = None  # on the tensor that changed outside the dispatcher

    @property
    def call(self) -> Call:
        call = self.calls[0] or self.calls[1]
        assert call is not None
        return call


class _Taint(NamedTuple):
    origin: Difference
    # False for random numbers or data that have not met any other tensor, as unused weights.
    is_result: bool


@dataclasses.dataclass(slots=True)
class _Storage:
    """What one run last did with it."""

    value: Value
    call: Call
    taint: _Taint | None = None
    is_unwritten: bool = False
    is_received: bool = False
    is_in_both_runs: bool = False


def differ(a: Value, b: Value) -> bool:
    return a.shape != b.shape or (a.hash != b.hash and None not in (a.hash, b.hash))


def _earliest(taints: Iterable[_Taint | None]) -> _Taint | None:
    present = [taint for taint in taints if taint is not None]
    if not present:
        return None
    origin = min((t.origin for t in present), key=lambda d: (d.cause in _WEAK, d.place))
    return _Taint(origin, any(taint.is_result for taint in present))


def _is_in_place(call: Call) -> bool:
    return {value.storage for value in call.outputs} <= {value.storage for value in call.inputs}


def _updates_state(call: Call, taint: _Taint | None) -> bool:
    """Of a call in an optimizer's step, which may also run the model, in a closure."""
    is_result = taint is not None and taint.is_result and taint.origin.cause not in _WEAK
    return is_result and "b" not in call.flags and _is_in_place(call)


class _Run:
    def __init__(self, process: Process, thread: int) -> None:
        self.process = process
        self.upcoming = Upcoming(process.calls(thread))
        self.storages: OrderedDict[int, _Storage] = OrderedDict()

    def taint_of(self, value: Value) -> _Taint | None:
        storage = self.storages.get(value.storage)
        return storage.taint if storage else None

    def see(
        self, value: Value, call: Call, taint: _Taint | None, written: bool, paired: bool = True
    ) -> None:
        """`taint` is None if the runs agree on the value."""
        if value.storage == 0:
            return
        storage = self.storages.get(value.storage)
        if storage is None:
            storage = self.storages[value.storage] = _Storage(value, call)
            if len(self.storages) > _REMEMBERED_STORAGES:
                self.storages.popitem(last=False)
        else:
            self.storages.move_to_end(value.storage)
            storage.value, storage.call = value, call
        storage.is_in_both_runs |= paired
        if written and call.role == "allocate":
            storage.is_unwritten = True
        elif written and call.role == "collective":
            storage.is_received = True
        elif "w" in value.flags and (written or value.hash is not None):
            storage.taint = taint
            if written:
                storage.is_unwritten = storage.is_received = False
        elif taint is not None:
            storage.taint = _earliest([storage.taint, taint])


class Comparison:
    """Of one thread in two runs."""

    def __init__(self, a: Process, b: Process, thread: int) -> None:
        self._runs = _Run(a, thread), _Run(b, thread)
        self._origins: dict[object, Difference] = {}  # the first of each kind
        # What an operator saves inside itself is first seen in its backward pass, at the same site.
        self._saved: dict[Site | None, _Taint] = {}
        self._sites_in_backward: set[Site | None] = set()
        self.first: Difference | None = None  # that has an effect
        self.is_cut = a.alive is None or b.alive is None
        self.calls = self.steps = self.unhashed = 0
        # By operator, of the calls that had equal inputs.
        self.judged: Counter[str] = Counter()
        self.varied: Counter[str] = Counter()
        self.first_varied: dict[str, Call] = {}
        self.unjudged: Counter[str] = Counter()

    def run(self, to_the_end: bool, tick: Callable[[int], None]) -> None:
        a, b = (run.upcoming for run in self._runs)
        remaining = _PATIENCE
        for in_a, in_b in itertools.chain(pairs(a, b), () if self.is_cut else leftovers(a, b)):
            self.calls += 1
            if in_a and in_b:
                self.steps = in_a.step
                self._compare(in_a, in_b)
            else:
                self._take_unpaired(in_a, in_b)
            if self.calls % 4096 == 0:
                tick(self.steps)
            if self.first is not None and not to_the_end:
                remaining -= 1
                if remaining == 0 or next(iter(self._origins.values()), self.first) is self.first:
                    return
        self._check_the_end()

    def notes(self) -> list[Difference]:
        """The differences before the first that had an effect, apart from unwritten memory."""
        end = self.first.place if self.first else self.calls + 1
        notes = [d for d in self._origins.values() if d.place < end and d.cause not in _WEAK]
        return notes[:_MAX_NOTES]

    def _new(self, cause: Cause, *calls: Call | None, agreed: Call | None = None) -> _Taint:
        difference = Difference(cause, self.calls, (calls[0], calls[1]), agreed)
        if cause not in _WEAK and len(self._origins) < 100:
            self._origins.setdefault((cause, difference.call.site), difference)
        return _Taint(difference, is_result=cause is Cause.OPERATOR)

    def _has_effect(self, taint: _Taint | None) -> None:
        if taint is not None and (self.first is None or taint.origin.place < self.first.place):
            self.first = taint.origin

    def _is_swapped(self, a: str | None, b: str | None) -> bool:
        """Whether each run uses the other's value later."""
        if self.first is not None:
            return False  # The answer takes long, and no longer matters.
        return self._runs[0].upcoming.uses(b) and self._runs[1].upcoming.uses(a)

    def _explain(self, a: Call, b: Call, x: Value, y: Value) -> _Taint:
        """Why the input `x` of call `a` differs from `y` of `b`."""
        run_a, run_b = self._runs
        known_a, known_b = run_a.storages.get(x.storage), run_b.storages.get(y.storage)
        taint = _earliest([run_a.taint_of(x), run_b.taint_of(y)])
        if taint is not None and taint.origin.cause not in _WEAK:
            return taint
        if a.role == "enter":
            return self._new(Cause.ORDER if self._is_swapped(x.hash, y.hash) else Cause.DATA, a, b)
        if known_a is None or known_b is None:
            if "b" in a.flags and x.storage != 0:
                return self._saved.get(a.site) or self._new(Cause.WORKSPACE, a, b)
            return self._new(Cause.ORDER if self._is_swapped(x.hash, y.hash) else Cause.DATA, a, b)
        if known_a.is_received:
            return self._new(Cause.RECEIVED, a, b)
        for known, now in ((known_a, x), (known_b, y)):
            if known.value.view == now.view and known.value.hash not in (None, now.hash):
                return self._new(Cause.OUTSIDE, a, b, agreed=known.call)
        if known_a.is_unwritten or known_b.is_unwritten:
            return self._new(Cause.UNWRITTEN, a, b)
        if taint is not None:
            return taint
        if differ(known_a.value, known_b.value) or self._is_swapped(x.hash, y.hash):
            return self._new(Cause.ORDER, a, b)  # They are two tensors, each equal in both runs.
        if x.view != y.view:
            return self._new(Cause.DATA, a, b)  # Python chose another part of one tensor.
        return self._new(Cause.OUTSIDE, a, b, agreed=known_a.call)

    def _compare(self, a: Call, b: Call) -> None:
        run_a, run_b = self._runs
        inputs = list(zip(a.inputs, b.inputs, strict=False))
        taints = [self._explain(a, b, x, y) if differ(x, y) else None for x, y in inputs]
        for (x, y), taint in zip(inputs, taints, strict=True):
            run_a.see(x, a, taint, written=False)
            run_b.see(y, b, taint, written=False)
        inherited = _earliest(taints) if any(taints) else None

        if a.role == "enter" and inherited and inherited.origin.cause is Cause.OUTSIDE:
            # torch.tensor() fills an empty tensor itself, and may copy it to a GPU before this.
            agreed = inherited.origin.last_agreed
            if agreed is not None and agreed.role == "allocate" and agreed.site == a.site:
                inherited.origin.cause, inherited.origin.last_agreed = Cause.DATA, None

        outputs = list(zip(a.outputs, b.outputs, strict=False))
        changed = [a.role != "allocate" and differ(x, y) for x, y in outputs]
        taint = self._explain_outputs(a, b, inherited) if any(changed) else None
        for (x, y), differs in zip(outputs, changed, strict=True):
            own = taint if differs else inherited if None in (x.hash, y.hash) else None
            run_a.see(x, a, own, written=True)
            run_b.see(y, b, own, written=True)
            if differs and "o" in a.flags and ("p" in x.flags or _updates_state(a, taint)):
                self._has_effect(taint)
        if a.role in ("read", "save") and not (a.site and a.site.bookkeeping):
            reaching = taint if outputs else inherited
            # NumPy is often handed an empty tensor to fill, and files hold padding.
            if reaching and (outputs or reaching.is_result or reaching.origin.cause not in _WEAK):
                self._has_effect(reaching)
        if a.role == "compute":
            self._note_saved(a, taint or inherited)
            self._count(a, b, inherited is None, any(changed))

    def _note_saved(self, call: Call, taint: _Taint | None) -> None:
        if "b" in call.flags:
            self._sites_in_backward.add(call.site)
            return
        if call.site in self._sites_in_backward:  # A new forward pass begins.
            self._sites_in_backward.remove(call.site)
            self._saved.pop(call.site, None)
        if taint is not None and taint.origin.cause not in _WEAK:
            self._saved.setdefault(call.site, taint)

    def _explain_outputs(self, a: Call, b: Call, inherited: _Taint | None) -> _Taint:
        taint = inherited
        if inherited is None or inherited.origin.cause in _WEAK:
            if a.generator != b.generator:
                taint = self._new(Cause.GENERATOR, a, b)
            elif a.arguments != b.arguments or len(a.inputs) != len(b.inputs):
                swapped = self._is_swapped(a.arguments, b.arguments)
                taint = self._new(Cause.ORDER if swapped else Cause.DATA, a, b)
            elif inherited is None and any(value.hash is None for value in a.inputs + b.inputs):
                taint = self._new(Cause.DATA, a, b)
            elif inherited is None or inherited.origin.cause is Cause.WORKSPACE:
                taint = self._new(Cause.OPERATOR, a, b)
        assert taint is not None
        if taint.origin.cause is Cause.UNWRITTEN:
            # Filling a buffer in parts leaves it as harmless as it was.
            return _Taint(taint.origin, taint.is_result or not _is_in_place(a))
        tensors = {value.storage for value in a.inputs if not value.shape.endswith("[]")}
        return _Taint(taint.origin, taint.is_result or len(tensors) > 1)

    def _count(self, a: Call, b: Call, inputs_agree: bool, outputs_differ: bool) -> None:
        hashed = all(v.hash is not None for v in (*a.inputs, *a.outputs, *b.inputs, *b.outputs))
        self.unhashed += not all(value.storage for value in a.outputs)
        if not (inputs_agree and hashed and a[5:7] == b[5:7] and len(a.inputs) == len(b.inputs)):
            self.unjudged[a.name] += 1
            return
        self.judged[a.name] += 1
        if outputs_differ:
            self.varied[a.name] += 1
            self.first_varied.setdefault(a.name, a)

    def _take_unpaired(self, a: Call | None, b: Call | None) -> None:
        run, call = (self._runs[0], a) if a else (self._runs[1], b)
        assert call is not None
        inherited = _earliest(map(run.taint_of, call.inputs))
        if call.role == "compute":
            self.unjudged[call.name] += 1
        # A copy to another device makes no new value.
        is_copy = len(call.inputs) == 1 and [v.hash for v in call.outputs] == [call.inputs[0].hash]
        taint = inherited
        if call.role in ("compute", "enter") and not is_copy:
            if inherited is None or inherited.origin.cause in _WEAK:
                inherited = self._new(Cause.ORDER, a, b)
            taint = _Taint(inherited.origin, inherited.is_result or len(call.inputs) > 1)
        for value in call.inputs if call.role == "enter" else call.outputs:
            run.see(value, call, taint, written=True, paired=False)

    def _counts_of_steps_differ(self) -> bool:
        return not self.is_cut and self._runs[0].process.steps != self._runs[1].process.steps

    def _check_the_end(self) -> None:
        own_results: list[_Taint | None] = []
        for run, other in itertools.permutations(self._runs):
            alive, in_other = run.process.alive or {}, set((other.process.alive or {}).values())
            own = []
            for number, storage in run.storages.items():
                taint = storage.taint
                if taint is None or taint.origin.cause in _WEAK:
                    continue
                if self.is_cut:  # Nothing shows that a result would have been harmless.
                    matters = taint.is_result and None not in taint.origin.calls
                else:
                    matters = number in alive and alive[number] not in in_other
                    # The rest of the program may use whatever a part of it leaves.
                    matters = matters and (taint.is_result or run.process.is_partial)
                is_extra_step = "o" in storage.call.flags and self._counts_of_steps_differ()
                if is_extra_step or (matters and storage.is_in_both_runs):
                    self._has_effect(taint)
                elif matters:
                    own.append(taint)
            own_results.append(_earliest(own))
        # What only one run leaves, such as a cache that it filled, stands against nothing.
        if all(own_results):
            self._has_effect(_earliest(own_results))
