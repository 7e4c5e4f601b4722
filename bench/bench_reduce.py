"""reduce_axis and argreduce beside PyTorch and, with --peers, CUB and torch.compile."""

import ctypes
import math
from typing import NamedTuple

import pytest
import torch
from checks import check_sums
from inputs import whole_range, wide_range, with_nans
from nvcc import load_cuda_source

import torchops

F16, BF16, F32, F64, I64 = torch.half, torch.bfloat16, torch.float, torch.double, torch.long
OTHER_SUMS, OTHER_ARGREDUCE = 0.9, 0.95


class Workload(NamedTuple):
    shape: tuple
    dim: int | tuple
    dtype: torch.dtype = F32
    required: float | None = None
    data: str = "normal"

    @property
    def name(self):
        dims = ",".join(map(str, self.dim)) if isinstance(self.dim, tuple) else self.dim
        name = f"{'x'.join(map(str, self.shape))}/{dims}-{str(self.dtype).removeprefix('torch.')}"
        return name if self.data == "normal" else f"{name}-{self.data}"

    def make(self, device, scaled):
        shape = list(self.shape)
        longest = shape.index(max(shape))
        shape[longest] = scaled(shape[longest])
        if self.dtype == I64:
            return torch.randint(1 << 40, shape, device=device)
        if self.data == "normal":
            return torch.randn(shape, device=device, dtype=self.dtype)
        column = torch.arange(1, shape[longest] + 1, device=device, dtype=F32) ** -2
        tall = column[:, None].expand(-1, min(shape)).to(self.dtype).contiguous()
        return tall.T if self.data == "transposed" else tall


TALL = (1_282_200, 128)
SUMS = [
    Workload(TALL, 0, F32, 1.65, "tall"),
    Workload(TALL[::-1], 1, F32, 1.65, "transposed"),
    Workload(TALL, 0, F16, 2.2, "tall"),
    Workload(TALL, 0, F64, 1.2),
    Workload(TALL, 1, F32, 1.15),
    Workload((50_000_000, 3), 1, F32, 1.8),
    Workload((256, 64, 56, 56), (0, 2, 3), F32, 1.15),
    Workload((1 << 28,), 0),
    Workload((1 << 28,), 0, BF16),
    Workload((50_000_000, 3), 0),
    Workload((3, 50_000_000), 0),
    Workload((3, 50_000_000), 1),
    Workload((16_384, 4096), 0, BF16),
    Workload((16_384, 4096), 1, BF16),
    Workload((10_007, 10_007), 0),
    Workload((10_007, 10_007), 1),
    Workload((256, 4097, 129), 1),
]
GRID = [(few, 10**power) for few in (1, 3, 10, 100) for power in range(3, 7)]
GRID_REQUIRED = {(10**6, 100): 2, (10**6, 10): 2.3}
ARGREDUCES = [
    *(Workload(s, 1, I64, GRID_REQUIRED.get(s)) for s in GRID + [s[::-1] for s in GRID]),
    Workload((5_000_000, 100), 1, F32, 3.5),
    Workload(TALL, 0, F32, 2.2),
    Workload((4096, 151_936), 1, BF16, 1.15),
    Workload((1, 151_936), 1, BF16),
    Workload((64, 151_936), 1, BF16),
    Workload((1 << 28,), 0),
    Workload((16, 21, 1024, 1024), 1),
]
# Between them, these take every CUDA strategy, and the exact redo in each of its forms.
HARD = [
    Workload(TALL, 0),
    Workload(TALL, 0, F64),
    Workload(TALL, 1),
    Workload(TALL, 1, F64),
    Workload((1 << 28,), 0),
    Workload((1 << 28,), 0, BF16),
    Workload((50_000_000, 3), 0),
    Workload((50_000_000, 3), 1),
    Workload((3, 50_000_000), 0),
    Workload((16_384, 4096), 1, BF16),
    Workload((10_007, 10_007), 0),
]


def over(workloads):
    return pytest.mark.parametrize("workload", workloads, ids=lambda workload: workload.name)


def required(workloads):
    return [workload for workload in workloads if workload.required]


def others(workloads):
    return [workload for workload in workloads if not workload.required]


def result_bytes(x, dim, bytes_each):
    dims = dim if isinstance(dim, tuple) else [dim]
    return x.numel() // math.prod(x.shape[d] for d in dims) * bytes_each


def compare_sums(compare, x, dim, reduce="sum", **options):
    return compare(
        lambda: torchops.reduce_axis(x, dim, reduce),
        check=lambda result: check_sums(result, x, dim, mean=reduce == "mean"),
        floor_bytes=x.nbytes + result_bytes(x, dim, x.itemsize),
        strategy=torchops.explain("reduce_axis", x, dim, reduce).strategy,
        **options,
    )


def compare_argreduce(compare, x, dim, **options):
    def check(result):
        assert all(map(torch.equal, result, x.min(dim)))

    return compare(
        lambda: torchops.argreduce(x, dim, "min"),
        check=check,
        default={"min": lambda: x.min(dim)},
        floor_bytes=x.nbytes + result_bytes(x, dim, x.itemsize + 8),
        strategy=torchops.explain("argreduce", x, dim, "min").strategy,
        **options,
    )


@over(required(SUMS) + others(SUMS))
def test_sum(compare, device, scaled, workload):
    x, dim = workload.make(device, scaled), workload.dim
    group, least = ("sum", workload.required) if workload.required else ("other_sums", OTHER_SUMS)
    compare_sums(compare, x, dim, default=lambda: x.sum(dim), required=least, group=group)


def test_sum_geometric_means(require_mean):
    require_mean("other_sums", count=len(others(SUMS)), at_least=1)
    require_mean("sum", "other_sums", count=len(SUMS), at_least_on_cpu=0.7)


@over(required(ARGREDUCES) + others(ARGREDUCES))
def test_argreduce(compare, device, scaled, workload):
    x, dim = workload.make(device, scaled), workload.dim
    compare_argreduce(
        compare,
        x,
        dim,
        peers={"torch.ops": lambda: torch.ops.detops.argreduce(x, dim, "min")},
        required=workload.required or OTHER_ARGREDUCE,
        group="argreduce" if workload.required else "other_argreduce",
    )


def test_argreduce_geometric_means(require_mean):
    require_mean("other_argreduce", count=len(others(ARGREDUCES)), at_least=1.3)
    require_mean("argreduce", "other_argreduce", count=len(ARGREDUCES), at_least_on_cpu=1)


@over(SUMS)
def test_mean(compare, device, scaled, workload):
    x, dim = workload.make(device, scaled), workload.dim
    peers = {"sum": lambda: torchops.reduce_axis(x, dim)}
    row = compare_sums(compare, x, dim, "mean", default=lambda: x.mean(dim), peers=peers)
    row.require("time over sum's", row.ours / row.peers["sum"], at_most=1.1)


@over(SUMS)
@pytest.mark.parametrize("reduce", ["amax", "any", "all"])
def test_amax_any_all(compare, device, scaled, workload, reduce):
    x, dim, stock = workload.make(device, scaled), workload.dim, getattr(torch, reduce)
    if reduce != "amax":  # Masks that leave some outputs true and some false.
        terms = x.numel() // result_bytes(x, dim, 1)
        rare = torch.rand_like(x, dtype=F32) < 0.7 / terms
        x = rare if reduce == "any" else ~rare

    def check(result):
        assert torch.equal(result, stock(x, dim))

    compare(
        lambda: torchops.reduce_axis(x, dim, reduce),
        check=check,
        default=lambda: stock(x, dim),
        floor_bytes=x.nbytes + result_bytes(x, dim, x.itemsize),
        required=1,
        required_on_cpu=None,
        strategy=torchops.explain("reduce_axis", x, dim, reduce).strategy,
    )


def cancelling(normal, dim):
    """Terms of every size, each with its negation, and one or two normal terms."""
    half = (normal.size(dim) - 1) // 2
    terms = whole_range(normal.narrow(dim, 0, half))
    return torch.cat([terms, normal.narrow(dim, half, normal.size(dim) - 2 * half), -terms], dim)


HARD_DATA = {
    "centred": (lambda normal, dim: normal - normal.mean(dim, keepdim=True), 1.5),
    "wide": (lambda normal, dim: wide_range(normal), 1.5),
    "cancelling": (cancelling, 10),
    "nan": (lambda normal, dim: with_nans(normal), 10),
}


@over(HARD)
@pytest.mark.parametrize("kind", HARD_DATA)
def test_hard_sums(compare, device, scaled, workload, kind):
    normal, dim = workload.make(device, scaled), workload.dim
    harden, limit = HARD_DATA[kind]
    peers = {"normal": lambda: torchops.reduce_axis(normal, dim)}
    row = compare_sums(compare, harden(normal, dim), dim, peers=peers)
    row.require("time over normal data's", row.ours / row.peers["normal"], at_most=limit, on=device)


@over([Workload(TALL, 0), Workload(TALL, 1), Workload((1 << 28,), 0)])
def test_reduction_growth(compare, device, scaled, workload):
    x, dim = workload.make(device, scaled), workload.dim
    tenth = x[: len(x) // 10]
    row = compare_sums(compare, x, dim, peers={"tenth": lambda: torchops.reduce_axis(tenth, dim)})
    row.require("time over a tenth's", row.ours / row.peers["tenth"], at_most=12, on=device)
    if device == "cuda":
        row.require("scratch", row.scratch["torchops"], at_most=12 * row.scratch["tenth"])


@pytest.fixture(scope="module")
def cub():
    """Maps "sum" or "argmin", a tensor and a dim to CUB's call, if it takes them."""
    library = load_cuda_source("cub_reduce.cu")
    scratch = torch.empty(1 << 24, dtype=torch.uint8, device="cuda")
    pointer, integer = ctypes.c_void_p, ctypes.c_int

    def calls(name, x, dim):
        function = getattr(library, f"{name}_{str(x.dtype).removeprefix('torch.')}", None)
        if function is None or dim != x.dim() - 1 or not x.is_contiguous():
            return {}
        function.argtypes = [pointer, pointer, integer, integer, pointer, ctypes.c_size_t, pointer]
        length = x.size(dim)
        rows = x.numel() // length
        context = scratch.data_ptr(), scratch.nbytes, torch.cuda.current_stream().cuda_stream

        def call():
            out = x.new_empty(rows, 1 if name == "sum" else 2)
            assert function(x.data_ptr(), out.data_ptr(), rows, length, *context) == 0
            return out

        expected = x.sum(dim) if name == "sum" else x.amin(dim)
        torch.testing.assert_close(call()[:, -1], expected.view(-1), rtol=1e-3, atol=0.1)
        return {"cub": call}

    return calls


def compiled(function, x, dim):
    torch.compiler.reset()
    call = torch.compile(lambda x: function(x, dim), dynamic=False)
    return {"compiled": lambda: call(x)}


@pytest.mark.peers
@pytest.mark.cuda
@over(SUMS)
def test_sum_peers(compare, device, scaled, cub, workload):
    x, dim = workload.make(device, scaled), workload.dim
    peers = cub("sum", x, dim) | compiled(torch.sum, x, dim)
    compare_sums(compare, x, dim, default=lambda: x.sum(dim), peers=peers)


@pytest.mark.peers
@pytest.mark.cuda
@over([workload for workload in ARGREDUCES if math.prod(workload.shape) >= 10**7])
def test_argreduce_peers(compare, device, scaled, cub, workload):
    x, dim = workload.make(device, scaled), workload.dim
    compare_argreduce(compare, x, dim, peers=cub("argmin", x, dim) | compiled(torch.min, x, dim))
