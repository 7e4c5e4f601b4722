"""Calls and command lines written against a release still work."""

import pytest
import release_interface as interface
from release_pins import pins


@pytest.fixture(scope="module")
def current():
    return {**interface.signatures(), **interface.commands(), **interface.schemas()}


@pins("signatures")
def test_signature(current, release, name, pinned):
    assert interface.accepts_old_calls(pinned, current[name]), f"{pinned} is now {current[name]}"


@pins("commands")
def test_command(current, release, name, pinned):
    assert interface.broken_arguments(pinned, current[name]) == []


@pins("schemas")
def test_schema(current, release, name, pinned):
    assert interface.schema_accepts_old_calls(pinned, current[name]), f"now {current[name]}"


@pytest.mark.parametrize(
    ("new", "compatible"),
    [
        (lambda a, b=1, *, c=2: 0, True),
        (lambda a, b=1, d=0, *, e=0, c=2: 0, True),
        (lambda a=0, b=1, c=2: 0, True),
        (lambda a, *, c=2: 0, False),
        (lambda z, b=1, *, c=2: 0, False),
        (lambda a, d=0, b=1, *, c=2: 0, False),
        (lambda a, b=3, *, c=2: 0, False),
        (lambda a, b, *, c=2: 0, False),
        (lambda a, *, b=1, c=2: 0, False),
        (lambda a, /, b=1, *, c=2: 0, False),
        (lambda a, b=1, *, c=2, d: 0, False),
    ],
)
def test_only_additions_to_a_signature_pass(new, compatible):
    old = interface.parameters(lambda a, b=1, *, c=2: 0)
    assert interface.accepts_old_calls(old, interface.parameters(new)) == compatible


@pytest.mark.parametrize(
    ("new", "compatible"),
    [
        ("int a, int b=1, *, int c=0", True),
        ("int a", False),
        ("int z, int b=1", False),
        ("int a, int c=0, int b=1", False),
        ("int a, int b=2", False),
    ],
)
def test_only_additions_to_a_schema_pass(new, compatible):
    old = "x::f(int a, int b=1) -> Tensor"
    assert interface.schema_accepts_old_calls(old, f"x::f({new}) -> Tensor") == compatible


def test_only_additions_to_a_command_pass():
    flag = {"form": "default=1", "required": False, "choices": [1, 2]}
    old = {"--a": flag}
    assert not interface.broken_arguments(old, {"--a": flag | {"choices": [1, 2, 3]}, "--b": flag})
    assert interface.broken_arguments(old, {"--b": flag}) == ["--a"]
    assert interface.broken_arguments(old, old | {"--b": flag | {"required": True}}) == ["--b"]
    for change in ({"form": "default=2"}, {"required": True}, {"choices": [1]}):
        assert interface.broken_arguments(old, {"--a": flag | change}) == ["--a"]
