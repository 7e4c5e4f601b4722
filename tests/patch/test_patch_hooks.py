"""Hooks that change another library while a patch is in force."""

import importlib
import sys
import zipfile
from importlib.machinery import SourceFileLoader

import pytest

import torchops
from torchops._patching import hooks

NAME = "hooked_library"


@pytest.fixture
def events(tmp_path, monkeypatch):
    """Makes the module NAME importable, with a hook that sets its `value` and lists its steps."""
    (tmp_path / f"{NAME}.py").write_text("value = 'stock'")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(hooks._of_patch, "_hooks", {})
    steps = []

    @hooks.on_import(NAME)
    def hook(module, just_imported):
        steps.append("on import" if just_imported else "at once")
        with hooks.replaced(module, "value", "ours"):
            yield
        steps.append("undone")

    yield steps
    sys.modules.pop(NAME, None)


def test_a_module_is_changed_when_it_is_imported_or_at_once(events):
    with torchops.patch():
        assert NAME not in sys.modules
        module = importlib.import_module(NAME)
        with torchops.patch():
            assert module.value == "ours"
        assert module.value == "ours"
    assert module.value == "stock"
    assert type(module.__loader__) is type(module.__spec__.loader) is SourceFileLoader
    with torchops.patch():
        assert module.value == "ours"
    assert events == ["on import", "undone", "at once", "undone"]


def test_a_module_that_is_only_looked_for_is_left_alone(events):
    with torchops.patch():
        spec = importlib.util.find_spec(NAME)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    assert (module.value, events) == ("stock", [])


def test_a_module_with_another_loader_is_changed(events, tmp_path, monkeypatch):
    with zipfile.ZipFile(tmp_path / "bundle.zip", "w") as bundle:
        bundle.writestr(f"{NAME}.py", "value = 'zipped'")
    monkeypatch.syspath_prepend(tmp_path / "bundle.zip")
    with torchops.patch():
        module = importlib.import_module(NAME)
        assert module.value == "ours"
    assert module.value == "zipped"


def test_a_library_that_is_not_installed_stays_so(events):
    hooks.on_import("absent_library")(lambda *_: pytest.fail("the hook ran"))
    with torchops.patch():
        assert importlib.util.find_spec("absent_library") is None


def test_a_hook_that_fails_leaves_no_patch_behind(events):
    @hooks.on_import(NAME)
    def failing(module, just_imported):
        raise KeyError("no such hook")
        yield

    module = importlib.import_module(NAME)
    with pytest.raises(KeyError, match="no such hook"):
        torchops.patch()
    assert (module.value, hooks.are_enabled(), torchops._patching._active) == ("stock", False, [])


def test_a_later_replacement_by_someone_else_stays(events):
    with torchops.patch():
        module = importlib.import_module(NAME)
        module.value = "theirs"
    assert module.value == "theirs"


def test_an_inherited_attribute_is_inherited_again():
    class Layer(dict):
        pass

    with hooks.replaced(Layer, "get", lambda self: "ours"):
        assert Layer().get() == "ours"
    assert "get" not in vars(Layer)
