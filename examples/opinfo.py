"""Runs PyTorch's own OpInfo samples and error inputs with and without the patch, and compares.

Shapes, types, strides and exception types must be equal, and values and gradients must agree
within PyTorch's tolerances. Needs `expecttest`, which torch.testing._internal imports.
"""

import argparse
import collections
import warnings

import torch
from torch.testing._comparison import default_tolerances
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map_only

import torchops

COVERED = {
    *("scatter", "scatter_add", "scatter_reduce", "index_add", "index_reduce", "index_copy"),
    *("index_put", "put", "bincount", "histc", "_segment_reduce", "sum", "nansum", "mean"),
    *("min", "max", "argmin", "argmax", "gather", "index_select", "__getitem__", "take"),
    *("repeat_interleave", "nn.functional.embedding", "nn.functional.embedding_bag", "sparse.mm"),
    *(
        f"nn.functional.{name}"
        for name in (
            *("interpolate", "upsample_bilinear", "pad", "avg_pool3d", "max_pool3d"),
            *(f"adaptive_{kind}_pool{dims}d" for kind in ("avg", "max") for dims in (1, 2, 3)),
            *(f"fractional_max_pool{dims}d" for dims in (2, 3)),
            *(f"max_unpool{dims}d" for dims in (1, 2, 3)),
        )
    ),
}
# These variants of covered operators stay PyTorch's.
NOT_COVERED = {
    *("binary", "reduction_no_dim"),
    *("nearest", "nearest-exact", "lanczos", "constant", "circular"),
}
HALVES = (torch.float16, torch.bfloat16)


def copy_of(tensor, dtype=None):
    """The same values and strides in new memory, since some operators write to their input."""
    if tensor.layout != torch.strided or 0 in tensor.stride():
        copy = tensor.detach().to(dtype or tensor.dtype, copy=tensor.layout != torch.strided)
    else:
        copy = tensor.new_empty_strided(tensor.shape, tensor.stride(), dtype=dtype).detach()
        copy.copy_(tensor.detach())
    return copy.requires_grad_(tensor.requires_grad)


def widened(value):
    """Half precision becomes float64."""
    if isinstance(value, torch.dtype):
        return torch.float64 if value in HALVES else value
    return copy_of(value, torch.float64 if value.dtype in HALVES else None)


def call_function(op, first, args, kwargs):
    """The results, then the gradients of every differentiable input."""
    outputs = tree_leaves(op(first, *args, **kwargs))
    tracked = [out for out in outputs if out.requires_grad]
    inputs = [t for t in tree_leaves((first, args, kwargs)) if getattr(t, "requires_grad", False)]
    if not tracked:
        return outputs
    seeds = [(torch.arange(t.numel()) % 5 - 2).view(t.shape).to(t) for t in tracked]
    return [*outputs, *torch.autograd.grad(tracked, inputs, seeds, allow_unused=True)]


@torch.no_grad()
def call_in_place(op, first, args, kwargs):
    return [op.inplace_variant(first, *args, **kwargs), first]


@torch.no_grad()
def call_with_out(op, first, args, kwargs):
    """Writes to every second element of a larger tensor, and returns all of that."""
    larger = [t.new_ones((*t.shape, 2)) for t in tree_leaves(op(first, *args, **kwargs))]
    outs = tuple(t[..., 0] for t in larger)
    op(first, *args, **kwargs, out=outs if len(outs) > 1 else outs[0])
    return larger


def outcome(call, op, sample, convert=copy_of):
    arguments = sample.input, sample.args, sample.kwargs
    if convert is not None:
        kinds = torch.Tensor if convert is copy_of else (torch.Tensor, torch.dtype)
        arguments = tree_map_only(kinds, convert, arguments)
    torch.manual_seed(0)
    try:
        return call(op, *arguments)
    except Exception as error:
        return error


def compare_tensors(ours, stock, reference, rounds_terms):
    if ours is None or stock is None:
        assert ours is stock, "only one has a gradient"
        return None
    assert (ours.layout, ours.dtype, ours.shape) == (stock.layout, stock.dtype, stock.shape)
    if ours.layout != torch.strided:
        ours, stock = ours.to_dense(), stock.to_dense()
    elif ours.numel() > 0:
        sized = [dim for dim, size in enumerate(ours.shape) if size > 1]
        assert all(ours.stride(d) == stock.stride(d) for d in sized), "strides differ"

    rtol, atol = default_tolerances(ours)
    wide = torch.cdouble if ours.is_complex() else torch.double if rtol else ours.dtype
    ours, stock = (t.detach().cpu().to(wide) for t in (ours, stock))
    close = ours.isclose(stock, rtol, atol, equal_nan=True) if rtol else ours == stock
    if close.all():
        return None
    # Where PyTorch's own rounding errors exceed its tolerance, ask it again in higher precision.
    if rtol and (precise := reference()) is not None:
        close |= ours.isclose(precise.detach().to_dense().cpu().to(ours), rtol, atol)
    if close.all():
        return "agree with PyTorch in float64"
    assert rounds_terms, f"{ours[~close]} != {stock[~close]}"
    assert (ours - stock)[~close].abs().max() <= rtol * stock.abs().max(), "values differ"
    return "differ by the rounding of weighted terms"


def compare(ours, stock, reference, rounds_terms):
    """Returns the kind of agreement, or raises AssertionError."""
    if isinstance(stock, Exception) or isinstance(ours, Exception):
        if isinstance(stock, NotImplementedError) and not isinstance(ours, Exception):
            return "run only under the patch"
        assert type(ours) is type(stock), f"patched: {ours!r:.200}; stock: {stock!r:.200}"
        return "raise alike"
    verdicts = [
        compare_tensors(a, b, lambda i=i: reference(i), rounds_terms)
        for i, (a, b) in enumerate(zip(ours, stock, strict=True))
    ]
    return max(filter(None, verdicts), default="agree")


def cases_of(op, device):
    calls = [call_function]
    calls += [call_in_place] if op.inplace_variant else []
    calls += [call_with_out] if op.supports_out else []
    for dtype in sorted(op.supported_dtypes(device), key=str):
        grad = op.supports_autograd and dtype in op.supported_backward_dtypes(device)
        for sample in op.sample_inputs(device, dtype, requires_grad=grad):
            yield from ((call, sample, copy_of) for call in calls)
    if op.error_inputs_func is not None:
        # Not copied: many are about overlapping memory.
        yield from ((call_function, bad.sample_input, None) for bad in op.error_inputs(device))


def check(op, device):
    cases = list(cases_of(op, device))
    stock = [outcome(call, op, sample, convert) for call, sample, convert in cases]
    with torchops.patch(strict=True) as patch:
        ours = [outcome(call, op, sample, convert) for call, sample, convert in cases]
    runs_here = not all(isinstance(result, Exception) for result in stock)
    assert patch.served or not runs_here, f"{op.name} never reached torchops"

    verdicts = collections.Counter()
    for (call, sample, _), mine, theirs in zip(cases, ours, stock, strict=True):

        def reference(i, call=call, sample=sample):
            wide = outcome(call, op, sample, widened)
            return None if isinstance(wide, Exception) else wide[i]

        # A deliberate difference: docs/patching.md lists it.
        weights = sample.kwargs.get("per_sample_weights")
        rounds_terms = weights is not None and weights.dtype in HALVES
        try:
            verdicts[compare(mine, theirs, reference, rounds_terms)] += 1
        except AssertionError as error:
            verdicts["DIFFER"] += 1
            if verdicts["DIFFER"] <= 5:
                print(f"  {call.__name__}, {sample.summary():.400}\n    {error!s:.500}")
    return verdicts


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("names", nargs="*", help="default: every covered operator")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    total = collections.Counter()
    for op in op_db:
        if (
            op.name in (options.names or COVERED)
            and op.variant_test_name not in NOT_COVERED
            and op.supported_dtypes(options.device)
        ):
            verdicts = check(op, options.device)
            print(f"{op.full_name}: {dict(verdicts)}")
            total += verdicts
    print(f"total on {options.device}: {dict(total)}")
    raise SystemExit(bool(total["DIFFER"]))
