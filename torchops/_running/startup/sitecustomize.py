"""Makes a Python process join the session of ``python -m torchops`` once it imports torch.

Any Python on the machine may run this as it starts, so it imports nothing that is not loaded
already, and keeps to old syntax. The user's own ``sitecustomize`` runs afterwards.
"""

import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))
_SESSION = os.environ.get("TORCHOPS_SESSION", "")


def _join():
    # type: () -> None
    import importlib.machinery
    import importlib.util

    try:
        if importlib.util.find_spec("torchops") is None:
            # The parent may have found the package through its working directory.
            root = os.path.dirname(os.path.dirname(os.path.dirname(_HERE)))
            spec = importlib.machinery.PathFinder.find_spec("torchops", [root])
            assert spec is not None and spec.loader is not None
            sys.modules["torchops"] = importlib.util.module_from_spec(spec)
            try:
                spec.loader.exec_module(sys.modules["torchops"])
            except Exception:
                del sys.modules["torchops"]
                raise
        importlib.import_module("torchops._running.session").join(_SESSION)
    except Exception as error:
        _leave_word(error)


def _leave_word(error):
    # type: (Exception) -> None
    import contextlib
    import json

    with contextlib.suppress(OSError):  # The session may have ended.
        path = os.path.join(json.loads(_SESSION)["folder"], str(os.getpid()) + ".unpatched")
        with open(path, "w") as file:
            json.dump([[sys.executable, *sys.argv[:1]], repr(error)], file)


class _Loader:
    """A module's own loader, which joins when the outermost of the two imports ends."""

    depth = 0
    has_torch = False

    def __init__(self, loader):
        # type: (object) -> None
        self._loader = loader

    def __getattr__(self, name):
        # type: (str) -> object
        return getattr(self._loader, name)

    def exec_module(self, module):  # type: ignore[no-untyped-def]
        module.__loader__ = module.__spec__.loader = self._loader
        _Loader.depth += 1
        try:
            module.__loader__.exec_module(module)
            _Loader.has_torch |= module.__name__ == "torch"
        finally:
            _Loader.depth -= 1
            # If it is torchops that failed, a program that can do without it goes on unpatched.
            if _Loader.depth == 0 and _Loader.has_torch and _Finder in sys.meta_path:
                sys.meta_path.remove(_Finder)
                _join()


class _Finder:
    @staticmethod
    def find_spec(name, path=None, target=None):  # type: ignore[no-untyped-def]
        # Importing torchops imports torch, at a point where torchops is not yet usable.
        if name not in ("torch", "torchops"):
            return None
        for finder in sys.meta_path[sys.meta_path.index(_Finder) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                spec.loader = spec.loader and _Loader(spec.loader)  # type: ignore[assignment]
                return spec
        return None


if __name__ == "sitecustomize":
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
    if _SESSION:
        sys.meta_path.insert(0, _Finder)
    _this = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as _error:
        if getattr(_error, "name", __name__) != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, _this)
