"""The launches that explain() reports are the kernels, fills and copies of a captured call."""

import ctypes

import pytest
import torch
from forcing import must_run
from reduce_reference import general_strategies
from scatter_reference import make_index, routes

import torchops
from torchops._routing import force_strategy

pytestmark = pytest.mark.cuda


def captured_launches(call):
    call()
    graph = torch.cuda.CUDAGraph(keep_graph=True)
    with torch.cuda.graph(graph):
        call()
    nodes = ctypes.c_size_t()
    status = ctypes.CDLL("libcuda.so.1").cuGraphGetNodes(
        ctypes.c_void_p(graph.raw_cuda_graph()), None, ctypes.byref(nodes)
    )
    assert status == 0
    return nodes.value


def check_launches(name, *arguments):
    plan = torchops.explain(name, *arguments)
    launches = captured_launches(lambda: getattr(torch.ops.detops, name)(*arguments))
    assert launches == plan.launches, (name, plan, [getattr(x, "shape", x) for x in arguments])


# Outer rows, updates in each, width, slots.
SCATTERS = [
    (1, 20, 1, 1),  # nothing to sort by, and no group can be long
    (1, 4_864, 2, 300),  # the most that CUB sorts in one launch, and one more
    (1, 4_865, 2, 300),
    (1, 300, 4, 100_000),  # sparse, so a new target is copied
    (1, 100_000, 1, 70_000),  # sorted scalars are reduced in runs
    (1, 400_000, 4, 300_000),  # offsets are found in two steps
    (1, 600_000, 32, 10),  # a further launch redoes long groups
    (5, 9_000, 1, 700),
]


@routes([torch.float32, torch.int32], ["sum", "set", "prod"], ["cuda"])
def test_scatters(device, strategy, dtype, reduce):
    for outer, length, width, slots in SCATTERS:
        src = torch.ones(outer, length, width, dtype=dtype, device=device)
        index = make_index((outer, length, 1), slots).to(device).expand_as(src)
        arguments = src.new_zeros(outer, slots, width), 1, index, src, reduce
        with force_strategy(strategy):
            check_launches("det_scatter", *arguments)
            check_launches("det_scatter_", *arguments)


@pytest.mark.parametrize("strategy", ["", "sorted"])
@pytest.mark.parametrize("length", [100, 20_000])
def test_takes(strategy, length):
    index = torch.randint(3_000, (length, 1), device="cuda").expand(-1, 8)
    with force_strategy(strategy):
        check_launches("_take", torch.ones(3_000, 8, device="cuda"), 0, index, "take")


# Outside a graph, the last block of a split does the merge if it is small. These merges are not,
# so a captured call has the launches of any other.
@pytest.mark.parametrize("strategy", sorted(general_strategies("cuda")))
@pytest.mark.parametrize("dtype", [torch.float32, torch.int64], ids=str)
def test_reductions(strategy, dtype):
    shape, dim = ((200_000, 256), 1) if strategy.endswith("rows") else ((256, 200_000), 0)
    x = torch.ones(shape, dtype=dtype, device="cuda")
    with must_run(f"{strategy}:1:64"):
        check_launches("reduce_axis", x, dim)


@pytest.mark.parametrize("factors", [100, 5_000_001])
def test_products(factors):
    check_launches("reduce_axis", torch.ones(factors, device="cuda"), 0, "prod")
