"""scatter_add beside rivals that compile first: Inductor, XLA in both modes, wide atomics."""

import ctypes
import functools
import math
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from checks import check_scatter
from inputs import GRID, SCATTERS, expanded
from nvcc import load_cuda_source

pytestmark = pytest.mark.peers

XLA_MODES = {
    "jax": {},
    "jax-deterministic": {
        "xla_gpu_deterministic_ops": True,
        # Without it, a deterministic scatter is a loop over the updates.
        "xla_gpu_enable_scatter_determinism_expander": True,
    },
}


def compare_with_peers(compare, target, rows, src, peers):
    index = expanded(rows, src)
    expected = target.double().index_add(0, rows, src.double())
    for name, peer in peers.items():  # A peer that computed something else would be no peer.
        error = (torch.from_dlpack(peer()) - expected).norm() / expected.norm()
        assert error < 0.1, f"{name} is wrong"
    compare(
        lambda: torch.ops.detops.scatter_add(target, 0, index, src),
        check=lambda result: check_scatter(result, target, 0, index, src),
        default=lambda: target.scatter_add(0, index, src),
        peers=peers,
        required_on_cpu=None,
    )


@functools.cache
def compiled_scatter(dynamic):
    def scatter(target, rows, src):
        return target.scatter_add(0, expanded(rows, src), src)

    return torch.compile(scatter, dynamic=dynamic, fullgraph=True)


@pytest.mark.parametrize("name", SCATTERS)
def test_compiled(compare, device, scaled, name):
    torch.compiler.reset()  # or the limit on recompiling would be reached
    inputs = SCATTERS[name].scaled(scaled).make(device)
    peer = functools.partial(compiled_scatter(dynamic=False), *inputs)
    compare_with_peers(compare, *inputs, {"compiled": peer})


@pytest.mark.parametrize("cell", GRID)
def test_compiled_grid(compare, device, cell):
    inputs = GRID[cell].make(device)
    peer = functools.partial(compiled_scatter(dynamic=True), *inputs)
    compare_with_peers(compare, *inputs, {"compiled": peer})


WIDE_ROWS = [name for name, workload in SCATTERS.items() if math.prod(workload.tail) >= 32]
ATOMIC_TYPES = [torch.float32, torch.bfloat16, torch.float64]  # as wide_atomics.cu numbers them


@pytest.mark.cuda
@pytest.mark.parametrize("name", WIDE_ROWS)
def test_wide_atomics(compare, name):
    """Stands in for PyTorch 2.13 and later, where an older one is installed."""
    if torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("needs sm_90")
    library = load_cuda_source("wide_atomics.cu")
    target, rows, src = SCATTERS[name].make("cuda")
    stream = torch.cuda.current_stream().cuda_stream
    rest = src.nbytes, src[0].nbytes, ATOMIC_TYPES.index(src.dtype), stream

    def add_with(kind):
        function = getattr(library, f"{kind}_atomics")
        pointer, size = ctypes.c_void_p, ctypes.c_int64
        function.argtypes = [pointer, pointer, pointer, size, size, ctypes.c_int, pointer]

        def call():
            out = target.clone()
            assert function(out.data_ptr(), rows.data_ptr(), src.data_ptr(), *rest) == 0
            return out

        return call

    kinds = ["bulk"] if src.dtype == torch.float64 else ["vector", "bulk"]
    compare_with_peers(
        compare, target, rows, src, {f"{kind}-atomics": add_with(kind) for kind in kinds}
    )


@pytest.fixture(scope="module")
def jax():
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    if jax.default_backend() != "gpu":
        pytest.skip("this JAX has no GPU")
    return jax


@pytest.fixture(scope="module")
def xla_scatters(jax):
    """Futures of the grid's executables. They are compiled side by side, before any timing."""

    def compile_cell(cell, options):
        shape = jax.ShapeDtypeStruct
        lowered = jax.jit(lambda target, index, src: target.at[index].add(src)).lower(
            shape((cell.slots,), "float32"),
            shape((cell.updates,), "int32"),
            shape((cell.updates,), "float32"),
        )
        return lowered.compile(options)

    with ThreadPoolExecutor() as pool:
        return {
            (name, mode): pool.submit(compile_cell, cell, options)
            for name, cell in GRID.items()
            for mode, options in XLA_MODES.items()
        }


@pytest.mark.cuda
@pytest.mark.parametrize("cell", GRID)
def test_jax_grid(compare, jax, xla_scatters, cell):
    target, index, src = GRID[cell].make("cuda")
    # JAX gets its usual int32 index, which is half the bytes of ours.
    arrays = [jax.numpy.asarray(tensor.cpu().numpy()) for tensor in (target, index.int(), src)]
    peers = {
        mode: functools.partial(xla_scatters[cell, mode].result(), *arrays) for mode in XLA_MODES
    }
    compare_with_peers(compare, target, index, src, peers)
