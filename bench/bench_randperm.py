"""randperm against PyTorch's, and with --peers against thrust::shuffle."""

import ctypes

import pytest
import torch
from nvcc import load_cuda_source

import torchops

WORKLOADS = [
    pytest.param(n, dtype, required, marks=[pytest.mark.slow] if n > 10**8 else [])
    for sizes, dtypes, required in [
        ([1024], [torch.int64], 2.5),
        ([6144, 52_224, 195_584], [torch.int32, torch.int64], 6),
        ([10**6, 10**7, 10**8, 10**9], [torch.int64], 12),
    ]
    for n in sizes
    for dtype in dtypes
]


@pytest.fixture(scope="module")
def peers(pytestconfig, device):
    """Maps a size and a type to the rivals' calls."""
    if device == "cpu" or not pytestconfig.option.peers:
        return lambda n, dtype: {}
    shuffle = load_cuda_source("thrust_shuffle.cu").shuffle
    pointer, integer = ctypes.c_void_p, ctypes.c_int64
    shuffle.argtypes = [pointer, integer, integer, pointer, integer, pointer]
    scratch = torch.empty(1 << 29, dtype=torch.uint8, device=device)
    context = (scratch.nbytes, torch.cuda.current_stream().cuda_stream)

    def thrust(n, dtype):
        out = torch.empty(n, dtype=dtype, device=device)
        shuffle(out.data_ptr(), n, dtype.itemsize, scratch.data_ptr(), *context)
        return out

    def calls(n, dtype):
        check_permutation(thrust(n, dtype))
        return {"thrust": lambda: thrust(n, dtype)}

    return calls


def check_permutation(values):
    seen = torch.zeros(len(values), dtype=torch.bool, device=values.device)
    seen[values] = True
    assert seen.all() and values.min() == 0
    assert (values[1:] < values[:-1]).sum() > len(values) // 3


@pytest.mark.parametrize(("n", "dtype", "required"), WORKLOADS)
def test_randperm(compare, device, scaled, peers, n, dtype, required):
    required_on_cpu = 1 if n >= 10**6 else None
    n = scaled(n)
    options = {"dtype": dtype, "device": torch.device(device)}
    row = compare(
        lambda: torchops.randperm(n, **options),
        check=check_permutation,
        default=lambda: torch.randperm(n, **options),
        peers=peers(n, dtype),
        floor_bytes=n * dtype.itemsize,
        required=required,
        required_on_cpu=required_on_cpu,
        name=f"{n:,} {str(dtype).removeprefix('torch.')}",
        strategy=torchops.explain("randperm", n, **options).strategy,
    )
    row.require("scratch bytes", row.scratch["torchops"], at_most=0)
