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


@contextlib.contextmanager
def extended(table: dict[Any, Any], entries: dict[Any, Any]) -> Iterator[None]:
    """Add entries to one of PyTorch's tables, then put back those that they displaced."""
    displaced = {key: table[key] for key in entries if key in table}
    table.update(entries)
    try:
        yield
    finally:
        for key in entries:
            del table[key]
        table.update(displaced)


class HookSet:
    """Hooks that start and end together. While they are enabled, it is a finder of modules."""

    def __init__(self, feature: str) -> None:
        self._feature = feature
        self._hooks: dict[str, list[Hook]] = {}
        self._undo = contextlib.ExitStack()

    def on_import(self, module_name: str) -> Callable[[Hook], Hook]:
        """Run a hook when the set is enabled if the module is loaded, or else once it is imported.

        The hook gets the module, and True in the second case. Disabling the set resumes it.
        """

        def register(hook: Hook) -> Hook:
            self._hooks.setdefault(module_name, []).append(hook)
            return hook

        return register

    def are_enabled(self) -> bool:
        """If not, a wrapper that someone kept must do as the original does."""
        return self in sys.meta_path

    def set_enabled(self, enabled: bool) -> None:
        if enabled == self.are_enabled():
            return
        if not enabled:
            sys.meta_path.remove(self)
            self._undo.close()
            return
        # Listed first: a module that one hook imports gets its own hooks from the finder.
        loaded = {name: module for name in self._hooks if (module := sys.modules.get(name))}
        sys.meta_path.insert(0, self)
        for name, module in loaded.items():
            self.run(name, module, just_imported=False)

    def run(self, name: str, module: ModuleType, just_imported: bool) -> None:
        for hook in self._hooks[name]:
            with optional_feature(f"a part of {self._feature} for {name}"):
                self._undo.enter_context(contextlib.contextmanager(hook)(module, just_imported))

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self._hooks:
            return None
        # The finders behind this one, since an editable install or a bundle has its own.
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if (spec := finder.find_spec(name, path, target)) is not None:
                if spec.loader is not None:
                    spec.loader = _Loader(self, spec)  # type: ignore[assignment]
                return spec
        return None


class _Loader:
    """A module's own loader, which also runs the hooks once the module has loaded."""

    def __init__(self, hooks: HookSet, spec: ModuleSpec) -> None:
        self._hooks, self._spec = hooks, spec
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._spec.loader = self._loader
        self._loader.exec_module(module)
        if self._hooks.are_enabled():
            self._hooks.run(self._spec.name, module, just_imported=True)


_of_patch = HookSet("the patch")
on_import = _of_patch.on_import
are_enabled = _of_patch.are_enabled
set_enabled = _of_patch.set_enabled
