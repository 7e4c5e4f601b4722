"""The patch's mechanism: nesting, restoring, counting, and the modes that it must hold in."""

import sys
import threading
import warnings

import pytest
import torch
from exact import assert_same_bytes

import torchops

# Added in this order in float32, the 1 is lost.
CANCELLING = [1e8, 1.0, -1e8]


@pytest.fixture(autouse=True)
def no_patch_left():
    yield
    assert not torchops._patching._active


def scattered(src):
    index = torch.zeros(len(src), dtype=torch.long, device=src.device)
    return src.new_zeros(1).scatter_add(0, index, src)


def is_patched():
    return scattered(torch.tensor(CANCELLING)).item() == 1


def dispatcher_state():
    names = [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::")]
    return [torch._C._dispatch_dump(name) for name in sorted(names)]


def test_unpatch_restores_every_kernel_and_nothing_warns(capfd):
    before, finders = dispatcher_state(), list(sys.meta_path)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        torchops.patch(randperm=True)
        assert is_patched()
        assert dispatcher_state() != before
        torchops.unpatch()
    assert not is_patched()
    assert (dispatcher_state(), sys.meta_path) == (before, finders)
    assert capfd.readouterr() == ("", "")


def test_patches_nest():
    with torchops.patch():
        torchops.patch()
        torchops.unpatch()
        assert is_patched()
    assert not is_patched()
    torchops.unpatch()
    assert not is_patched()


def test_a_block_undoes_only_its_own_patch():
    with torchops.patch():
        with torchops.patch():
            torchops.unpatch()
        assert is_patched()
    with pytest.raises(KeyError), torchops.patch():
        raise KeyError
    assert not is_patched()


def test_counts_belong_to_the_patch(device):
    x = torch.ones(3, device=device)
    with torchops.patch() as outer:
        x.sum()
        with torchops.patch() as inner:
            x.sum(0)
            x.to_sparse().sum(0)
        scattered(x)
    x.sum()
    key = f"sum (Sparse{device.upper()} tensor)"
    assert (inner.passed, outer.passed) == ({key: 1}, {key: 1})
    assert outer.served["sum"] == inner.served["sum"] + 1
    assert (outer.served["scatter_add"], inner.served.get("scatter_add")) == (1, None)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("make", "call", "reason"),
    [
        (
            lambda: torch.quantize_per_tensor(torch.arange(4.0), 0.5, 0, torch.quint8),
            lambda x: x.max(0).indices,
            r"max \(QuantizedCPU tensor\)",
        ),
        (
            lambda: torch.eye(2).to_sparse(),
            lambda x: x.sum(0).to_dense(),
            r"sum \(SparseCPU tensor\)",
        ),
        (
            lambda: torch.ones(2).to(torch.float8_e4m3fn),
            lambda x: x.index_put((torch.tensor([1]),), torch.zeros(1).to(x)).float(),
            r"index_put \(Float8_e4m3fn\)",
        ),
    ],
)
def test_a_call_that_is_not_served_goes_to_pytorch_or_raises(make, call, reason):
    x = make()
    expected = call(x)
    with torchops.patch() as patch:
        assert_same_bytes(call(x), expected)
        assert sum(patch.passed.values()) == 1
        refusal = pytest.raises(RuntimeError, match=f"cannot serve {reason}")
        with torchops.patch(strict=True), torchops.patch(), refusal:
            call(x)
        assert_same_bytes(call(x), expected)


def test_meta_tensors_are_not_counted():
    with torchops.patch(strict=True) as patch:
        assert torch.empty(2, 3, device="meta").sum(0).shape == (3,)
    assert not patch.served


def test_randperm_is_replaced_only_on_request(device):
    def shuffle(randperm=torch.randperm):
        torch.manual_seed(5)
        return randperm(100, device=device)

    stock = shuffle()
    with torchops.patch():
        assert_same_bytes(shuffle(), stock)
        with torchops.patch(randperm=True):
            assert_same_bytes(shuffle(), shuffle(torchops.randperm))
            assert not shuffle().equal(stock)
        assert_same_bytes(shuffle(), stock)


def test_torch_scatter_alias(monkeypatch):
    monkeypatch.delitem(sys.modules, "torch_scatter", raising=False)
    with torchops.patch(torch_scatter=True):
        from torch_scatter import scatter_add

        assert scatter_add(torch.tensor(CANCELLING), torch.tensor([0, 0, 0])).item() == 1
    assert "torch_scatter" not in sys.modules

    monkeypatch.setitem(sys.modules, "torch_scatter", sys)
    with torchops.patch(torch_scatter=True):
        assert sys.modules["torch_scatter"] is torchops.torch_scatter
    assert sys.modules["torch_scatter"] is sys


def test_other_threads_are_patched():
    seen = []
    with torchops.patch():
        thread = threading.Thread(target=lambda: seen.append(is_patched()))
        thread.start()
        thread.join()
    assert seen == [True]


@pytest.mark.parametrize(
    "mode", [torch.inference_mode, torch.no_grad, lambda: torch.autocast("cpu", torch.bfloat16)]
)
def test_holds_in_mode(device, mode):
    src = torch.tensor(CANCELLING, device=device)
    with torchops.patch(strict=True), mode():
        assert scattered(src).item() == src.sum().item() == 1


@pytest.mark.cuda
def test_holds_under_cuda_autocast():
    src = torch.tensor([2.0**30, 1, -(2.0**30)], device="cuda", dtype=torch.bfloat16)
    with torchops.patch(strict=True), torch.autocast("cuda", torch.bfloat16):
        assert_same_bytes(src.sum(), torch.tensor(1.0))
        assert scattered(src).item() == 1


def test_deterministic_mode_allows_what_pytorch_refuses(device):
    src = torch.tensor(CANCELLING, device=device)
    index = torch.zeros(3, dtype=torch.long, device=device)
    torch.use_deterministic_algorithms(True)
    try:
        with torchops.patch(strict=True):
            assert scattered(src).item() == index.bincount(src).item() == 1
            assert src.new_zeros(1).put_(index, src, accumulate=True).item() == 1
            assert src.histc(1).item() == 3
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.filterwarnings("ignore")
def test_holds_under_torch_func(device):
    src = torch.tensor(CANCELLING, device=device)
    index = torch.zeros(3, dtype=torch.long, device=device)
    with torchops.patch(strict=True):
        assert torch.vmap(scattered)(torch.stack([src, 2 * src])).tolist() == [[1], [2]]
        assert torch.func.jvp(scattered, (src,), (src,))[1].item() == 1
        assert torch.func.grad(lambda x: x.gather(0, index) @ src)(src[:1]).item() == 1


def test_subclasses_keep_working(device):
    class Tagged(torch.Tensor):
        pass

    class Wrapper(torch.Tensor):
        def __new__(cls, inner):
            self = cls._make_wrapper_subclass(cls, inner.shape, device=inner.device)
            self.inner = inner
            return self

        @classmethod
        def __torch_dispatch__(cls, op, types, args, kwargs=None):
            return cls(op(args[0].inner, *args[1:], **(kwargs or {})))

    src = torch.tensor(CANCELLING, device=device)
    with torchops.patch(strict=True):
        tagged, wrapped = scattered(src.as_subclass(Tagged)), Wrapper(src).sum()
    assert (type(tagged), tagged.item()) == (Tagged, 1)
    assert (type(wrapped), wrapped.inner.item()) == (Wrapper, 1)


@pytest.mark.cuda
def test_a_cuda_graph_keeps_the_kernels_it_captured():
    src = torch.zeros(3, device="cuda")
    index, offsets = torch.zeros(3, dtype=torch.long, device="cuda"), torch.tensor([0]).cuda()
    rows = torch.arange(3, device="cuda")

    def work():
        masked = src.clone()
        masked[masked != 1] = 0
        return [
            scattered(src),
            src.sum(),
            src.new_zeros(1).index_put_((index,), src, accumulate=True),
            torch.nn.functional.embedding_bag(rows, src[:, None], offsets, mode="sum"),
            masked.max(0).values,
        ]

    graph = torch.cuda.CUDAGraph()
    with torchops.patch(strict=True):
        work()
        with torch.cuda.graph(graph):
            results = work()
    src.copy_(torch.tensor(CANCELLING))
    graph.replay()
    assert [result.item() for result in results] == [1] * 5
