"""The slow reference of the reductions, and the layouts and strategies that their tests cover."""

import math
from fractions import Fraction

import torch
from exact import assert_same_bytes, exact_sum, make_data, round_once, tensor_of, tree_product
from statistics_reference import STATISTICS, statistics_of

import torchops
from torchops._routing import force_strategy, strategies

SUMS = ["sum", "nansum", "mean"]
REDUCE_AXIS = [*SUMS, "prod", "amax", "amin", "any", "all"]
ARGREDUCE = ["max", "min"]
# Those that can be chosen among: a product has one strategy, which runs nothing else.
STRATEGIES = {
    device: [name for name in strategies("reduce", device) if name != "product_tree"]
    for device in ("cpu", "cuda")
}


def operator_of(reduce):
    return "argreduce" if reduce in ARGREDUCE else "reduce_axis"


def run(x, dim, reduce, **options):
    """The results as a tuple."""
    result = getattr(torchops, operator_of(reduce))(x, dim, reduce, **options)
    return tuple(result) if reduce in ARGREDUCE else (result,)


def strategy_of(x, dim, reduce="sum", **options):
    return torchops.explain(operator_of(reduce), x, dim, reduce, **options).strategy


def moved(x, device):
    """`x` on `device` with the same strides and the same offset in its storage."""
    storage = torch.empty(0, dtype=x.dtype).set_(x.untyped_storage())
    return storage.to(device).as_strided(x.shape, x.stride(), x.storage_offset())


def as_rows(x, dim):
    """Each output's terms as a row in logical order, and the shape of the outputs."""
    dims = [dim] if isinstance(dim, int) else dim or range(x.dim())
    dims = sorted(d % x.dim() for d in dims)
    kept = [d for d in range(x.dim()) if d not in dims]
    shape = [x.shape[d] for d in kept]
    return x.permute(*kept, *dims).reshape(math.prod(shape), -1), shape


def rounded(values, dtype):
    if dtype.is_complex:
        parts = [part for value in values for part in (value.real, value.imag)]
        return torch.view_as_complex(rounded(parts, dtype.to_real()).view(-1, 2))
    numbers = [round_once(Fraction(v), dtype) if v and math.isfinite(v) else v for v in values]
    return tensor_of(numbers, dtype)


def sums_of(rows, reduce):
    if reduce == "nansum":
        rows = rows.masked_fill(rows.isnan(), 0)
    if rows.is_complex():
        parts = [sums_of(part, reduce) for part in (rows.real, rows.imag)]
        return torch.view_as_complex(torch.stack(parts, 1))
    count = rows.shape[1] if reduce == "mean" else 1
    return tensor_of([exact_sum(row, rows.dtype, count) for row in rows.tolist()], rows.dtype)


def first_extreme(row, largest, signed_zeros):
    for position, value in enumerate(row):
        if value != value:
            return position
    keys = [(value, math.copysign(1, value)) for value in row] if signed_zeros else row
    return keys.index(max(keys) if largest else min(keys))


def extremes_of(rows, reduce):
    largest, alone = reduce.endswith("max"), reduce not in ARGREDUCE
    positions = torch.tensor([first_extreme(row, largest, alone) for row in rows.tolist()])
    values = torch.stack([row[i] for row, i in zip(rows, positions.tolist(), strict=True)])
    if not alone:
        return values, positions
    return (tensor_of(values.tolist(), rows.dtype) if rows.is_floating_point() else values,)


def reference(x, dim, reduce, dtype=None, correction=1):
    """The results of a reduction of a CPU tensor, as a tuple."""
    rows, shape = as_rows(x, dim)
    terms = rows if dtype is None else rows.to(dtype)
    if reduce in ("any", "all"):
        truth = getattr(rows != 0, reduce)(1)
        results = (truth.to(torch.uint8) if x.dtype == torch.uint8 else truth,)
    elif reduce in STATISTICS:
        results = (statistics_of(terms, reduce, correction),)
    elif reduce not in [*SUMS, "prod"]:
        results = extremes_of(rows, reduce)
    elif not (terms.is_floating_point() or terms.is_complex()):  # PyTorch is exact here
        wide = terms.long().prod(1) if reduce == "prod" else terms.long().sum(1)
        results = (wide.to(dtype or torch.int64),)
    elif reduce == "prod":
        results = (rounded([tree_product(row) for row in terms.tolist()], terms.dtype),)
    else:
        results = (sums_of(terms, reduce),)
    return tuple(result.reshape(shape) for result in results)


def general_strategies(device):
    """All but the one that takes only sums of a few aligned layers."""
    return set(STRATEGIES[device]) - {"layers"}


def check(x, dim, reduce, device, strategies=None, **options):
    """Compares the planner's choice and every forced strategy with the reference, by bytes.

    Returns the strategies that ran.
    """
    expected = reference(x, dim, reduce, **options)
    x = moved(x, device)
    ran = set()
    for forced in ["", *STRATEGIES[device]] if strategies is None else strategies:
        with force_strategy(forced):
            strategy = strategy_of(x, dim, reduce, **options)
            if strategy in ran and ":" not in forced:
                continue
            results = run(x, dim, reduce, **options)
        ran.add(strategy)
        try:
            for result, wanted in zip(results, expected, strict=True):
                assert_same_bytes(result, wanted)
        except AssertionError as error:
            call = f"{reduce} of {x.dtype} {tuple(x.shape)} {x.stride()} over {dim} {options}"
            raise AssertionError(f"{call} by {strategy} ({forced!r}): {error}") from None
    return ran


def unprovable(outputs, terms, dtype):
    """Rows of terms of every size that cancel, and one that is left."""
    half = make_data((outputs, (terms - 1) // 2), dtype, "wide")
    rest = make_data((outputs, terms - 2 * half.shape[1]), dtype, "normal")
    return torch.cat([half, rest, -half.flip(1)], 1)


# Each takes a function from a shape to data, and gives a tensor and the dims to reduce.
LAYOUTS = {
    "rows": lambda data: (data((5, 528)), 1),
    "odd rows": lambda data: (data((7, 301)), -1),
    "short rows": lambda data: (data((300, 3)), 1),
    "single terms": lambda data: (data((40, 1)), 1),
    "columns": lambda data: (data((150, 12)), 0),
    "wide columns": lambda data: (data((3, 144)), 0),
    "odd columns": lambda data: (data((290, 3)), 0),
    "transposed": lambda data: (data((90, 8)).T, 1),
    "middle": lambda data: (data((3, 41, 8)), 1),
    "odd middle": lambda data: (data((2, 19, 35)), 1),
    "misaligned": lambda data: (data((4 * 260 + 1,))[1:].view(4, 260), 1),
    "misaligned columns": lambda data: (data((4 * 65 + 1,))[1:].view(65, 4), 0),
    "padded rows": lambda data: (data((6, 80))[:, 3:70], 1),
    "stepped": lambda data: (data((8, 210))[::2, ::3], 1),
    "expanded outputs": lambda data: (data((1, 70)).expand(3, 70), 1),
    "expanded terms": lambda data: (data((1, 8)).expand(50, 8), 0),
    "channels-last": lambda data: (data((2, 3, 5, 12)).permute(0, 3, 1, 2), 1),
    "permuted outputs": lambda data: (data((9, 3, 4)).permute(2, 0, 1), 1),
    "vector": lambda data: (data((2500,)), 0),
}
MANY_DIMS_LAYOUTS = {
    "batch norm": lambda data: (data((5, 3, 8, 10)), [0, 2, 3]),
    "odd batch norm": lambda data: (data((40, 2, 3)), [2, 0]),
    "channels-last batch norm": lambda data: (data((3, 5, 6, 8)).permute(0, 3, 1, 2), [0, 2, 3]),
    "alternating": lambda data: (data((3, 2, 4, 3, 7, 4)), [0, 2, 4]),
    "everything": lambda data: (data((11, 13, 9)).permute(1, 2, 0), []),
    "everything, sliced": lambda data: (data((11, 50))[:, 1:], []),
    "nine kept axes": lambda data: (data((2,) * 10).permute(*range(9, -1, -1)), [4]),
}
