"""Checks for results too large for the tests' reference. They use nothing of torchops.

A sample of the outputs is compared by bytes with exact arithmetic. Every output is compared with
a float64 computation, within that computation's error bound.
"""

import random
from fractions import Fraction

import torch
from exact import assert_same_bytes, format_of, round_once, tensor_of

SAMPLES = 8
LOWEST_EXPONENT = -1073  # of frexp
EXPONENTS = 2098
HALF_BITS = 27


def exact_total(terms):
    """The exact sum of a tensor: a Fraction, or a float if it is NaN or infinite.

    The halves of the significands are added as integers, apart for each exponent.
    """
    terms = terms.flatten().double()
    special = terms[~terms.isfinite()]
    if len(special):
        return special.sum().item()
    fractions, exponents = torch.frexp(terms)
    whole = (fractions * 2.0**53).long()
    halves = torch.stack([whole >> HALF_BITS, whole & ((1 << HALF_BITS) - 1)], 1)
    lanes = 256 if len(terms) > 100_000 and terms.is_cuda else 1  # spreads the atomics
    lane = torch.arange(len(terms), device=terms.device) % lanes
    bins = halves.new_zeros(lanes * EXPONENTS, 2)
    bins.index_add_(0, lane * EXPONENTS + (exponents - LOWEST_EXPONENT), halves)
    totals = enumerate(bins.view(lanes, EXPONENTS, 2).sum(0).tolist())
    units = sum(((high << HALF_BITS) + low) << k for k, (high, low) in totals if high or low)
    return Fraction(units, 1 << (53 - LOWEST_EXPONENT))


def check_exact(actual, terms, count=1):
    """`actual`, a 0-d tensor, is the exact sum of `terms` over `count`, rounded once."""
    total = exact_total(terms)
    value = total if isinstance(total, float) else round_once(total / count, actual.dtype)
    assert_same_bytes(actual.reshape(1), tensor_of([value], actual.dtype))


def check_near(result, estimate, magnitude, terms):
    """`result` may be the rounding of a sum that float64 gave as `estimate`.

    `magnitude` is the sum of the terms' absolute values and `terms` bounds their number. Added in
    any order, float64 errs by less than terms × 2^-52 × magnitude.
    """
    precision, quantum, _ = format_of(result.dtype)
    bound = estimate.abs() * 2.0**-precision + magnitude * (terms * 2.0**-52) + 2.0**quantum
    near = ((result - estimate).abs() <= bound) & estimate.isfinite()
    near |= (result == estimate.to(result.dtype)) | (result.isnan() & estimate.isnan())
    if result.dtype == torch.float64:
        near |= magnitude.isinf()  # the estimate may have overflowed on the way
    assert near.all(), f"{(~near).sum()} outputs are far from the float64 result"


def sample_positions(shape):
    """The first and last positions and some seeded others."""
    draw = random.Random(0).randrange
    inner = [tuple(draw(size) for size in shape) for _ in range(SAMPLES - 2)]
    return list(dict.fromkeys([(0,) * len(shape), tuple(size - 1 for size in shape), *inner]))


def check_sums(result, source, dim, *, mean=False):
    """`result` is the sum, or the mean, of the floats `source` over `dim`, without keepdim."""
    dims = sorted(d % source.dim() for d in ([dim] if isinstance(dim, int) else dim))
    terms = source.numel() // result.numel()
    count = terms if mean else 1
    estimate = source.sum(dims, dtype=torch.float64) / count
    assert result.shape == estimate.shape
    check_near(result, estimate, source.abs().sum(dims, dtype=torch.float64) / count, terms)
    kept_first = source.movedim(dims, list(range(-len(dims), 0)))
    for position in sample_positions(result.shape):
        check_exact(result[position], kept_first[position], count)


def check_scatter(result, target, dim, index, src, reduce="sum"):
    """`result` is `target.scatter_reduce(dim, index, src, reduce)`, with sums and means exact."""
    assert (result.shape, result.dtype) == (target.shape, target.dtype)
    if reduce in ("amax", "amin") or not result.is_floating_point():  # PyTorch is exact here
        assert torch.equal(result, target.scatter_reduce(dim, index, src, reduce))
        return
    wide_target, wide_src = target.to(torch.float64, copy=True), src.to(torch.float64, copy=True)
    estimate = wide_target.scatter_reduce(dim, index, wide_src, reduce)
    magnitude = wide_target.abs_().scatter_reduce_(dim, index, wide_src.abs_(), reduce)
    del wide_src
    check_near(result, estimate, magnitude, index.size(dim) + 1)

    # Sampling updates rather than slots favours the long sums.
    result, target, index, src = (t.movedim(dim, -1) for t in (result, target, index, src))
    for *line, update in sample_positions(index.shape):
        slots, slot = index[tuple(line)], index[(*line, update)].item()
        terms = torch.cat([target[(*line, slot)].reshape(1), src[tuple(line)][slots == slot]])
        check_exact(result[(*line, slot)], terms, len(terms) if reduce == "mean" else 1)
