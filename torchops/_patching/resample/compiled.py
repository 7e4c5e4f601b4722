"""Keeps the backward passes of the image operators whole under torch.compile.

PyTorch decomposes resizing before autograd sees it, so that its gradient is 4 to 16 scatters that
each round. The patch keeps that forward pass, which Inductor fuses, and gives it the operator's own
backward pass.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any

import torch
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from ..._compat.runtime import is_func_or_forward_mode_active
from .. import hooks
from ..inductor.kept_whole import keep_whole

aten = torch.ops.aten

_DECOMPOSED_RESIZES = (
    "upsample_linear1d",
    "upsample_bilinear2d",
    "upsample_bicubic2d",
    "upsample_trilinear3d",
)
_RESIZES = (*_DECOMPOSED_RESIZES, "_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa")
_RESIZES_THAT_KEEP_FORMAT = (
    "upsample_bilinear2d",
    "upsample_trilinear3d",
    "_upsample_bilinear2d_aa",
)
_PADS = [f"{kind}_pad{dims}d" for kind in ("reflection", "replication") for dims in (1, 2, 3)]

keep_whole(*(f"{name}_backward" for name in (*_RESIZES, *_PADS, "avg_pool3d")))


class _Resize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, image: torch.Tensor, resize: Any, backward: Any, *options: Any) -> Any:
        resized = resize(image)
        ctx.operator, ctx.arguments = backward, (resized.shape[2:], image.shape, *options)
        return resized

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        return ctx.operator(grad, *ctx.arguments), *[None] * len(ctx.arguments)


def _needs_backward(image: torch.Tensor) -> bool:
    """Whether plain reverse mode will differentiate this call on a device that the patch serves."""
    return (
        torch.is_grad_enabled()
        and image.requires_grad
        and image.device.type in ("cpu", "cuda")
        and not is_traceable_wrapper_subclass(image)
        and not is_func_or_forward_mode_active()
    )


def _may_be_ignored(factors: Sequence[Any], sizes: Sequence[int]) -> bool:
    """A factor that leaves an axis its size counts when decomposed, but not in every kernel."""
    pairs = zip(factors, sizes, strict=True)
    return any(f is not None and 1 < f < 2 and size * f < size + 1 for f, size in pairs)


def _with_whole_backward(op: Any, decomposition: Callable[..., Any]) -> Callable[..., Any]:
    backward = getattr(aten, f"{op.overloadpacket.__name__}_backward").default

    def kernel(image: torch.Tensor, size: Any, align_corners: bool, *scales: Any) -> Any:
        def resize(image: torch.Tensor) -> Any:
            return decomposition(image, size, align_corners, *scales)

        given = (scales[0] or ()) if op._overloadname == "vec" else scales
        factors = [*given, *[None] * (image.dim() - 2 - len(given))]
        if not _needs_backward(image) or _may_be_ignored(factors, image.shape[2:]):
            return resize(image)
        return _Resize.apply(image, resize, backward, align_corners, *factors)

    return kernel


@contextlib.contextmanager
def _entry(table: dict[Any, Any], key: Any, value: Any, clear_cache: Any) -> Iterator[None]:
    try:
        with hooks.extended(table, {key: value}):
            clear_cache()
            yield
    finally:
        clear_cache()


@hooks.on_import("torch._decomp.decompositions")
def _differentiate_resizing_whole(module: ModuleType, just_imported: bool) -> Iterator[None]:
    keys = torch._C.DispatchKey.Autograd, torch._C.DispatchKey.CompositeImplicitAutograd
    with contextlib.ExitStack() as stack:
        for name, overload, key in itertools.product(_DECOMPOSED_RESIZES, ("vec", "default"), keys):
            op = getattr(getattr(aten, name), overload)
            if key in op.py_kernels:
                kernel = _with_whole_backward(op, op.py_kernels[key])
                stack.enter_context(_entry(op.py_kernels, key, kernel, op._dispatch_cache.clear))
        yield


def _format_of(image: torch.Tensor, dims: int) -> torch.memory_format:
    is_batch = image.dim() == dims + 2
    return torch._prims_common.suggest_memory_format(image) if is_batch else torch.contiguous_format


def _new_like(like: torch.Tensor, sizes: Sequence[int], layout: torch.memory_format) -> Any:
    return torch.empty(sizes, dtype=like.dtype, device=like.device, memory_format=layout)


def _fake_resize_backward(
    mode: Any, op: Any, grad: torch.Tensor, size: Any, input_size: Any, *options: Any
) -> Any:
    keeps = op.overloadpacket.__name__.removesuffix("_backward") in _RESIZES_THAT_KEEP_FORMAT
    with mode:
        layout = _format_of(grad, len(size)) if keeps else torch.contiguous_format
        return _new_like(grad, input_size, layout)


def _fake_pad_backward(
    mode: Any, op: Any, grad: torch.Tensor, image: torch.Tensor, padding: Any
) -> Any:
    on_cpu = image.device.type == "cpu"
    with mode:
        layout = _format_of(image, len(padding) // 2) if on_cpu else torch.contiguous_format
        return _new_like(image, image.shape, layout)


@hooks.on_import("torch._subclasses.fake_impls")
def _add_fake_kernels(module: ModuleType, just_imported: bool) -> Iterator[None]:
    """PyTorch's take no symbolic sizes for resizing, and miss channels-last for padding."""
    kernels = dict.fromkeys(_RESIZES, _fake_resize_backward) | dict.fromkeys(
        _PADS, _fake_pad_backward
    )
    clear_cache = torch._subclasses.FakeTensorMode.cache_clear
    with contextlib.ExitStack() as stack:
        for name, kernel in kernels.items():
            op = getattr(aten, f"{name}_backward").default
            stack.enter_context(_entry(module.op_implementations_dict, op, kernel, clear_cache))
        yield
