"""The patch for torchvision. All that uses its private API is in here."""

from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch

from ... import _C
from .. import hooks


@hooks.on_import("torchvision.ops.roi_align")
def _serve_backward(module: ModuleType, just_imported: bool) -> Iterator[None]:
    torch.ops.detops._configure_roi_align(True)
    yield
    torch.ops.detops._configure_roi_align(False)


@hooks.on_import("torchvision.ops.roi_align")
def _avoid_decomposition(module: Any, just_imported: bool) -> Iterator[None]:
    """In deterministic mode on CUDA, torchvision compiles ``_roi_align`` instead."""
    if not (_C.with_cuda and module._has_ops()):
        yield
        return
    decomposition, can_compile = module._roi_align, module.is_compile_supported

    def is_compile_supported(device_type: str) -> bool:
        # Dynamo cannot trace the original.
        return device_type == "cuda" or can_compile(device_type)

    def _roi_align(input: torch.Tensor, rois: torch.Tensor, *options: Any) -> torch.Tensor:
        # Only the decomposition has a gradient for the boxes.
        needs_box_gradient = rois.requires_grad and torch.is_grad_enabled()
        if input.is_cuda and not (needs_box_gradient and can_compile("cuda")):
            return _roi_align_by_kernels(input, rois, *options)
        try:
            return decomposition(input, rois, *options)
        finally:
            if hooks.are_enabled():
                module._roi_align = _roi_align  # It has put its compiled form in our place.

    with (
        hooks.replaced(module, "is_compile_supported", is_compile_supported),
        hooks.replaced(module, "_roi_align", _roi_align),
    ):
        yield


def _roi_align_by_kernels(input: torch.Tensor, rois: torch.Tensor, *options: Any) -> torch.Tensor:
    """Like the decomposition, and unlike the kernels, this takes bfloat16 and mixed dtypes."""
    dtype = torch.promote_types(input.dtype, rois.dtype)
    if dtype == torch.bfloat16:
        dtype = torch.float32
    return torch.ops.torchvision.roi_align(input.to(dtype), rois.to(dtype), *options).to(
        input.dtype
    )
