"""`./dev sanitize --resume` must skip no test that a tool has not cleared."""

import pytest

from tools.sanitize import cleared_tests

FIRST, SECOND = "tests/a.py::test_one[cuda-a b]", "tests/a.py::test_two"
BOTH_PASSED = f"{FIRST} PASSED [ 50%]\n{SECOND} PASSED [100%]\n"
NO_RACE = "========= RACECHECK SUMMARY: 0 hazards displayed (0 errors, 0 warnings)\n"
A_RACE = "========= RACECHECK SUMMARY: 1 hazard displayed (1 error, 0 warnings)\n"
KILLED = "========= Error: process didn't terminate successfully\n"

LOGS = {
    "no race": (BOTH_PASSED + NO_RACE, {FIRST, SECOND}),
    "no error": (BOTH_PASSED + "========= ERROR SUMMARY: 0 errors\n", {FIRST, SECOND}),
    "a race": (BOTH_PASSED + A_RACE, set()),
    "ten errors": (BOTH_PASSED + "========= ERROR SUMMARY: 10 errors\n", set()),
    "no verdict": (BOTH_PASSED, set()),
    "a failure": (f"{FIRST} FAILED\n{SECOND} PASSED\n{NO_RACE}", {SECOND}),
    "a failed teardown": (f"{BOTH_PASSED}{SECOND} ERROR\n{NO_RACE}", {FIRST}),
    "killed": (BOTH_PASSED + KILLED + NO_RACE, {FIRST}),
    "killed before any test": (KILLED + NO_RACE, set()),
}


@pytest.mark.parametrize(("text", "cleared"), LOGS.values(), ids=LOGS)
def test_what_a_log_clears(tmp_path, text, cleared):
    log = tmp_path / "tool.log"
    log.write_text(text)
    assert cleared_tests([log]) == cleared
