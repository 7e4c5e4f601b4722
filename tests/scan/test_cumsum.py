"""cumsum: every prefix by bytes on every strategy, and how it fits into PyTorch."""

import contextlib
import functools
import itertools
import math
from fractions import Fraction

import pytest
import torch
from derivative_checks import check_derivatives, leaves
from exact import (
    COMPLEX,
    DATA_KINDS,
    FLOATS,
    INTEGERS,
    assert_same_bytes,
    make_data,
    round_once,
    tensor_of,
)
from forcing import must_run
from memory_use import peak_bytes, short_of_memory

import torchops

CUDA_STRATEGIES = ["", "rows", "columns", "split_rows", "split_columns"]
routes = pytest.mark.parametrize(
    ("device", "strategy"),
    [("cpu", ""), *(pytest.param("cuda", s, marks=pytest.mark.cuda) for s in CUDA_STRATEGIES)],
)


def exact_prefixes(terms, dtype):
    total, special = Fraction(0), 0.0
    for term in terms:
        if math.isfinite(term):
            total += Fraction(term)
        else:
            special += term
        yield special or round_once(total, dtype)


def reference(x, dim):
    if x.is_complex():
        return torch.view_as_complex(reference(torch.view_as_real(x), dim % x.dim()).contiguous())
    lines = x.movedim(dim, -1)
    rows = lines.reshape(-1, x.size(dim)).tolist()
    prefixes = tensor_of([list(exact_prefixes(row, x.dtype)) for row in rows], x.dtype)
    return prefixes.view(lines.shape).movedim(-1, dim)


@functools.cache
def case(shape, dim, dtype, kind):
    with torch.random.fork_rng([]):
        torch.manual_seed(len(kind))
        x = make_data(shape, dtype, kind)
    return x, reference(x, dim)


@pytest.mark.sanitize
@routes
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_every_prefix_is_exact(device, strategy, dtype):
    # Odd lengths leave the second line misaligned.
    for kind, (shape, dim) in itertools.product(DATA_KINDS, [((2, 1101), 1), ((67, 9), 0)]):
        x, expected = case(shape, dim, dtype, kind)
        splits_nothing = strategy == "split_rows" and dim == 0
        with contextlib.nullcontext() if splits_nothing else must_run(strategy):
            assert_same_bytes(torchops.cumsum(x.to(device), dim), expected)


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_in_place_without_a_copy(device, dtype):
    shapes = [((2, 1101), 1), ((67, 9), 0)]
    cases = [case(*shape, dtype, kind) for kind in DATA_KINDS for shape in shapes]
    cases.append(case((1, 9001), 1, dtype, "cancelling"))  # several chunks
    with torchops.patch(), short_of_memory("pieces"):
        for x, expected in cases:
            assert_same_bytes(x.to(device, copy=True).cumsum_(int(x.size(1) > 9)), expected)
        x = torch.ones(16, 512, dtype=dtype, device=device)
        assert peak_bytes(lambda: x.cumsum_(1), device) < x.nbytes / 2


@pytest.mark.parametrize("length", [1, 2, 8, 9, 17, 33, 129, 255, 256, 257, 6144, 6145])
def test_each_size_of_team(device, length):
    x, expected = case((3, length), 1, torch.float32, "wide" if length < 300 else "normal")
    assert_same_bytes(torchops.cumsum(x.to(device), -1), expected)


@routes
@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integers_wrap(device, strategy, dtype):
    x = make_data((3, 1203, 2), dtype)
    with must_run(strategy):
        for view in (x, x[..., 0].contiguous()):
            result = torchops.cumsum(view.to(device), 1, dtype=dtype)
            assert_same_bytes(result, view.cumsum(1, dtype=dtype))


@pytest.mark.parametrize("dtype", COMPLEX, ids=str)
def test_complex_numbers(device, dtype):
    for dim in (0, 1):
        x, expected = case((5, 70), dim, dtype, "cancelling")
        assert_same_bytes(torchops.cumsum(x.to(device), dim), expected)
        assert_same_bytes(
            torchops.cumsum(x.to(device).conj(), dim), reference(x.conj().resolve_conj(), dim)
        )


def test_any_layout(device):
    base = make_data((4, 6, 10, 5), torch.float32, "cancelling")
    views = [
        lambda x: x.permute(2, 0, 3, 1),
        lambda x: x[1:, ::2, 1:, :3],
        lambda x: x[:1, :, :1].expand(3, -1, 40, -1),
        lambda x: x.flatten()[3:],
    ]
    for view in views:
        for dim in range(view(base).dim()):
            result = torchops.cumsum(view(base.to(device)), dim)
            assert_same_bytes(result, reference(view(base), dim))
            assert result.is_contiguous()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_a_long_line_that_no_interval_proves(device, dtype):
    """Quadratic time would not finish. The huge and tiny terms cancel, and leave the count."""
    huge, tiny = torch.finfo(dtype).max / 4, torch.finfo(dtype).tiny
    period = torch.tensor([huge, tiny, 1, -tiny, -huge], dtype=dtype, device=device)
    repeats = 1_000_000 if device == "cuda" else 40_000
    result = torchops.cumsum(period.repeat(repeats), 0).view(repeats, 5)
    assert_same_bytes(result[:, 4], torch.arange(1, repeats + 1, dtype=dtype))
    assert (result[:, :4] == huge).all()


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("shape", "dim", "strategy"),
    [
        ((1 << 23,), 0, "split_rows"),
        ((4096, 500), 1, "rows"),
        ((9000, 64), 0, "split_columns"),
        ((9000, 7), 0, "split_rows"),
        ((190, 8), 0, "columns"),
        ((300, 70_000), 0, "columns"),
    ],
)
def test_large_scans_have_the_bits_of_the_cpu(shape, dim, strategy):
    x = torch.randn(shape) * 10 ** torch.empty(shape).uniform_(-6, 6)
    assert torchops.explain("cumsum", x.cuda(), dim).strategy == strategy
    assert_same_bytes(torchops.cumsum(x.cuda(), dim), torchops.cumsum(x, dim))


def test_types_and_shapes_are_those_of_pytorch(device):
    for shape, dtype in itertools.product([(), (0,), (3, 0), (2, 3)], [None, torch.float64]):
        for x in (torch.ones(shape, dtype=kind) for kind in (torch.bool, torch.int8, torch.cfloat)):
            if not (x.is_complex() and dtype):
                result = torchops.cumsum(x.to(device), 0, dtype=dtype)
                assert_same_bytes(result, x.cumsum(0, dtype=dtype))


def test_bad_arguments(device):
    x = torch.ones(3, device=device)
    with pytest.raises(IndexError, match="Dimension out of range"):
        torchops.cumsum(x, 1)
    for dtype in (torch.bool, torch.float8_e5m2):
        with pytest.raises(NotImplementedError, match=r"cumsum.*not implemented for dtype"):
            torchops.cumsum(x, 0, dtype=dtype)


@pytest.mark.parametrize(("dtype", "shape"), [(torch.float64, (3, 4)), (torch.complex128, ())])
def test_derivatives(device, dtype, shape):
    check_derivatives(lambda x: torchops.cumsum(x, -1), leaves(device, shape, dtype=dtype))


def test_the_gradient_is_exact(device):
    x = torch.zeros(3, device=device, requires_grad=True)
    torchops.cumsum(x, 0).backward(torch.tensor([1e30, 1.0, -1e30], device=device))
    assert x.grad[0] == 1


def test_vmap(device):
    x = torch.randn(3, 4, 5, device=device)
    batched = torch.vmap(lambda row: torchops.cumsum(row, 0), in_dims=1, out_dims=1)(x)
    assert_same_bytes(batched, torchops.cumsum(x, 0))
    assert_same_bytes(torch.vmap(lambda one: torchops.cumsum(one, 0))(x[0, 0]), x[0, 0])


@pytest.mark.slow
def test_opcheck_and_compiling(device):
    (x,) = leaves(device, (3, 4), dtype=torch.float32)
    torch.library.opcheck(torch.ops.detops.cumsum.default, (x, 1), {"dtype": torch.float64})
    compiled = torch.compile(lambda x: torchops.cumsum(x, 1), backend="aot_eager", fullgraph=True)
    assert_same_bytes(compiled(x), torchops.cumsum(x, 1))


@pytest.mark.cuda
def test_cuda_graph():
    x = torch.randn(100_000, device="cuda")
    torchops.cumsum(x, 0)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = torchops.cumsum(x, 0)
    x.normal_()
    graph.replay()
    assert_same_bytes(result, torchops.cumsum(x.cpu(), 0))


def test_the_patch_serves_every_form(device):
    x, expected = case((2, 4097), 1, torch.float16, "normal")
    x = x.to(device)
    counts = torch.arange(20_000, device=device)
    with torchops.patch(strict=True) as patch:
        assert_same_bytes(x.cumsum(1), expected)
        assert_same_bytes(x.clone().cumsum_(1), expected)
        for out in (x.new_empty(0), x.new_empty(4097, 2).T):
            assert torch.cumsum(x, 1, out=out) is out
            assert_same_bytes(out, expected)
        assert_same_bytes(counts.clone().cumsum_(0), counts * (counts + 1) // 2)
    assert patch.served["cumsum"] == 5


def test_a_strict_patch_passes_on_what_it_cannot_serve(device):
    x = torch.ones(3, device=device)
    with torchops.patch(strict=True) as patch, pytest.raises(NotImplementedError, match="Bool"):
        x.cumsum(0, dtype=torch.bool)
    assert patch.passed == {"cumsum (Bool)": 1}
