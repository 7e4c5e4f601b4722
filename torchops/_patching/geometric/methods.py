"""Diverts the ``propagate`` and ``edge_updater`` of every layer, and counts how each call ran.

The first instance of a layer generates both methods and puts them on its class, so each class is
changed, now or when that happens. No instance is, so a model pickles as if there were no patch.
"""

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Iterator
from types import FunctionType, ModuleType
from typing import Any

from torch.compiler import is_compiling

from ... import _C
from .. import hooks
from . import layers
from .edges import Unfusable

# The versions whose layers were read, and tested bit for bit.
KNOWN_VERSIONS = ("2.8.",)

fused_calls: Counter[str] = Counter()  # by layer
unfused_calls: Counter[str] = Counter()  # by "layer (reason)"

Method = Callable[..., Any]
_version: str | None = None  # PyTorch Geometric's, while its layers are diverted


def _try_fused(name: str, layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The result of a call, or NotImplemented if the layer must run its own code."""
    if _version is None or is_compiling():
        return NotImplemented
    label = type(layer).__name__
    try:
        if not _version.startswith(KNOWN_VERSIONS):
            raise Unfusable(f"untested version {_version} of PyTorch Geometric")
        if len(args) + ("edge_index" in kwargs) != 1:
            raise Unfusable("positional arguments")
        edge_index = args[0] if args else kwargs["edge_index"]
        if name == "edge_updater":
            return layers.update_edges(layer, edge_index, kwargs)
        result = layers.propagate(layer, edge_index, kwargs)
    except Unfusable as reason:
        suffix = ".edge_updater" if name == "edge_updater" else ""
        entry = f"{label}{suffix} ({reason})"
        unfused_calls[entry] += 1
        _C.tally("unfused", entry)
        return NotImplemented
    fused_calls[label] += 1
    _C.tally("fused", label)
    return result


def _fusing(original: Method) -> Method:
    method_name, try_fused = original.__name__, _try_fused

    def method(layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = try_fused(method_name, layer, args, kwargs)
        return original(layer, *args, **kwargs) if result is NotImplemented else result

    # TorchScript finds the original's source through `__wrapped__`, but its names in `__globals__`.
    disguised = FunctionType(method.__code__, original.__globals__, closure=method.__closure__)
    return functools.wraps(original)(disguised)


def _is_fusing(function: Any) -> bool:
    return layers.is_library_method(function) and hasattr(function, "__wrapped__")


def _divert_class(layer_class: type, undo: contextlib.ExitStack) -> None:
    # The layer binds the last two to an instance when `explain` or `decomposed_layers` is set.
    for name in ("propagate", "edge_updater", "_orig_propagate", "_jinja_propagate"):
        function: Any = vars(layer_class).get(name)
        if layers.is_library_method(function) and not _is_fusing(function):
            undo.enter_context(hooks.replaced(layer_class, name, _fusing(function)))


def _with_subclasses(layer_class: Any) -> Iterator[type]:
    yield layer_class
    for subclass in layer_class.__subclasses__():
        yield from _with_subclasses(subclass)


@contextlib.contextmanager
def diverted(package: ModuleType) -> Iterator[None]:
    global _version
    base = package.nn.MessagePassing
    generate = base._set_jittable_templates

    @functools.wraps(generate)
    def generate_and_divert(layer: Any, *args: Any, **kwargs: Any) -> None:
        layer_class = type(layer)
        # A class that was reset to the base's method must not seem to have one of its own.
        own: Any = vars(layer_class).get("propagate")
        if _is_fusing(own) and own.__wrapped__ is getattr(base.propagate, "__wrapped__", None):
            layer_class.propagate = base.propagate
        before = dict(vars(layer_class))
        generate(layer, *args, **kwargs)
        # It keeps the inherited methods under other names, where ours would outlive the patch.
        for name, function in list(vars(layer_class).items()):
            if function is not before.get(name) and _is_fusing(function):
                setattr(layer_class, name, function.__wrapped__)
        if _version is not None:
            _divert_class(layer_class, undo)

    with contextlib.ExitStack() as undo:
        undo.enter_context(hooks.replaced(base, "_set_jittable_templates", generate_and_divert))
        for layer_class in _with_subclasses(base):
            _divert_class(layer_class, undo)
        _version = package.__version__
        try:
            yield
        finally:
            _version = None
