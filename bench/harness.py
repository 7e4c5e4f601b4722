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

from report import Row

from torchops._tools import timing

CPU_REQUIRED = 0.3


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

        row = Row(name or self.name, group or self.group, device, self._time_ours(ours))
        row.strategy = strategy
        row.scratch["torchops"] = scratch
        row.floor = floor_bytes and floor_bytes / self.bytes_per_micro

        def time(rival, call, mode=contextlib.nullcontext):
            with mode():
                row.scratch[rival] = timing.run_with_scratch(call, device)[1]
                return timing.warm_micros(call, self.options.budget_ms)

        defaults = {"torch": default} if callable(default) else default or {}
        row.default = {rival: time(rival, call) for rival, call in defaults.items()}
        if deterministic and device == "cuda" and not self.options.no_deterministic:
            row.deterministic = time("deterministic", deterministic, timing.torch_deterministic)
        row.peers = {rival: time(rival, call) for rival, call in (peers or {}).items()}

        if defaults:
            row.required = required if device == "cuda" else required_on_cpu
            row.require("speedup", row.speedup, at_least=row.required, on=device)
        self.row = row
        return row

    def _time_ours(self, call):
        batches, calls, trial = timing.schedule(call, self.options.budget_ms)
        self.benchmark.pedantic(call, rounds=batches, iterations=calls)
        return self.benchmark.stats["median"] * 1e6 if self.benchmark.enabled else trial
