"""The hash, and what recording leaves as it was."""

import os
import weakref
from pathlib import Path

import pytest
import torch
from traces import calls_in, compare, record_text

import torchops
from torchops._recording import recorder, verdict


def hashes(tmp_path, *tensors):
    with torchops.record(tmp_path / "trace"):
        for tensor in tensors:
            tensor.clone()
    return [call.inputs[0].hash for call in calls_in(tmp_path / "trace")]


def reference_hash(tensor):
    """As docs/verify.md defines it."""
    data = tensor.cpu().resolve_conj().contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()
    width, total = min(tensor.element_size(), 4), 0
    for position in range(len(data) // width):
        key = (position * 0x9E3779B1 + 0x7F4A7C15) % 2**32
        key = (key ^ key >> 15) * 0x85EBCA6B % 2**32
        word = int.from_bytes(data[position * width : (position + 1) * width], "little")
        total = (total + word * (key ^ key >> 13 | 1)) % 2**64
    total = (total ^ total >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    total = (total ^ total >> 27) * 0x94D049BB133111EB % 2**64
    return f"{total ^ total >> 31:016x}"


@pytest.mark.parametrize(
    "dtype", [torch.uint8, torch.bfloat16, torch.float32, torch.int64, torch.complex128]
)
def test_the_hash_is_the_documented_one_in_every_layout(tmp_path, device, dtype):
    x = (torch.randn(2, 3, 9, 12, dtype=torch.complex128 if dtype.is_complex else None) * 50).to(
        dtype
    )
    x = x.to(device)
    tensors = [
        *(x, x.permute(3, 1, 0, 2), x[..., 1::2], x[1, :, 2:, :5], x[1, 1, 1, 1], x.conj()),
        x.contiguous(memory_format=torch.channels_last),
        x[0, 0, :, :1].expand(9, 17),
        x.view(2, 3, 3, 3, 2, 2, 3).permute(6, 5, 4, 3, 2, 1, 0),  # more dims than the kernels take
    ]
    assert hashes(tmp_path, *tensors) == [reference_hash(tensor) for tensor in tensors]


def test_large_tensors_hash_alike_on_every_device_and_in_every_layout(tmp_path, device):
    x = torch.randn(1031, 2053)  # several threads, and more than one round of a GPU's grid
    y = x.to(device)
    assert len({*hashes(tmp_path, x, y, y.t().contiguous().t(), y.repeat(1, 2)[:, :2053])}) == 1


def test_the_hash_sees_every_bit_and_every_position(tmp_path, device):
    x = torch.arange(1, 71, device=device)
    flipped = [x.clone() for _ in range(64)]
    for bit, tensor in enumerate(flipped):
        tensor[bit] ^= 1 << bit if bit < 63 else -(2**63)
    swapped = [x[[*range(i), i + 1, i, *range(i + 2, 70)]] for i in range(69)]
    zeros = torch.zeros(3, device=device)
    tensors = [x, x.flip(0), x.roll(1), *flipped, *swapped, zeros, -zeros]
    assert len({*hashes(tmp_path, *tensors)}) == len(tensors)


def test_a_call_with_more_tensors_than_a_batch_of_hashes(tmp_path, device):
    tensors = list(torch.randn(4200, 2).to(device))
    with torchops.record(tmp_path / "trace"):
        torch.cat(tensors)
    (call,) = calls_in(tmp_path / "trace")
    assert [value.hash for value in call.inputs] == [reference_hash(t) for t in tensors]


def train(device):
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, device=device)
    model = torch.nn.Sequential(layer, torch.nn.BatchNorm1d(5, device=device))
    optimizer = torch.optim.AdamW(model.parameters())
    x = torch.randn(3, 5, 8, device=device)
    for _ in range(2):
        with torch.autocast(device, torch.bfloat16):
            model(x).float().square().mean().backward()
        optimizer.step()
    with torch.inference_mode():
        results = [model.eval()(x), torch.eye(3, device=device).to_sparse_csr() @ x[:, 0]]
    results.append(torch.func.vmap(torch.func.grad(lambda row: row.sin().sum()))(x))
    return [*model.state_dict().values(), *results, torch.rand(2, device=device)]


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.unsanitized("initcheck", reason="it misses the writes of PyTorch's kernels here")
@pytest.mark.unsanitized("racecheck", reason="it crashes in PyTorch's bfloat16 transformer layer")
def test_recording_changes_no_result(tmp_path, device, capfd):
    expected = train(device)
    for name in "ab":
        with torchops.record(tmp_path / name):
            results = train(device)
        assert all(map(torch.equal, results, expected))
    agrees, report, _ = compare(tmp_path / "a", tmp_path / "b")
    assert agrees and "note" not in report, report
    assert "observer" not in capfd.readouterr().err  # where PyTorch logs an observer's errors


def test_replays_change_no_result_and_find_what_differs(tmp_path, device):
    x, index = torch.randn(20_000).to(device), torch.randint(3, [20_000]).to(device)
    target = torch.zeros(3, device=device)
    recorder.start(tmp_path / "trace", replays=True)
    try:
        total = torchops.index_add(target, 0, index, x * 0.1)
        target.add_(total)
        torch.rand(3, device=device)
        torch.zeros(3, device=device).index_add(0, index, x)
    finally:
        recorder.stop()
    assert torch.equal(target, total)
    result = verdict.against_cpu(tmp_path / "trace")
    text = " ".join(" ".join(result.lines).split())
    assert result.agrees == (device == "cpu")
    assert text.startswith("0 of 5" if device == "cpu" else "1 of 5"), text
    assert device == "cpu" or "1 of 1 index_add" in text
    assert text.endswith("Not judged: 1 rand (draws random numbers)")


@pytest.mark.unsanitized(reason="the sanitizer's own memory grows")
def test_the_recorder_keeps_no_tensor_and_its_memory_does_not_grow(tmp_path, device):
    def resident_after(calls):
        for _ in range(calls):
            x + 1
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    x = torch.ones(4, device=device)
    with torchops.record(tmp_path / "trace"):
        storage = weakref.ref((x + 1).untyped_storage())
        assert storage() is None
        early = resident_after(10_000)
        assert resident_after(50_000) - early < 2 << 20
    assert (tmp_path / "trace").stat().st_size > 8 << 20


def test_an_operator_that_raises_is_left_out(tmp_path):
    x = torch.ones(2)
    with torchops.record(tmp_path / "trace"):
        with pytest.raises(RuntimeError):
            x.add_(x[:1].expand(3))
        x.neg()
    assert [call.name for call in calls_in(tmp_path / "trace")] == ["neg"]


def test_recordings_do_not_nest_or_replace_other_files(tmp_path):
    (tmp_path / "train.py").write_text("print(1)")
    with (
        pytest.raises(FileExistsError, match="not a trace"),
        torchops.record(tmp_path / "train.py"),
    ):
        pass
    with torchops.record(tmp_path / "a"):
        with pytest.raises(RuntimeError, match="already"), torchops.record(tmp_path / "b"):
            pass
        torch.ones(1)
    assert len(calls_in(tmp_path / "a")) == 1


COMPILED = """
import torch
torch.manual_seed(0)
w = torch.ones(4, 4, device=DEVICE, requires_grad=True)
x = torch.arange(16.0, device=DEVICE).view(4, 4)
torch.manual_seed(SEED)
y = f(w, x)
y.backward(x)
w.grad.tolist()
"""


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_a_compiled_region_is_one_operator(tmp_path, device):
    # On the CPU only calls of libraries, since a generated kernel takes long to compile.
    @torch.compile(fullgraph=True, options={"fallback_random": device == "cpu"})
    def f(w, x):
        y = torch.rand_like(x) @ w
        return y if device == "cpu" else y.sin()

    for name, seed in {"compiles": 0, "cached": 0, "other": 1}.items():
        record_text(COMPILED, tmp_path / name, f=f, DEVICE=device, SEED=seed)
    regions = [call for call in calls_in(tmp_path / "compiles") if call.name == "compiled region"]
    assert [call.flags for call in regions] == ["", "b"]
    assert not {"sin", "mm", "matmul"} & {call.name for call in calls_in(tmp_path / "compiles")}
    agrees, report, _ = compare(tmp_path / "compiles", tmp_path / "cached")
    assert agrees, report
    _, report, rows = compare(tmp_path / "cached", tmp_path / "other")
    assert "not seeded" in rows["cause"] and rows["operator"].startswith("compiled region"), report
    assert regions[0].site == regions[1].site and regions[0].site.file == __file__


@pytest.mark.cuda
@pytest.mark.unsanitized("initcheck", reason="the recorder hashes the empty tensors of a capture")
def test_streams_graphs_and_copies_that_do_not_wait(tmp_path):
    text = """
import torch
x = torch.ones(1 << 22, device="cuda")
side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
side.wait_stream(torch.cuda.current_stream())
with torch.cuda.stream(side):
    y = x * 3
torch.cuda.current_stream().wait_stream(side)
with torch.cuda.graph(graph):
    z = y + 1
graph.replay()
torch.cuda.set_sync_debug_mode("error")
copy = (z * 2).to("cpu", non_blocking=True)
torch.cuda.set_sync_debug_mode("default")
torch.cuda.synchronize()
assert copy.min().item() == 8
"""
    for name in "ab":
        record_text(text, tmp_path / name)
    agrees, report, _ = compare(tmp_path / "a", tmp_path / "b")
    assert agrees, report
