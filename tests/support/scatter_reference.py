"""What a scatter must return, element by element in Python, and the inputs that tests share."""

import functools
import itertools
import math
import operator
from collections import defaultdict
from typing import NamedTuple

import pytest
import torch
from exact import BITS, bits_of, exact_sum, round_once, tensor_of, total, tree_product
from forcing import skip_unless_it_ran
from hypothesis import strategies as st

from torchops._routing import strategies

REDUCES = ["sum", "mean", "prod", "amax", "amin", "set"]
# The strategies that take an index, with what they serve. "auto" is the planner's own choice.
STRATEGIES = {
    device: {"auto": None}
    | {name: served for name, served in strategies("scatter", device).items() if "index" in served}
    for device in ("cpu", "cuda")
}


def has_reduce(dtype, reduce):
    return not (dtype.is_complex and reduce in ("amax", "amin"))


def need_of(dtype, reduce):
    """What a scatter that includes its target needs from a strategy."""
    if reduce == "set":
        return "set"
    if reduce in ("amax", "amin") or dtype == torch.bool:
        return "extreme"
    if reduce == "prod":
        return "product"
    if dtype.is_floating_point or dtype.is_complex:
        return "float_sum"
    return "plain_integer_sum" if reduce == "sum" and dtype.itemsize >= 4 else "integer_sum"


def name_of(dtype):
    return str(dtype).removeprefix("torch.")


def routes(dtypes=(torch.float32,), reduces=("sum",), devices=("cpu", "cuda")):
    """Parametrizes a test by device, strategy, dtype and reduce; the strategy changes fastest.

    The planner's own choice is the strategy "".
    """
    parametrize = pytest.mark.parametrize(
        ("device", "strategy", "dtype", "reduce"),
        [
            pytest.param(
                *(device, "" if name == "auto" else name, dtype, reduce),
                id=f"{device}-{name}-{name_of(dtype)}-{reduce}",
                marks=[pytest.mark.cuda] if device == "cuda" else [],
            )
            for device, dtype, reduce in itertools.product(devices, dtypes, reduces)
            for name, served in STRATEGIES[device].items()
            if has_reduce(dtype, reduce)
            and (name == "auto" or need_of(dtype, reduce) in served)
            and (name != "planes" or dtype.to_real() != torch.float64)
        ],
    )
    return lambda test: parametrize(skip_unless_it_ran(test))


def make_index(shape, slots, pattern="uniform"):
    if pattern == "equal":
        return torch.full(shape, slots // 2)
    if pattern == "skewed":  # the k-th most common slot has weight 1/k
        ranks = ((slots + 1.0) ** torch.rand(shape, dtype=torch.float64)).long() - 1
        return (ranks * 7919 + 1) % slots
    index = torch.randint(slots, shape)
    return index.flatten().sort().values.view(shape) if pattern == "sorted" else index


def wrapped(value, dtype):
    lowest = torch.iinfo(dtype).min
    return (value - lowest) % (1 << 8 * dtype.itemsize) + lowest


def reduce_numbers(terms, reduce, dtype):
    if dtype == torch.bool:
        return all(terms) if reduce in ("prod", "amin") else any(terms)
    if reduce in ("amax", "amin"):
        if any(term != term for term in terms):
            return math.nan
        extreme = max if reduce == "amax" else min
        return extreme(terms, key=lambda term: (term, math.copysign(1, term)))
    count = len(terms) if reduce == "mean" else 1
    if not dtype.is_floating_point:
        combine = operator.mul if reduce == "prod" else operator.add
        return functools.reduce(lambda a, b: wrapped(combine(a, b), dtype), terms) // count
    if reduce == "prod":
        return round_float(tree_product(terms), dtype)
    return exact_sum(terms, dtype, count)


def round_float(value, dtype):
    return round_once(total([value]), dtype) if math.isfinite(value) and value != 0 else value


def updates_by_element(shape, dim, index):
    """Maps each flat position of the target to the flat positions of its updates, in order."""
    strides = [math.prod(shape[d + 1 :]) for d in range(len(shape))]
    targets = index.long() * strides[dim]
    for d, size in enumerate(index.shape):
        if d != dim:
            targets = (
                targets + torch.arange(size).view(-1, *[1] * (len(shape) - d - 1)) * strides[d]
            )
    updates = defaultdict(list)
    for position, target in enumerate(targets.flatten().tolist()):
        updates[target].append(position)
    return updates


def reference_scatter(target, dim, index, src, reduce="sum", include_self=True):
    """The promised result of det_scatter, on the CPU."""
    shape, dtype = target.shape, target.dtype
    target, index, src = (
        torch.atleast_1d(tensor.detach().cpu().resolve_conj().resolve_neg())
        for tensor in (target, index, src)
    )
    result = target.clone(memory_format=torch.contiguous_format)
    if index.numel() == 0:
        return result.view(shape)
    dim %= target.dim()
    src = src[tuple(slice(size) for size in index.shape)].contiguous()
    if dtype.is_complex and reduce != "prod":
        real_target, real_src = torch.view_as_real(result), torch.view_as_real(src)
        pairs = index[..., None].expand(real_src.shape)
        parts = reference_scatter(real_target, dim, pairs, real_src, reduce, include_self)
        return torch.view_as_complex(parts).view(shape)

    updates = updates_by_element(target.shape, dim, index)
    if reduce == "set":
        winners = [positions[-1] for positions in updates.values()]
        bits_of(result.view(-1))[list(updates)] = bits_of(src.view(-1))[winners]
        return result.view(shape)

    old, terms = result.flatten().tolist(), src.flatten().tolist()
    changed = {}
    for element, positions in updates.items():
        own = [terms[position] for position in positions]
        if reduce == "sum" and include_self and dtype.is_floating_point and total(own) == 0:
            continue
        if include_self:
            own.insert(0, old[element])
        if dtype.is_complex:
            product = tree_product(own)
            changed[element] = [
                round_float(x, dtype.to_real()) for x in (product.real, product.imag)
            ]
        else:
            changed[element] = reduce_numbers(own, reduce, dtype)
    if changed:
        values = list(changed.values())
        if dtype.is_floating_point or dtype.is_complex:
            new_bits = bits_of(tensor_of(values, dtype.to_real()))
        else:
            new_bits = torch.tensor(values, dtype=dtype).view(BITS[dtype.itemsize])
        bits_of(result.view(-1))[list(changed)] = new_bits
    return result.view(shape)


class Layout(NamedTuple):
    order: list  # the dims, from the slowest in memory to the fastest
    kinds: list  # for each dim: "dense", "padded", "stepped" or "expanded"

    def apply(self, tensor):
        """A view with this layout; along an expanded dim it repeats the first value."""
        sizes, parts = [], []
        for size, kind in zip(tensor.shape, self.kinds, strict=True):
            sizes.append({"dense": size, "padded": size + 1, "stepped": 2 * size}.get(kind, 1))
            parts.append(
                {"padded": slice(1, None), "stepped": slice(0, None, 2)}.get(kind, slice(None))
            )
        memory = torch.empty_permuted(sizes, self.order, dtype=tensor.dtype, device=tensor.device)
        view = memory.zero_()[tuple(parts)]
        return view.copy_(tensor[tuple(map(slice, view.shape))]).expand(tensor.shape)


def layouts(rank, expands):
    """A hypothesis strategy; about the fraction `expands` of the dims have stride 0."""
    kinds = (
        ["dense"] * 8 + ["padded", "stepped"] + ["expanded"] * round(10 * expands / (1 - expands))
    )
    dims = list(range(rank))
    return st.builds(
        Layout,
        st.just(dims) | st.permutations(dims),
        st.lists(st.sampled_from(kinds), min_size=rank, max_size=rank),
    )
