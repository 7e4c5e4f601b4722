import subprocess
import sys

import pytest
import torch
from rounding_edges import threads
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import torchops

# The longest permutation that each type holds, where a test can afford it.
LONGEST = {
    torch.int8: 128,
    torch.uint8: 256,
    torch.bfloat16: 257,
    torch.float16: 2049,
    torch.int16: 2**15,
    torch.uint16: 2**16,
    torch.float32: 2**24 + 1,
}
WIDE = [torch.int32, torch.uint32, torch.int64, torch.uint64, torch.float64]
BOTH_METHODS = [100, 5000]


def is_permutation(values):
    seen = torch.zeros(len(values), dtype=torch.bool, device=values.device)
    seen[values] = True
    return bool(seen.all()) and bool((values >= 0).all())


def seeded(n, seed, device, **options):
    generator = torch.Generator(device).manual_seed(seed)
    return torchops.randperm(n, generator=generator, device=device, **options)


@pytest.mark.parametrize(
    "n", [0, 1, 2, 3, 63, 64, 65, 1023, 1024, 1025, 2048, 2049, 16385, 99991, 2**19, 2**19 + 1]
)
def test_is_the_permutation_of_the_seed(n, device):
    values = seeded(n, 7, device)
    assert (values.dtype, values.shape, values.device.type) == (torch.int64, (n,), device)
    assert is_permutation(values)
    assert torch.equal(values.cpu(), torchops.Permutation(n, 7, "cpu")[:])


@pytest.mark.parametrize(("n", "strategy"), [(1024, "fisher_yates"), (1025, "feistel")])
def test_one_launch_and_no_scratch(n, strategy, device):
    generator = torch.Generator(device)
    state = generator.get_state()
    plan = torchops.explain("randperm", n, generator=generator, device=device)
    assert plan == (strategy, 1, 0)
    assert torch.equal(generator.get_state(), state)


@pytest.mark.parametrize("dtype", [*LONGEST, *WIDE], ids=str)
@pytest.mark.sanitize
def test_every_type_has_the_same_order(dtype, device):
    for n in (100, min(LONGEST.get(dtype, 70_000), 70_000)):
        values = seeded(n, 1, device, dtype=dtype)
        assert values.dtype == dtype
        assert torch.equal(values.cpu().long(), seeded(n, 1, "cpu"))


@pytest.mark.parametrize("dtype", LONGEST, ids=str)
def test_n_that_the_type_cannot_hold(dtype, device):
    assert torchops.explain("randperm", LONGEST[dtype], dtype=dtype, device=device).launches == 1
    with pytest.raises(RuntimeError, match=f"n cannot be greater than {LONGEST[dtype]} for"):
        torchops.randperm(LONGEST[dtype] + 1, dtype=dtype, device=device)


def test_bad_arguments(device):
    with pytest.raises(RuntimeError, match="n must be non-negative, got -1"):
        torchops.randperm(-1, device=device)
    with pytest.raises(RuntimeError, match="n cannot be greater than 2147483648 for dtype Int"):
        torchops.randperm(2**31 + 1, dtype=torch.int32, device=device)
    for n in (2.5, 2**64):
        with pytest.raises((RuntimeError, TypeError, ValueError)):
            torchops.randperm(n, device=device)
    with pytest.raises(RuntimeError, match="device string: nowhere"):
        torchops.randperm(2, device="nowhere")
    for dtype in (torch.bool, torch.complex64, torch.float8_e5m2):
        with pytest.raises(NotImplementedError, match="dtype"):
            torchops.randperm(2, dtype=dtype, device=device)


@pytest.mark.parametrize("n", BOTH_METHODS)
def test_follows_the_default_generator(n, device):
    runs = []
    for _ in range(2):
        torch.manual_seed(11)
        runs.append(torch.stack([torchops.randperm(n, device=device) for _ in range(3)]))
    assert torch.equal(*runs)
    assert len(runs[0].unique(dim=0)) == 3
    assert torch.equal(runs[0][0], seeded(n, 11, device))


@pytest.mark.parametrize("draws_before", [0, 1, 312, 624])  # 312 calls use up the CPU's buffer
def test_restoring_the_state_restores_the_sequence(draws_before, device):
    generator = torch.Generator(device).manual_seed(5)
    earlier = [
        torchops.randperm(20, generator=generator, device=device) for _ in range(draws_before)
    ]
    restored = torch.Generator(device)
    restored.set_state(generator.get_state())
    for _ in range(2):
        earlier.append(torchops.randperm(20, generator=generator, device=device))
        assert torch.equal(torchops.randperm(20, generator=restored, device=device), earlier[-1])
    assert len(torch.stack(earlier).unique(dim=0)) == len(earlier)


def test_shares_the_generator_with_pytorch(device):
    first_numbers = torch.rand(4, device=device)
    after_rand = torchops.randperm(50, device=device)
    torch.manual_seed(0)
    assert not torch.equal(torchops.randperm(50, device=device), after_rand)
    assert not torch.equal(torch.rand(4, device=device), first_numbers)


def test_an_explicit_generator_leaves_the_default_alone(device):
    seeded(50, 3, device)
    assert torch.equal(torchops.randperm(50, device=device), seeded(50, 0, device))


def test_all_64_bits_of_the_seed_count(device):
    seeds = [1, 2**32 + 1, 2**63 + 1, -1]
    values = torch.stack([seeded(50, seed, device) for seed in seeds])
    assert len(values.unique(dim=0)) == len(seeds)
    assert torch.equal(values, torch.stack([torchops.Permutation(50, s, device)[:] for s in seeds]))


def test_thread_count_does_not_matter():
    results = []
    for count in (1, 3):
        with threads(count):
            results.append(seeded(100_001, 2, "cpu"))
    assert torch.equal(*results)


def test_every_way_to_call_agrees(device):
    """The wrapper skips torch.ops for usual arguments."""
    expected = seeded(50, 0, device, dtype=torch.int32)
    for call in (
        lambda: torch.ops.detops.randperm(50, dtype=torch.int32, device=device),
        lambda: torchops.randperm(50, dtype=torch.int32, device=torch.device(device)),
        lambda: torchops.randperm(torch.tensor(50), dtype=torch.int32, device=device),
    ):
        torch.manual_seed(0)
        values = call()
        assert values.dtype == torch.int32
        assert torch.equal(values, expected)


def test_modes_see_the_call():
    seen = []

    def record(self, function, types, args=(), kwargs=None):
        seen.append(function)
        return function(*args, **(kwargs or {}))

    for base, hook in (
        (TorchFunctionMode, "__torch_function__"),
        (TorchDispatchMode, "__torch_dispatch__"),
    ):
        with type("Recording", (base,), {hook: record})():
            torchops.randperm(3, device="cpu")
        assert seen == [torch.ops.detops.randperm.default]
        seen.clear()


def test_default_device(device):
    with torch.device(device):
        assert torchops.randperm(3).device.type == device
    with torch.device("meta"):
        assert torchops.randperm(3).is_meta
        assert torchops.Permutation(9, 0)[2:5].is_meta


@pytest.mark.cuda
def test_a_cuda_generator_without_an_index():
    assert is_permutation(torchops.randperm(9, generator=torch.Generator("cuda"), device="cuda:0"))


@pytest.mark.cuda
@pytest.mark.parametrize(("source", "target"), [("cuda", "cpu"), ("cpu", "cuda")])
def test_a_generator_on_another_device(source, target):
    with pytest.raises(RuntimeError, match=f"generator is on {source}.* result is on {target}"):
        torchops.randperm(9, generator=torch.Generator(source), device=target)


@pytest.mark.cuda
@pytest.mark.slow
def test_a_seed_set_before_cuda_has_started():
    program = (
        "import torch, torchops; torch.manual_seed(9);"
        "values = torch.ops.detops.randperm(50, device='cuda').tolist();"
        "assert values == list(torchops.Permutation(50, 9))"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.cuda
@pytest.mark.parametrize("n", BOTH_METHODS)
def test_graph_replays_continue_the_eager_sequence(n):
    eager = torch.stack([torchops.randperm(n, device="cuda") for _ in range(6)])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        pair = [torchops.randperm(n, device="cuda") for _ in range(2)]
    torch.manual_seed(0)
    replayed = []
    for _ in range(3):
        graph.replay()
        replayed.append(torch.stack(pair))
    assert torch.equal(torch.cat(replayed), eager)
    assert len(eager.unique(dim=0)) == 6


@pytest.mark.cuda
@pytest.mark.large
def test_past_2_to_the_31():
    n = 2**31 + 5
    values = seeded(n, 4, "cuda", dtype=torch.uint32)
    seen = torch.zeros(n, dtype=torch.bool, device="cuda")
    for chunk in values.split(2**27):
        seen[chunk.long()] = True
    assert seen.all()
    assert torch.equal(values[-2000:].cpu().long(), torchops.Permutation(n, 4)[-2000:])


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.parametrize("training", [False, True])
def test_compile_keeps_two_calls_apart(backend, training, device):
    def shuffle_twice(x):
        return [x[torchops.randperm(x.size(0), device=x.device)] for _ in range(2)]

    torch.compiler.reset()
    compiled = torch.compile(shuffle_twice, backend=backend, fullgraph=True, dynamic=True)
    x = torch.arange(40.0, device=device, requires_grad=training)
    results = []
    for function in (shuffle_twice, compiled):
        torch.manual_seed(1)
        first, second = function(x)
        gradient = torch.autograd.grad(first * second, x, x.detach()) if training else ()
        results.append(torch.stack([first, second, *gradient]))
    assert not torch.equal(first, second)
    assert torch.equal(*results)


def test_compile_with_the_default_device_and_a_type():
    def draw():
        return torchops.randperm(30, dtype=torch.int16)

    values = torch.compile(draw, backend="aot_eager", fullgraph=True)()
    assert values.dtype == torch.int16
    assert torch.equal(values.long(), seeded(30, 0, "cpu"))
