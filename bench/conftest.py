"""Options, fixtures and output of the perf suite. harness.py shows how to add a workload."""

import contextlib
from dataclasses import asdict

import pytest
import report
import torch
from harness import Comparison, Modes
from known_misses import is_excused

import torchops
from torchops._tools import timing

ROWS = []
# A dimension from here up is cut to a tenth on the CPU.
LARGE = 10_000


def pytest_addoption(parser):
    add = parser.getgroup("torchops", "the torchops perf suite").addoption
    add("--device", choices=["cuda", "cpu"], help="default: the GPU if there is one")
    add("--budget-ms", type=float, help="time for each contender (default 60)")
    add("--quick", action="store_true", help="a budget of 15 ms, and no rows marked slow")
    add("--peers", action="store_true", help="also run the rows marked peers, which compile")
    add("--no-deterministic", action="store_true", help="leave out PyTorch's deterministic mode")
    add("--no-targets", action="store_true", help="report missed targets without failing")
    add("--report", default=".benchmarks/latest.json", help="the JSON file to write")
    add("--against", help="an earlier report; a row whose ratios are worse fails")
    add("--tolerance", type=float, default=0.15, help="the loss that --against allows")


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config):
    options = config.option
    options.device = options.device or ("cuda" if torch.cuda.is_available() else "cpu")
    options.budget_ms = options.budget_ms or (15.0 if options.quick else 60.0)
    options.benchmark_quiet = True  # Its table has our times alone.
    # Read now, since this run may write to the same file.
    options.saved_rows = report.load(options.against)[1] if options.against else []
    if options.against and not any(row.device == options.device for row in options.saved_rows):
        raise pytest.UsageError(f"{options.against} has no rows for {options.device}")
    config.pluginmanager.register(Output(config))


def pytest_collection_modifyitems(config, items):
    options = config.option
    left_out = {"peers": not options.peers, "slow": options.quick, "cuda": options.device == "cpu"}
    kept, dropped = [], []
    for item in items:
        item.add_marker(pytest.mark.benchmark(timer=timing.clock))
        unwanted = any(left_out.get(marker.name) for marker in item.iter_markers())
        (dropped if unwanted else kept).append(item)
    config.hook.pytest_deselected(items=dropped)
    items[:] = kept


@pytest.fixture(scope="session")
def device(pytestconfig):
    return pytestconfig.option.device


@pytest.fixture(scope="session")
def scaled(device):
    """Maps a workload's large dimension to this device: a tenth of it on the CPU."""
    return lambda size: size // 10 if device == "cpu" and size >= LARGE else size


@pytest.fixture(scope="session")
def bytes_per_micro(device):
    return timing.copy_bytes_per_micro(device)


@pytest.fixture
def compare(request, benchmark, bytes_per_micro):
    torch.manual_seed(0)
    group = request.node.originalname.removeprefix("test_")
    name = request.node.callspec.id if hasattr(request.node, "callspec") else group
    return Comparison(benchmark, name, group, request.config.option, bytes_per_micro)


@pytest.fixture
def call_in():
    """call_in(mode, call) is a contender that runs under the context manager `mode()`."""
    modes = Modes()
    with modes.stack:
        yield modes.call_in


@pytest.fixture
def compare_patched(compare, call_in):
    """`compare` for one call, patched and stock. Its check runs without the patch."""

    def with_and_without(call, *, check, **options):
        stock = contextlib.nullcontext
        ours, default = call_in(torchops.patch, call), call_in(stock, call)
        return compare(ours, check=call_in(stock, check), default=default, **options)

    return with_and_without


@pytest.fixture
def require_mean(request, device):
    """For a test after a group's rows: asserts their geometric mean speed-up over PyTorch."""

    def require(*groups, count, at_least=None, at_least_on_cpu=None):
        rows = [row for row in ROWS if row.group in groups]
        if len(rows) < count:
            pytest.skip(f"{len(rows)} of {count} rows ran")
        bound = at_least if device == "cuda" else at_least_on_cpu
        mean = report.mean_speedup(rows)
        if not bound or mean >= bound or request.config.option.no_targets:
            return
        if not is_excused((device, groups[0], "all", "geometric mean"), mean, at_least=bound):
            pytest.fail(f"geometric mean {mean:.3g} < {bound}", pytrace=False)

    return require


class Output:
    """Prints and saves each row as soon as it is measured."""

    def __init__(self, config):
        self.config = config
        self.printed = 0

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item):
        yield
        comparison = item.funcargs.get("compare")
        if comparison is None or comparison.row is None:
            return
        row, options = comparison.row, self.config.option
        faults = [] if options.no_targets else row.new_misses()
        for saved in options.saved_rows:
            if (saved.device, saved.group, saved.name) == (row.device, row.group, row.name):
                losses = row.losses(saved, options.tolerance)
                row.misses += losses
                faults += losses
        comparison.benchmark.extra_info.update(asdict(row))
        ROWS.append(row)
        machine = {
            "device": timing.device_name(row.device),
            "torch": torch.__version__,
            "copy_bytes_per_micro": comparison.bytes_per_micro,
            "budget_ms": options.budget_ms,
        }
        report.save(options.report, machine, ROWS)
        if faults:
            pytest.fail("; ".join(faults), pytrace=False)

    def pytest_report_teststatus(self, report):
        if report.when == "call" and self.config.option.verbose <= 0:
            return (
                report.outcome,
                "",
                report.outcome.upper(),
            )  # no dots between the lines of the table

    def pytest_runtest_logreport(self, report):
        if self.printed < len(ROWS):
            self._print_last_row()
        elif report.failed:  # at once, in case the run is cut short
            crash = getattr(report.longrepr, "reprcrash", None)
            self._write(f"{report.head_line} FAILED: {crash.message[:300] if crash else ''}")

    def _print_last_row(self):
        row = ROWS[-1]
        if self.printed == 0:
            self._write(f"{timing.device_name(row.device)}, torch {torch.__version__}")
            self._write(report.HEADER)
        if self.printed == 0 or ROWS[-2].group != row.group:
            self._write(f"[{row.group}]")
        self._write(row.line())
        self.printed = len(ROWS)

    def pytest_terminal_summary(self):
        for group in dict.fromkeys(row.group for row in ROWS):
            rows = [row for row in ROWS if row.group == group and row.speedup]
            if len(rows) > 1:
                worst = min(rows, key=lambda row: row.speedup)
                self._write(
                    f"{group}: geometric mean speedup {report.mean_speedup(rows):.2f} over "
                    f"{len(rows)} rows, least {worst.speedup:.2f} ({worst.name})"
                )

    def _write(self, line):
        terminal = self.config.pluginmanager.get_plugin("terminalreporter")
        terminal.write_line(line)
        terminal.flush()
