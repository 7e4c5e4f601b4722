"""Diverts the ``propagate`` and ``edge_updater`` of every layer, and counts how each call ran.

The first instance of a layer generates both methods and puts them on its class, so each class is
changed, now or when that happens. No instance is, so a model pickles as if there were no patch.
"""

import contextlib
import functools
import inspect
from collections import Counter
from collections.abc import Callable, Iterator
from types import MethodType, ModuleType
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
    name = original.__name__

    @functools.wraps(original)
    def method(layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = _try_fused(name, layer, args, kwargs)
        return original(layer, *args, **kwargs) if result is NotImplemented else result

    return method


class _FusedOnInstances:
    """A method that its class still shows unchanged, since TorchScript compiles it from there."""

    def __init__(self, original: Method) -> None:
        self.original = original
        self.fusing = _fusing(original)

    def __get__(self, layer: Any, owner: type | None = None) -> Method:
        if layer is None:
            return self.original
        if is_compiling():  # The compiler cannot trace MethodType.
            return functools.partial(self.original, layer)
        return MethodType(self.fusing, layer)


def _divert_class(layer_class: type, undo: contextlib.ExitStack) -> None:
    # The layer binds the last two to an instance when `explain` or `decomposed_layers` is set.
    for name, divert in (
        ("propagate", _FusedOnInstances),
        ("edge_updater", _FusedOnInstances),
        ("_orig_propagate", _fusing),
        ("_jinja_propagate", _fusing),
    ):
        function: Any = vars(layer_class).get(name)
        if layers.is_library_method(function):
            undo.enter_context(hooks.replaced(layer_class, name, divert(function)))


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
        # A class that was reset to its `_orig_propagate` must not seem to have its own method.
        current = vars(type(layer)).get("propagate")
        if getattr(current, "__globals__", None) is globals():
            type(layer).propagate = inspect.unwrap(type(layer).propagate)
        generate(layer, *args, **kwargs)
        if _version is not None:
            _divert_class(type(layer), undo)

    with contextlib.ExitStack() as undo:
        undo.enter_context(hooks.replaced(base, "_set_jittable_templates", generate_and_divert))
        for layer_class in _with_subclasses(base):
            _divert_class(layer_class, undo)
        _version = package.__version__
        try:
            yield
        finally:
            _version = None
