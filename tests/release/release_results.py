"""Calls whose results are pinned. Add new cases; a change to an old one voids its pins.

No case goes through PyTorch arithmetic whose bits depend on the device or the version.
"""

import hashlib
from functools import partial

import torch
from release_inputs import ALL, COMPLEX, FLOATS, INTEGERS, ORDERED, Inputs

import torchops
from torchops import ExactSum, Grouping, Permutation, PermutationSampler, torch_scatter

CASES = {}
# Updates, slots and columns.
SCATTERS = [(40, 50, 1), (6000, 37, 1), (3000, 900, 3), (300, 20, 72)]
REDUCTIONS = [((50, 7), 1), ((9, 700), 1), ((700, 12), 0), ((40_000,), 0), ((6, 11, 13), 1)]
SCATTER_TYPES = {"sum": ALL, "mean": ALL, "prod": ALL, "amax": ORDERED, "amin": ORDERED, "set": ALL}
INEXACT = [*FLOATS, *COMPLEX]
REDUCE_TYPES = {
    **dict.fromkeys(["sum", "prod", "any", "all"], ALL),
    **dict.fromkeys(["amax", "amin"], ORDERED),
    "nansum": FLOATS,
    "mean": INEXACT,
}


def digest(results):
    """A hash of the types, shapes and bytes of tensors, and of the text of anything else."""
    state = hashlib.sha256()
    for result in results:
        if isinstance(result, torch.Tensor):
            state.update(f"{result.dtype}{list(result.shape)}".encode())
            flat = torch.empty(result.numel(), dtype=result.dtype).copy_(result.detach().flatten())
            state.update(bytes(flat.view(torch.uint8).tolist()))
        else:
            state.update(repr(result).encode())
    return state.hexdigest()[:16]


def run(name, device):
    function, dtype = CASES[name]
    return digest(function(Inputs(name, dtype, device)))


def _with_variant(function, variant, make):
    return function(make, variant)


def case(dtypes):
    """Register a case for each dtype, or for each in a dict of dtypes by a second argument."""

    def register(function):
        for variant, listed in dtypes.items() if isinstance(dtypes, dict) else [(None, dtypes)]:
            for dtype in listed:
                parts = (function.__name__, variant, str(dtype).removeprefix("torch."))
                bound = partial(_with_variant, function, variant) if variant else function
                CASES["-".join(filter(None, parts))] = (bound, dtype)
        return function

    return register


def _style(reduce):
    return "near_one" if reduce == "prod" else "wide"


def _gradient_style(reduce):
    return {"prod": "powers", "amax": "ties", "amin": "ties"}.get(reduce, "wide")


def _scatters(make, style="wide"):
    for count, slots, width in SCATTERS:
        target, src = (make.values(rows, width, style=style) for rows in (slots, count))
        yield target, make.index(slots, count), src


@case(ALL)
def scatter_add(make):
    for target, index, src in _scatters(make):
        yield torchops.scatter_add(target, 0, index[:, None].expand_as(src), src)
        full = make.index(len(target), *src.shape).int()
        yield torch.ops.detops.scatter_add_(target.t(), 1, full.t(), src.t())


@case(SCATTER_TYPES)
def det_scatter(make, reduce):
    for target, index, src in _scatters(make, _style(reduce)):
        rows = index[:, None].expand_as(src)
        yield torchops.det_scatter(target, 0, rows, src, reduce, include_self=False)
        yield torch.ops.detops.det_scatter_(target, 0, make.index(9, *src.shape), src, reduce)


@case(dict.fromkeys(SCATTER_TYPES, FLOATS))
def det_scatter_edges(make, reduce):
    target, src = make.values(400, style="edges"), make.values(1200, style="edges")
    index = make.index(400, 1200)
    for include_self in (False, True):
        yield torchops.det_scatter(target, 0, index, src, reduce, include_self=include_self)


@case(dict.fromkeys(SCATTER_TYPES, FLOATS))
def det_scatter_gradients(make, reduce):
    target, src = (make.leaf(rows, 5, style=_gradient_style(reduce)) for rows in (30, 90))
    index = make.index(30, 90, 5)
    for include_self in (False, True):
        result = torchops.det_scatter(target, 0, index, src, reduce, include_self=include_self)
        yield from make.gradients(result, target, src)


@case([*INEXACT, *INTEGERS])
def index_add(make):
    alpha = 0.3 - 1.7j if make.dtype.is_complex else 0.3 if make.dtype.is_floating_point else 3
    for target, index, src in _scatters(make):
        yield torchops.index_add(target, 0, index, src)
        yield torchops.index_add(target, 0, index, src, alpha=alpha)


@case(dict.fromkeys(["prod", "mean", "amax", "amin"], (*FLOATS, torch.int32)))
def index_reduce(make, reduce):
    for target, index, src in _scatters(make, _style(reduce)):
        yield torchops.index_reduce(target, 0, index, src, reduce)
        yield torchops.index_reduce(target.t(), 1, index, src.t(), reduce, include_self=False)


@case(ALL)
def index_put(make):
    target, values = make.values(7, 4, 9), make.values(500, 4)
    indices = [make.index(14, 500) - 7, None, make.index(9, 500)]
    for accumulate in (False, True):
        yield torchops.index_put(target, indices, values, accumulate)


@case(FLOATS)
def index_gradients(make):
    target, src, row, index = make.leaf(20, 6), make.leaf(300, 6), make.leaf(6), make.index(20, 300)
    yield from make.gradients(torchops.index_add(target, 0, index, src, alpha=2), target, src)
    yield from make.gradients(torchops.index_reduce(target, 0, index, src, "mean"), target, src)
    yield from make.gradients(torchops.index_put(target, [index], src), target, src)
    yield from make.gradients(torchops.index_put(target, [index], row, True), target, row)


@case(REDUCE_TYPES)
def reduce_axis(make, reduce):
    for shape, dim in REDUCTIONS:
        yield torchops.reduce_axis(make.values(*shape, style=_style(reduce)), dim, reduce)
    half_zeros = make.values(200, 2).masked_fill(make.index(2, 200, 2) == 0, 0)
    yield torchops.reduce_axis(half_zeros, 1, reduce)
    if reduce != "prod":
        yield torchops.reduce_axis(make.values(6, 11, 13), [0, 2], reduce, keepdim=True)
    if make.dtype in FLOATS:
        yield torchops.reduce_axis(make.values(400, 3, style="edges"), 1, reduce)


@case({"sum": FLOATS, "mean": FLOATS})
def reduce_axis_cast(make, reduce):
    for dtype in (torch.float32, torch.float64):
        yield torchops.reduce_axis(make.values(9, 700), 1, reduce, dtype=dtype)


@case(dict.fromkeys(["sum", "nansum", "mean", "prod", "amax", "amin"], FLOATS))
def reduce_axis_gradients(make, reduce):
    x = make.leaf(40, 7, style=_gradient_style(reduce))
    yield from make.gradients(torchops.reduce_axis(x, 1, reduce), x)


@case({"max": [*FLOATS, *INTEGERS], "min": [*FLOATS, *INTEGERS]})
def argreduce(make, reduce):
    for shape, dim in REDUCTIONS:
        for style in ("wide", "ties", "edges"):
            result = torchops.argreduce(make.values(*shape, style=style), dim, reduce)
            yield from (result.values, result.indices)
    if make.dtype in FLOATS:
        x = make.leaf(40, 7, style="ties")
        yield from make.gradients(torchops.argreduce(x, 1, reduce).values, x)


@case(SCATTER_TYPES)
def grouping(make, reduce):
    for target, index, src in _scatters(make, _style(reduce)):
        yield Grouping(index, len(target)).reduce(src, reduce)
        offsets = make.offsets(len(target), len(src))
        yield Grouping.from_offsets(offsets, len(src)).reduce(src, reduce)


@case(dict.fromkeys(["sum", "mean", "amax", "amin"], FLOATS))
def grouping_with_gather(make, reduce):
    targets, sources = Grouping(make.index(30, 400), 30), Grouping(make.index(50, 400), 50)
    x = make.leaf(50, 12, style=_gradient_style(reduce))
    for result in (sources.gather(x), targets.reduce(x, reduce, gather=sources)):
        yield from (result, *make.gradients(result, x))
    if reduce in ("sum", "mean"):
        weights = make.leaf(400, style="near_one")
        result = targets.reduce(x, reduce, gather=sources, weights=weights)
        yield from (result, *make.gradients(result, x, weights))


@case(INEXACT)
def exact_sum(make):
    total, other = (ExactSum((40, 3), make.dtype, make.device) for _ in range(2))
    total.add(make.values(60, 40, 3)).add(make.values(40, 9, 3), 1)
    other.scatter_add(0, make.index(40, 500, 3), make.values(500, 3))
    yield from (total.round(), total.merge(other).round(7))
    yield total.add(make.values(2, 40, 3, style="edges")).round()


@case([torch.int64, torch.int32, torch.float32])
def randperm(make):
    for n in (0, 1, 2, 10, 1024, 1025, 70_001):
        generator = torch.Generator(make.device).manual_seed(n + 5)
        yield torchops.randperm(n, generator=generator, dtype=make.dtype, device=make.device)
    torch.manual_seed(11)
    with torchops.patch(randperm=True):
        shuffled = torch.randperm(3000, dtype=make.dtype, device=make.device)
    yield shuffled


@case([torch.int64])
def permutation(make):
    for n in (7, 1024, 1025, 10**6 + 3, 2**32 + 1, 2**62):
        for seed in (0, 42, -1, 2**63 + 9):
            order = Permutation(n, seed, make.device)
            yield from (order[:200], order[-50::3], order[n // 2], order.inverse()[:200])
            yield order[make.index(min(n, 2**31), 4, 5)]


@case([torch.int64])
def sampler(make):
    for drop_last in (False, True):
        items = PermutationSampler(2003, 9, rank=2, world_size=3, drop_last=drop_last)
        yield list(items)
        items.set_epoch(4, start=100)
        yield list(items)


@case(dict.fromkeys(["sum", "mean", "min", "max"], (*FLOATS, torch.int64)))
def torch_scatter_calls(make, reduce):
    src, index, offsets = make.values(500, 6), make.index(40, 500), make.offsets(40, 500)
    for name, arguments in {
        f"scatter_{reduce}": (index, 0),
        f"segment_{reduce}_coo": (index.sort().values,),
        f"segment_{reduce}_csr": (offsets,),
    }.items():
        result = getattr(torch_scatter, name)(src, *arguments)
        yield from result if isinstance(result, tuple) else [result]


@case(FLOATS)
def torch_scatter_products_and_gathers(make):
    table, index = make.leaf(40, 6), make.index(40, 500).sort().values
    yield torch_scatter.scatter_mul(make.values(500, 6, style="near_one"), index, 0)
    offsets = make.offsets(40, 500)
    for rows in (torch_scatter.gather_coo(table, index), torch_scatter.gather_csr(table, offsets)):
        yield from (rows, *make.gradients(rows, table))


def _aten_scatters(make):
    target, src, index = make.values(30, 6), make.values(400, 6), make.index(30, 400)
    full = make.index(30, 400, 6)
    yield from (target.scatter(0, full, src), target.scatter_add(0, full, src))
    for reduce in ("sum", "mean", "amax", "amin"):
        yield target.scatter_reduce(0, full, src, reduce)
    yield target.scatter_reduce(0, full, make.values(400, 6, style="near_one"), "prod")
    yield from (target.index_add(0, index, src), target.index_copy(0, index, src))
    yield target.index_reduce(0, index, src, "mean", include_self=False)
    for accumulate in (False, True):
        yield from (target.index_put((index,), src, accumulate), target.put(full, src, accumulate))


def _aten_reductions(make):
    x = make.values(30, 700)
    yield from (x.sum(), x.sum(0), x.nansum(1), x.mean(), x.mean(1))
    x = make.values(30, 700, style="ties")
    yield from (x.argmax(), x.argmin(1), *x.max(0), *x.min(1))


def _aten_backward_passes(make):
    table, index = make.leaf(30, 6), make.index(30, 400)
    for rows in (
        table.gather(0, make.index(30, 400, 6)),
        table.index_select(0, index),
        table[index],
        table.take(index),
        table.repeat_interleave(make.index(9, 30), 0),
        torch.nn.functional.embedding(index, table, padding_idx=3),
        table + make.values(50, 30, 6),
    ):
        yield from make.gradients(rows, table)


def _aten_bags(make):
    table, weights = make.leaf(30, 6), make.leaf(400, style="near_one")
    arguments = (make.index(30, 400), table, make.offsets(20, 400)[:-1])
    for mode in ("sum", "mean", "max"):
        bags = torch.nn.functional.embedding_bag(*arguments, mode=mode)
        yield from (bags, *make.gradients(bags, table))
    bags = torch.nn.functional.embedding_bag(*arguments, mode="sum", per_sample_weights=weights)
    yield from (bags, *make.gradients(bags, table, weights))


def _aten_segments(make):
    x, offsets = make.values(400), make.offsets(20, 400)
    yield torch.bincount(make.index(30, 400), x)
    yield torch.histc(make.values(400, style="ties"), 16, -8, 8)
    for reduce in ("sum", "max"):
        yield torch.segment_reduce(x, reduce, offsets=offsets)


def _aten_sparse(make):
    places, values, dense = make.index(20, 2, 900), make.values(900), make.leaf(20, 6)
    matrix = torch.sparse_coo_tensor(places, values, (20, 20), check_invariants=True).coalesce()
    yield from (matrix.indices(), matrix.values())
    product = torch.sparse.mm(matrix, dense)
    yield from (product, *make.gradients(product, dense))
    rows = matrix.to_sparse_csr()
    yield from (rows @ make.values(20), torch.addmm(make.values(20, 6), rows, dense.detach()))


PATCHED = {
    "scatters": (_aten_scatters, FLOATS),
    "reductions": (_aten_reductions, FLOATS),
    "backward": (_aten_backward_passes, FLOATS),
    "bags": (_aten_bags, FLOATS),
    "segments": (_aten_segments, [torch.float32, torch.float64]),
    "sparse": (_aten_sparse, [torch.float32, torch.float64]),
}


@case({family: dtypes for family, (_, dtypes) in PATCHED.items()})
def patched(make, family):
    with torchops.patch(strict=True):
        return list(PATCHED[family][0](make))
