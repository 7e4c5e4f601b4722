"""Makes sure that a test of a strategy has run that strategy."""

import contextlib
import functools

import pytest

from torchops import _C
from torchops._routing import force_strategy


@contextlib.contextmanager
def must_run(strategy):
    """Forces `strategy`, and fails if no call took it. The empty name is the planner's choice."""
    with force_strategy(strategy) as ran:
        yield
    name = strategy.partition(":")[0]
    assert not name or name in ran, f"{name} was forced, but what ran was {sorted(ran)}"


def skip_unless_it_ran(test):
    """For a test with a `strategy` parameter: it does not pass if no call took that strategy."""

    @functools.wraps(test)
    def checked(**arguments):
        strategy = arguments["strategy"]
        before = _C.forced_runs().get(strategy)
        test(**arguments)
        if strategy and _C.forced_runs().get(strategy) == before:
            pytest.skip(f"{strategy} takes none of this test's inputs")

    return checked
