import functools
import math
import os
import re
import socket
import subprocess
import sys
import warnings
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from exact import DATA_KINDS, FLOATS, assert_same_bytes, make_data
from exact_columns import column_sums
from ranks import LOOPBACK, Ranks
from torch.autograd import forward_ad
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

import torchops
from torchops import distributed

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
DATA = [
    *[(dtype, kind) for dtype in FLOATS for kind in DATA_KINDS],
    (torch.complex64, "special"),
    (torch.complex128, "wide"),
    *[(dtype, "normal") for dtype in (torch.bool, torch.uint8, torch.int16, torch.int64)],
]


@pytest.fixture
def three(processes):
    return Ranks(processes, "gloo", 3, "cpu")


def shards_of(ranks, dim, *tensors):
    cuts = ranks.cuts(tensors[0].size(dim))
    return zip(*([part.clone() for part in t.split(cuts, dim)] for t in tensors), strict=True)


def assert_all_equal(results, expected):
    for result in results:
        assert_same_bytes(result, expected)


def test_scatter_add(ranks):
    for (dtype, kind), dim in zip(DATA, [0, -1] * len(DATA), strict=False):
        target, src = make_data((6, 6), dtype, kind), make_data((14, 6), dtype, kind)
        index, src = torch.randint(6, (14, 6)).movedim(0, dim), src.movedim(0, dim)
        shards = [(target, dim, *shard) for shard in shards_of(ranks, dim, index, src)]
        expected = torchops.scatter_add(target, dim, index, src)
        assert_all_equal(ranks.run(distributed.scatter_add, shards), expected)


def test_self_keeps_its_bits_where_the_ranks_cancel(ranks):
    marked_nan = torch.tensor([0x7F800123], dtype=torch.int32).view(torch.float32)
    target = torch.cat([torch.tensor([-0.0, -0.0, 2.0**24]), marked_nan])
    index = torch.tensor([0, 2, 3])
    terms = [torch.tensor([1e30, 1, 5])] + [torch.zeros(3)] * (ranks.size - 1)
    undone = [torch.zeros(3)] * (ranks.size - 1) + [torch.tensor([-1e30, 1, -5])]
    shards = [
        (target, 0, index.repeat(2), torch.cat(pair)) for pair in zip(terms, undone, strict=True)
    ]
    expected = torch.cat([torch.tensor([-0.0, -0.0, 2.0**24 + 2]), marked_nan])
    assert_all_equal(ranks.run(distributed.scatter_add, shards), expected)


@pytest.mark.parametrize("reduce", ["sum", "mean"])
def test_reduce_axis(ranks, reduce):
    for dtype, kind in DATA if reduce == "sum" else DATA[:-4]:
        x = make_data((11, 12), dtype, kind)
        shards = [(shard, 0, reduce) for (shard,) in shards_of(ranks, 0, x)]
        exact = dtype.is_floating_point or dtype.is_complex
        expected = column_sums(x, 11 if reduce == "mean" else 1) if exact else x.sum(0)
        assert_all_equal(ranks.run(distributed.reduce_axis, shards), expected)


@pytest.mark.parametrize(("dim", "sharded"), [(-1, 2), ([2, 0], 2), ([], 0)])
@pytest.mark.parametrize("keepdim", [False, True])
def test_reduce_axis_over_other_dims(ranks, dim, sharded, keepdim):
    x = make_data((5, 2, 7), torch.float32, "cancelling")
    shards = [(shard, dim, "mean") for (shard,) in shards_of(ranks, sharded, x)]
    results = ranks.run(functools.partial(distributed.reduce_axis, keepdim=keepdim), shards)
    assert_all_equal(results, torchops.reduce_axis(x, dim, "mean", keepdim))


def test_nothing_on_any_rank(ranks):
    x = torch.empty(0, 2)
    for reduce in ("sum", "mean"):
        results = ranks.run(distributed.reduce_axis, [(x, 0, reduce)] * ranks.size)
        assert_all_equal(results, torchops.reduce_axis(x, 0, reduce))
    target = torch.tensor([[-0.0, 3.0]])
    shards = [(target, 0, x.long(), x)] * ranks.size
    assert_all_equal(ranks.run(distributed.scatter_add, shards), target)
    assert_all_equal(ranks.run(distributed.all_reduce, [(x,)] * ranks.size), x)
    with pytest.raises(IndexError, match="empty on every rank"):
        ranks.run(distributed.argreduce, [(x, 0)] * ranks.size)


@pytest.mark.parametrize(("reduce", "dim", "keepdim"), [("max", 0, False), ("min", -1, True)])
def test_argreduce(ranks, reduce, dim, keepdim):
    for dtype, kind in DATA:
        if dtype.is_complex or kind not in ("normal", "ties", "special"):
            continue
        x = make_data((9, 10), dtype, kind)
        shards = [(shard, dim, reduce) for (shard,) in shards_of(ranks, dim, x)]
        results = ranks.run(functools.partial(distributed.argreduce, keepdim=keepdim), shards)
        for part, expected in enumerate(torchops.argreduce(x, dim, reduce, keepdim)):
            assert_all_equal([result[part] for result in results], expected)


def test_all_reduce(ranks):
    for dtype, kind in DATA:
        x = make_data((ranks.size, 5, 12), dtype, kind).mT
        exact = dtype.is_floating_point or dtype.is_complex
        expected = column_sums(x) if exact else x.sum(0).to(dtype)
        assert_all_equal(ranks.run(distributed.all_reduce, [(own,) for own in x]), expected)


def reduced_with_warnings_as_errors(tensor, group):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        return distributed.all_reduce(tensor, group)


def test_all_reduce_calls_nothing_deprecated(three):
    results = three.run(reduced_with_warnings_as_errors, [(torch.ones(4),)] * 3)
    assert_all_equal(results, torch.full((4,), 3.0))


def reduced_in_place(tensor, group):
    distributed.all_reduce(tensor[::2], group)
    return tensor


def test_cancellation_and_infinities_across_ranks(three):
    x = torch.tensor(
        [[1e8, 1, -1e8], [3e38, 3e38, -3e38], [math.inf, 0, -math.inf], [1, 1, math.inf]]
    )
    expected = torch.tensor([1, 3e38, math.nan, math.inf]).repeat_interleave(2)
    expected[1::2] = 7
    shards = [(torch.stack([own, torch.full((4,), 7.0)], 1).flatten(),) for own in x.T]
    assert_all_equal(three.run(reduced_in_place, shards), expected)


def bytes_sent(function, *arguments, group):
    with (
        mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as reduced,
        mock.patch.object(dist, "all_gather", wraps=dist.all_gather) as gathered,
    ):
        function(*arguments, group=group)
    tensors = [call.args[0] for call in reduced.call_args_list]
    return sum(t.nbytes for t in tensors + [call.args[1] for call in gathered.call_args_list])


def test_sends_at_most_6_times_a_plain_all_reduce(ranks):
    plain = torch.zeros(1000)
    for call in [
        lambda x: (distributed.reduce_axis, x.view(-1, 1000), 0),
        lambda x: (distributed.scatter_add, plain, 0, torch.randint(1000, x.shape), x),
    ]:
        sent = ranks.run(bytes_sent, [call(torch.randn(200_000)) for _ in range(ranks.size)])
        assert plain.nbytes < min(sent) <= max(sent) <= 6 * plain.nbytes


def gradients(module, target, index, src, weights, group=None):
    options = {} if module == "local" else {"group": group}
    ops = torchops if module == "local" else distributed
    inputs = [target.requires_grad_(), src.requires_grad_()]
    results = [
        ops.scatter_add(target, 0, index, src, **options).mul_(weights),
        ops.reduce_axis(src, 0, "sum", **options) * weights,
        ops.reduce_axis(src, 0, "mean", **options) * weights[0],
    ]
    return [torch.autograd.grad(r.sum(), inputs, materialize_grads=True) for r in results]


def test_gradients(ranks):
    target, index, src = torch.randn(4, 3), torch.randint(4, (11, 3)), torch.randn(11, 3)
    weights = torch.randint(-50, 50, (4, 3)) / 4
    shards = [("sharded", target, *shard, weights) for shard in shards_of(ranks, 0, index, src)]
    results = ranks.run(gradients, shards)
    for op, (of_target, of_src) in enumerate(gradients("local", target, index, src, weights)):
        assert_all_equal([result[op][0] for result in results], of_target)
        assert_same_bytes(torch.cat([result[op][1] for result in results]), of_src)


def compiled_totals(x, group):
    def totals(x):
        target, index = x.new_zeros(1, 3), torch.zeros_like(x, dtype=torch.int64)
        scattered = distributed.scatter_add(target, 0, index, x * 2, group)[0]
        streamed = distributed.all_reduce(torchops.ExactSum(3).add(x).round(), group)
        return scattered + distributed.reduce_axis(x, 0, "sum", group) + streamed

    return torch.compile(totals, backend="eager")(x)


def test_inside_a_compiled_function(processes):
    x = torch.arange(15.0).view(5, 3)
    results = Ranks(processes, "gloo", 2, "cpu").run(compiled_totals, [(x[:2],), (x[2:],)])
    assert_all_equal(results, x.sum(0) * 4)


class Weights(torch.nn.Module):
    """The gradient of each parameter is its row of the input."""

    def __init__(self, like):
        super().__init__()
        self.rows = torch.nn.ParameterList(torch.zeros_like(row) for row in like)

    def forward(self, x):
        return (torch.stack(list(self.rows)) * x).sum()


def hooked_gradients(x, bucket_megabytes, reducer, group):
    with torch._dynamo.config.patch(optimize_ddp=reducer):
        model = torch.nn.parallel.DistributedDataParallel(
            Weights(x), process_group=group, bucket_cap_mb=bucket_megabytes
        )
    model.register_comm_hook(group, distributed.all_reduce_hook)
    for _ in range(2):  # DDP makes its buckets anew after the first step.
        model.zero_grad()
        model(x).backward()
    return torch.stack([row.grad for row in model.parameters()])


@pytest.mark.parametrize("kind", ["normal", "cancelling", "huge", "special"])
def test_ddp_hook_at_any_rank_order_and_bucket_size(ranks, kind):
    x = make_data((ranks.size, 3, 40), torch.float32, kind)
    for order, *options in ((x, 25, True), (x.flip(0), 1e-4, True), (x, 25, "python_reducer")):
        results = ranks.run(hooked_gradients, [(own, *options) for own in order])
        assert_all_equal(results, column_sums(x, ranks.size))


def hook_ahead_of_the_others(x, group):
    """The first rank's hooks must all return before any other rank has called its own."""
    buckets = [SimpleNamespace(buffer=row.clone) for row in x]
    distributed.all_reduce_hook(group, buckets[0]).wait()
    store, is_first = (group or dist.group.WORLD).get_group_store(), dist.get_rank(group) == 0
    key = f"started on {x.device.type}"
    if not is_first:
        store.wait([key])
    futures = [distributed.all_reduce_hook(group, bucket) for bucket in buckets]
    if is_first:
        store.set(key, "")
    dist.all_reduce(
        x.new_ones(5), group=group
    )  # A collective of the caller's own may come between.
    return torch.stack([future.wait() for future in futures])


def test_the_hook_waits_for_no_other_rank(ranks):
    x = make_data((ranks.size, 9, 7), torch.float32, "cancelling")
    results = ranks.run(hook_ahead_of_the_others, [(own,) for own in x])
    assert_all_equal(results, column_sums(x, ranks.size))


def hook_with_waiting_forbidden(x, group):
    bucket = SimpleNamespace(buffer=x.clone)
    distributed.all_reduce_hook(group, bucket).wait()
    torch.cuda.set_sync_debug_mode("error")
    try:
        return distributed.all_reduce_hook(group, bucket).wait()
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.cuda
def test_the_hook_does_not_wait_for_the_gpu(processes):
    x = torch.randn(1001)
    results = Ranks(processes, "nccl", 1, "cuda").run(hook_with_waiting_forbidden, [(x,)])
    assert_all_equal(results, x)


@pytest.mark.parametrize("length", [0, 1, 5, 12])
def test_all_reduce_of_fewer_elements_than_slices(ranks, length):
    x = make_data((ranks.size, length), torch.float16, "wide")
    results = ranks.run(distributed.all_reduce, [(own.clone(),) for own in x])
    assert_all_equal(results, torchops.reduce_axis(x, 0))


def sharded_gradients(x, group):
    mesh = DeviceMesh.from_group(group or dist.group.WORLD, x.device.type)
    model = fully_shard(Weights(x), mesh=mesh)
    model.set_custom_reduce_scatter(distributed.ReduceScatter())
    model(x).backward()
    return torch.stack([row.grad.to_local() for row in model.parameters()])


@pytest.mark.parametrize("size", [1, 2, 3, 4])
def test_fsdp_gradients_are_exact(processes, size):
    x = make_data((size, 3, 41), torch.float32, "cancelling")
    shards = Ranks(processes, "gloo", size, "cpu").run(sharded_gradients, [(own,) for own in x])
    assert_same_bytes(torch.cat(shards, 1), column_sums(x, size))


def scattered_sum(x, group):
    comm = distributed.ReduceScatter()
    out = comm.allocate([len(x) // dist.get_world_size(group)], dtype=x.dtype, device=x.device)
    comm(out, x, group, dist.ReduceOp.SUM)
    return out


def test_reduce_scatter(ranks):
    x = make_data((ranks.size, 24), torch.bfloat16, "cancelling")
    assert_same_bytes(torch.cat(ranks.run(scattered_sum, [(own,) for own in x])), column_sums(x))


def call_named(name, *arguments, group):
    return getattr(distributed, name)(*arguments, group=group)


X, INDEX = torch.ones(2, 3), torch.zeros(2, 3, dtype=torch.int64)
SCATTER = ("scatter_add", X, 0, INDEX, X)


@pytest.mark.parametrize(
    ("usual", "odd", "error", "message"),
    [
        (SCATTER, ("scatter_add", X, 0, INDEX + 2, X), IndexError, r"rank 1: .*index 2 at"),
        (SCATTER, ("scatter_add", INDEX, 0, INDEX - 1, INDEX), IndexError, "rank 1: .*index -1"),
        (SCATTER, ("scatter_add", X, 0, INDEX, X.double()), RuntimeError, "rank 1: .*float64"),
        (SCATTER, ("scatter_add", X, 1, INDEX, X), RuntimeError, "rank 1: .*dim 1"),
        (SCATTER, ("scatter_add", X[:1], 0, INDEX, X), RuntimeError, r"rank 1: .*\[1, 3\]"),
        (SCATTER, ("scatter_add", X, 0, INDEX[:, :2], X), RuntimeError, r"rank 1: .*\[\*, 2\]"),
        (SCATTER, ("all_reduce", X), RuntimeError, "rank 1: .*all_reduce"),
        (("all_reduce", X), ("all_reduce", X.T), RuntimeError, r"rank 1: .*\[3, 2\]"),
        (("all_reduce", X), ("all_reduce", X.half()), RuntimeError, "rank 1: .*float16"),
        (("all_reduce", X), ("all_reduce", X[:1].expand(2, 3)), RuntimeError, "expanded"),
        (("all_reduce", X), ("all_reduce", None), RuntimeError, "failed on rank 1"),
        (("reduce_axis", X, 0), ("reduce_axis", X.T, 0), RuntimeError, "disagree"),
        (("reduce_axis", X, 0), ("reduce_axis", X, 0, "mean"), RuntimeError, "rank 1: .*mean"),
        (("reduce_axis", X, 0), ("reduce_axis", X, 0, "prod"), ValueError, "'sum' or 'mean'"),
        (("argreduce", X, 0), ("argreduce", X, 2), IndexError, "rank 1: .*dim 2"),
        (("argreduce", X, 0), ("argreduce", X, 0, "min"), RuntimeError, "rank 1: .*min"),
    ],
)
def test_one_odd_rank_raises_on_all(three, usual, odd, error, message):
    for outcome in three.outcomes(call_named, [usual, odd, usual]):
        assert type(outcome) is error
        assert re.search(message, str(outcome)), outcome
    assert_all_equal(three.run(distributed.all_reduce, [(X,)] * 3), X * 3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int32], ids=str)
def test_a_bad_index_on_the_last_rank(ranks, dtype):
    indices = [INDEX] * (ranks.size - 1) + [INDEX + 2**32]
    shards = [(X.to(dtype), 0, index, X.to(dtype)) for index in indices]
    for outcome in ranks.outcomes(distributed.scatter_add, shards):
        assert isinstance(outcome, IndexError)
        assert f"failed on rank {ranks.size - 1}" in str(outcome)


def sum_with_a_tangent(x, group):
    with forward_ad.dual_level():
        return distributed.reduce_axis(forward_ad.make_dual(x, x), 0, group=group)


def all_reduce_of_sparse(x, group):
    return distributed.all_reduce(x.to_sparse(), group)


@pytest.mark.parametrize(
    ("function", "cause"), [(sum_with_a_tangent, "forward-mode"), (all_reduce_of_sparse, "sparse")]
)
def test_what_is_not_supported_is_named(three, function, cause):
    for outcome in three.outcomes(function, [(X,)] * 3):
        assert isinstance(outcome, NotImplementedError)
        assert cause in str(outcome)


def default_shard(group):
    return list(torchops.PermutationSampler(12, seed=3))


def test_the_sampler_finds_its_rank(processes):
    shards = Ranks(processes, "gloo", 4, "cpu").run(default_shard, [()] * 4)
    assert torch.tensor(shards).T.flatten().tolist() == list(torchops.Permutation(12, 3))


def torchrun_arguments(world_size, device):
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    method = "fork" if device == "cpu" else "spawn"  # torchrun has touched CUDA by then
    return [
        *[f"--nproc-per-node={world_size}", "--master-addr=127.0.0.1", f"--master-port={port}"],
        *[f"--start-method={method}", "--run-path", str(ROOT / "examples/kmeans_distributed.py")],
        *["--points=3001", "--steps=5", f"--device={device}"],
    ]


def test_kmeans_has_one_checksum(device):
    runs = [(1, "cpu"), (2, "cpu"), (4, "cpu")] if device == "cpu" else [(1, "cpu"), (1, "cuda")]
    # One process calls torchrun's main for each run and forks the ranks: PyTorch is imported once.
    program = (
        "import torchops, torch.distributed.run as torchrun\n"
        f"for arguments in {[torchrun_arguments(*run) for run in runs]}: torchrun.main(arguments)"
    )
    settings = {"PYTHONPATH": str(Path(torchops.__file__).parents[1]), "OMP_NUM_THREADS": "1"}
    finished = subprocess.run(
        [sys.executable, "-c", program],
        env=os.environ | LOOPBACK | settings,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert finished.returncode == 0, finished.stderr
    printed = re.findall(r"(\d) ranks: checksum (\w+)", finished.stdout)
    assert [int(world_size) for world_size, _ in printed] == [size for size, _ in runs]
    assert len({checksum for _, checksum in printed}) == 1
