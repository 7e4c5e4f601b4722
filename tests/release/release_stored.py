"""Objects that users store: how each is made, and what is asked of it once it is loaded."""

import pickle

import torch
from release_inputs import Inputs

from torchops import ExactSum, Grouping, Permutation, PermutationSampler

SHAPE = (4, 3)
SUM_TYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "complex128": torch.complex128}


def _exact_sum(dtype):
    make = Inputs("stored sum", dtype, "cpu")
    terms = make.values(50, *SHAPE)
    terms[0, 0, 0], terms[1, 0, 1] = torch.inf, torch.nan
    return ExactSum(SHAPE, dtype).add(terms)


def objects():
    make = Inputs("stored", torch.float32, "cpu")
    sampler = PermutationSampler(2003, 9, rank=1, world_size=3, drop_last=True)
    sampler.set_epoch(4, start=100)
    return {
        **{f"exact_sum_{name}": _exact_sum(dtype) for name, dtype in SUM_TYPES.items()},
        **{f"state_dict_{name}": _exact_sum(each).state_dict() for name, each in SUM_TYPES.items()},
        "grouping_index": Grouping(make.index(12, 40), 13),
        "grouping_offsets": Grouping.from_offsets(make.offsets(13, 40), 40),
        "permutation": Permutation(10**12, 42),
        "permutation_inverse": Permutation(100, -7, "cpu").inverse(),
        "sampler": sampler,
    }


def save(value, path):
    if path.suffix == ".pt":
        torch.save(value, path)
    else:
        path.write_bytes(pickle.dumps(value))


def load(path):
    if path.suffix == ".pt":
        return torch.load(path, weights_only=path.stem.startswith("state_dict"))
    return pickle.loads(path.read_bytes())


def _use_sum(total):
    yield from (list(total.shape), total.round(), total.round(3))
    # Taking away the rounded sums leaves the low digits, which rounding alone would not show.
    rounded = total.round().cpu()
    yield total.add(torch.where(rounded.isfinite(), -rounded, 0).to(total.device)).round()
    more = Inputs("more terms", total.dtype, total.device).values(9, *SHAPE)
    yield total.merge(ExactSum(SHAPE, total.dtype, total.device).add(more)).round()


def _use_grouping(grouping):
    make = Inputs("rows", torch.float32, "cpu")
    src, table, weights = make.leaf(40, 5), make.leaf(13, 5), make.leaf(40)
    yield from (grouping.size, grouping.count, grouping.gather(table))
    for reduce in ("sum", "mean", "amax", "set"):
        result = grouping.reduce(src, reduce)
        yield from (result, *make.gradients(result, src))
    result = grouping.reduce(table, gather=grouping, weights=weights)
    yield from (result, *make.gradients(result, table, weights))


def use(name, value, device="cpu"):
    """Results that show whether `value` is whole. A state_dict is loaded onto `device`."""
    if name.startswith("state_dict"):
        total = ExactSum(SHAPE, SUM_TYPES[name.removeprefix("state_dict_")], device)
        total.load_state_dict(value)
        yield from _use_sum(total)
    elif name.startswith("exact_sum"):
        yield from _use_sum(value)
    elif name.startswith("grouping"):
        yield from _use_grouping(value)
    elif name.startswith("permutation"):
        yield from (len(value), value[:50], value[-1], value.inverse()[:50])
    else:
        yield from (len(value), list(value))
        value.set_epoch(5)
        yield list(value)
