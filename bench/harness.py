"""Checks and times one workload beside its rivals. conftest.py makes this the `compare` fixture.

@pytest.mark.parametrize("rows", [10**6, 10**7])
def test_column_sum(compare, device, scaled, rows):
    x = torch.randn(scaled(rows), 128, device=device)
    row = compare(
        lambda: torchops.reduce_axis(x, 0),
        check=lambda result: check_sums(result, x, 0),
        default=lambda: x.sum(0),
        peers={"matmul": lambda: ones @ x},
        floor_bytes=x.nbytes,
        required=1.65,
    )
    row.require("time over the floor", row.over_floor, at_most=1.25)
"""

import contextlib
import statistics

from report import Row

from torchops._tools import timing

CPU_REQUIRED = 0.3


class Modes:
    """Keeps a mode on from call to call, since switching costs more than the calls being timed."""

    def __init__(self):
        self.current, self.stack = None, contextlib.ExitStack()

    def call_in(self, mode, call):
        def switch():
            self.stack.close()
            self.stack.enter_context(mode())
            self.current = mode

        def switch_and_call(*arguments):
            if self.current is not mode:
                switch()
            return call(*arguments)

        switch_and_call.has_mode = True
        return switch_and_call


def switch_to(call):
    """If `call` is from Modes.call_in, makes it once, so that the next ones need no switch."""
    if getattr(call, "has_mode", False):
        call()


class Rival:
    """Times `call` by the batch, under the context manager `mode`.

    A call that took `known_micros` is not run again. With `rewarms`, an untimed call comes before
    each batch, since the rival before, or the change of mode, has left the caches cold.
    """

    def __init__(
        self, call, budget_ms, mode=contextlib.nullcontext, *, rewarms=False, known_micros=None
    ):
        self.call, self.mode, self.rewarms = call, mode, rewarms
        self.batches, self.calls, trial = 1, 1, known_micros
        if known_micros is None:
            with mode():
                self._rewarm()  # or the trial is so slow that a batch gets too few calls
                self.batches, self.calls, trial = timing.schedule(call, budget_ms)
        self.times = [trial] if self.batches == 1 else []

    def _rewarm(self):
        if self.rewarms:
            self.call()

    def run_batch(self):
        if len(self.times) < self.batches:
            with self.mode():
                self._rewarm()
                switch_to(self.call)
                self.times.append(timing.batch_micros(self.call, self.calls))

    def micros(self):
        while len(self.times) < self.batches:
            self.run_batch()
        return statistics.median(self.times)


class Comparison:
    def __init__(self, benchmark, name, group, options, bytes_per_micro):
        self.benchmark = benchmark
        self.name = name
        self.group = group
        self.options = options
        self.bytes_per_micro = bytes_per_micro
        self.row = None

    def __call__(
        self,
        ours,
        *,
        check,
        default=None,
        deterministic=None,
        peers=None,
        floor_bytes=None,
        required=None,
        required_on_cpu=CPU_REQUIRED,
        strategy="",
        name=None,
        group=None,
    ):
        """Return the test's one Row. Contenders are functions of no arguments.

        check: takes the first result of `ours` and raises if it is wrong.
        default: PyTorch's call, or a dict of them by name, of which the fastest counts.
        deterministic: a call to time in PyTorch's deterministic mode, on the GPU.
        peers: other contenders by name. They are reported in `row.peers` and `row.scratch`.
        floor_bytes: what the call must read and write.
        required, required_on_cpu: the least speed-up over `default`.
        name, group: by default the test's parameters and the test's name.
        """
        device = self.options.device
        result, scratch = timing.run_with_scratch(ours, device)
        check(result)
        del result

        defaults = {"torch": default} if callable(default) else default or {}
        calls = defaults | (peers or {})
        rivals, scratch_of = {}, {"torchops": scratch}

        def add_rival(label, call, mode=contextlib.nullcontext):
            with mode():
                scratch_of[label] = timing.run_with_scratch(call, device)[1]
            rivals[label] = Rival(call, self.options.budget_ms, mode)

        for label, call in calls.items():
            add_rival(label, call)
        if deterministic and device == "cuda" and not self.options.no_deterministic:
            add_rival("deterministic", deterministic, timing.torch_deterministic)

        row = Row(name or self.name, group or self.group, device, self._time(ours, rivals.values()))
        row.strategy = strategy
        row.floor = floor_bytes and floor_bytes / self.bytes_per_micro
        row.scratch = scratch_of
        row.default = {label: rivals[label].micros() for label in defaults}
        row.peers = {label: rivals[label].micros() for label in peers or {}}
        if "deterministic" in rivals:
            row.deterministic = rivals["deterministic"].micros()

        if defaults:
            row.required = required if device == "cuda" else required_on_cpu
            row.require("speedup", row.speedup, at_least=row.required, on=device)
        self.row = row
        return row

    def _time(self, ours, rivals):
        """The contenders take turns by the batch, since the host's speed drifts."""
        switch_to(ours)
        batches, calls, trial = timing.schedule(ours, self.options.budget_ms)

        def our_batch():
            for _ in range(calls):
                ours()

        def rivals_batches():
            for rival in rivals:
                rival.run_batch()
            switch_to(ours)

        self.benchmark.pedantic(our_batch, setup=rivals_batches, rounds=batches)
        self.benchmark.extra_info["calls_per_round"] = calls
        return self.benchmark.stats["median"] / calls * 1e6 if self.benchmark.enabled else trial
