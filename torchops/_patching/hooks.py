"""Changes other libraries while a patch is in force, without importing them (which takes seconds).

A hook is a generator: it makes its changes, yields, and undoes them::

    @on_import("torchvision.ops")
    def _serve_roi_align(module: ModuleType, just_imported: bool) -> Iterator[None]:
        with replaced(module, "roi_align", exact_roi_align):
            yield
"""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from .._compat.optional import optional_feature

Hook = Callable[[ModuleType, bool], Iterator[None]]

_hooks: dict[str, list[Hook]] = {}
_undo = contextlib.ExitStack()


def on_import(module_name: str) -> Callable[[Hook], Hook]:
    """Run a hook when the patch starts if the module is loaded, or else once it is imported.

    The hook gets the module, and True in the second case. It is resumed when the last patch ends.
    """

    def register(hook: Hook) -> Hook:
        _hooks.setdefault(module_name, []).append(hook)
        return hook

    return register


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Set an attribute of a module or class. If others replace it in turn, theirs stays."""
    inherited = object()
    previous = vars(owner).get(name, inherited)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if vars(owner).get(name) is value:
            if previous is inherited:
                delattr(owner, name)
            else:
                setattr(owner, name, previous)


def are_enabled() -> bool:
    """False after the last patch, when a wrapper that someone kept must do as the original does."""
    return _Finder in sys.meta_path


def set_enabled(enabled: bool) -> None:
    if enabled == are_enabled():
        return
    if not enabled:
        sys.meta_path.remove(_Finder)
        _undo.close()
        return
    # Listed first: a module that one hook imports gets its own hooks from the finder.
    loaded = {name: module for name in _hooks if (module := sys.modules.get(name)) is not None}
    sys.meta_path.insert(0, _Finder)
    for name, module in loaded.items():
        _run_hooks(name, module, just_imported=False)


def _run_hooks(name: str, module: ModuleType, just_imported: bool) -> None:
    for hook in _hooks[name]:
        with optional_feature(f"a part of the patch for {name}"):
            _undo.enter_context(contextlib.contextmanager(hook)(module, just_imported))


class _Loader:
    """A module's own loader, which also runs the hooks once the module has loaded."""

    def __init__(self, spec: ModuleSpec) -> None:
        self._spec = spec
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._spec.loader = self._loader
        self._loader.exec_module(module)
        if are_enabled():
            _run_hooks(self._spec.name, module, just_imported=True)


class _Finder:
    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _hooks:
            return None
        # The finders behind this one, since an editable install or a bundle has its own.
        for finder in sys.meta_path[sys.meta_path.index(_Finder) + 1 :]:
            if (spec := finder.find_spec(name, path, target)) is not None:
                if spec.loader is not None:
                    spec.loader = _Loader(spec)  # type: ignore[assignment]
                return spec
        return None
