"""Teaches other parts of PyTorch our operators, once a program imports them.

These hold with or without a patch. Importing those parts ourselves would take seconds.
"""

from collections.abc import Iterator
from types import ModuleType

from .._patching import hooks
from . import torchscript  # noqa: F401  (registers its forms)

_always = hooks.HookSet("the operators")


@_always.on_import("torch.distributed.tensor")
def _take_dtensors(module: ModuleType, just_imported: bool) -> Iterator[None]:
    from . import dtensor

    with dtensor.handling_our_operators():
        yield


@hooks.on_import("torch.distributed.tensor")
def _sum_dtensors_exactly(module: ModuleType, just_imported: bool) -> Iterator[None]:
    from . import dtensor

    with dtensor.handling_sums():
        yield


@_always.on_import("torch.onnx._internal.exporter._decomp")
def _export_to_onnx(module: ModuleType, just_imported: bool) -> Iterator[None]:
    from . import onnx

    with onnx.in_exporter(module):
        yield


@_always.on_import("torch.onnx._internal.torchscript_exporter.utils")
def _export_traces_to_onnx(module: ModuleType, just_imported: bool) -> Iterator[None]:
    from . import onnx

    with onnx.in_torchscript_exporter(module):
        yield


_always.set_enabled(True)
