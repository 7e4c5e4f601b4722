"""A run's rows: as lines of text, as JSON, and against an earlier run. Needs no torch."""

import json
import statistics
from dataclasses import asdict, dataclass, field
from pathlib import Path

from known_misses import is_excused

HEADER = (
    f"{'workload (times in µs)':34}{'torchops':>9}{'torch':>9}{'speedup':>8}{'need':>6}"
    f"{'determ.':>9}{'speedup':>8}{'floor':>7}{'×floor':>7}{'MB':>7}  strategy, peers"
)


def figure(value):
    """Three significant digits or the whole number, without an exponent."""
    if value is None:
        return "-"
    return f"{value:.{0 if value >= 99.95 else 1 if value >= 9.995 else 2}f}"


def ratio(top, bottom):
    return top / bottom if top and bottom else None


@dataclass
class Row:
    """One workload. Times are µs per call; scratch is bytes."""

    name: str
    group: str
    device: str
    ours: float
    default: dict[str, float] = field(default_factory=dict)
    deterministic: float | None = None
    peers: dict[str, float] = field(default_factory=dict)
    floor: float | None = None
    scratch: dict[str, int | None] = field(default_factory=dict)  # by contender, and "torchops"
    strategy: str = ""
    required: float | None = None
    misses: list[str] = field(default_factory=list)
    excused: list[str] = field(default_factory=list)  # the misses that are ties, or known

    @property
    def torch(self):
        """The time of the fastest of PyTorch's default calls."""
        return min(self.default.values(), default=None)

    @property
    def speedup(self):
        return ratio(self.torch, self.ours)

    @property
    def deterministic_speedup(self):
        return ratio(self.deterministic, self.ours)

    @property
    def over_floor(self):
        return ratio(self.ours, self.floor)

    @property
    def megabytes(self):
        scratch = self.scratch.get("torchops")
        return None if scratch is None else scratch / 1e6

    def ratios(self):
        """Speed-ups over each rival. Unlike times, they carry over from one run to the next."""
        rivals = {"torch": self.torch, "deterministic": self.deterministic, **self.peers}
        return {name: time / self.ours for name, time in rivals.items() if time}

    def require(self, what, value, *, at_least=None, at_most=None, on="cuda"):
        """Record a miss, which fails the test when it ends unless known_misses.py excuses it.

        Applies to runs on the device `on`. A value or bound of None, from a contender that was left
        out, is not judged.
        """
        if self.device != on or value is None:
            return
        if at_least is not None and not value >= at_least:
            self.misses.append(f"{what} {value:.3g} < {at_least:.3g}")
        elif at_most is not None and not value <= at_most:
            self.misses.append(f"{what} {value:.3g} > {at_most:.3g}")
        else:
            return
        key = self.device, self.group, self.name, what
        if is_excused(key, value, at_least=at_least, at_most=at_most):
            self.excused.append(self.misses[-1])

    def new_misses(self):
        return [miss for miss in self.misses if miss not in self.excused]

    def losses(self, saved, tolerance):
        before = saved.ratios()
        return [
            f"speedup over {rival} fell from {before[rival]:.3g} to {now:.3g}"
            for rival, now in self.ratios().items()
            if rival in before and now < before[rival] * (1 - tolerance)
        ]

    def line(self):
        columns = [
            (self.ours, 9),
            (self.torch, 9),
            (self.speedup, 8),
            (self.required, 6),
            (self.deterministic, 9),
            (self.deterministic_speedup, 8),
            (self.floor, 7),
            (self.over_floor, 7),
            (self.megabytes, 7),
        ]
        notes = [self.strategy, *(f"{name}={figure(time)}" for name, time in self.peers.items())]
        if self.misses:
            label = "MISS" if self.new_misses() else "MISS (a tie, or known)"
            notes.append(f"{label}: {'; '.join(self.misses)}")
        cells = "".join(f" {figure(value):>{width - 1}}" for value, width in columns)
        return f"{self.name:34}{cells}  {' '.join(filter(None, notes))}".rstrip()


def mean_speedup(rows):
    return statistics.geometric_mean(row.speedup for row in rows)


def save(path, machine, rows):
    """Replaces the file in one step, so that a killed run leaves all its finished rows."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(path.name + ".part")
    entries = [asdict(row) | {"ratios": row.ratios()} for row in rows]
    draft.write_text(json.dumps({"machine": machine, "rows": entries}, indent=1))
    draft.replace(path)


def load(*paths):
    """The machine and the rows of saved runs. A later file's row replaces an earlier one's."""
    machine, rows = {}, {}
    for path in paths:
        run = json.loads(Path(path).read_text())
        machine = run["machine"]
        for entry in run["rows"]:
            del entry["ratios"]
            rows[entry["device"], entry["group"], entry["name"]] = Row(**entry)
    return machine, list(rows.values())
