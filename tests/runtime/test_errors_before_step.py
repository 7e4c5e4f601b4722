"""A bad index on CUDA is raised, to the thread that passed it, before an optimizer acts on it."""

import contextlib
import copy
import functools
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from exact import assert_same_bytes
from torch.utils.checkpoint import checkpoint

import torchops
import torchops.torch_scatter as ts
from torchops import _C

ROWS, WIDTH = 6, 4
FAR = 2**30  # far enough for a stray access to end the context


def zeros(x):
    return x.new_zeros(ROWS, WIDTH)


def wide(index):
    return index[:, None].expand(-1, WIDTH)


def assigned(x, key, values):
    target = x * 2
    target[key] = values
    return target


def assigned_through_view(x, index):
    target = torch.cat([x, x])
    target[:ROWS][index] = x
    return target


def bags(x, index, **options):
    return F.embedding_bag(index, x, torch.arange(0, ROWS, 2, device=x.device), **options)


def offsets_of(index):
    """Valid for the good index, and with FAR in the middle for the bad one."""
    return torch.where(index < FAR, torch.arange(ROWS, device=index.device), index)


def coo(x, index):
    rows = torch.arange(ROWS, device=x.device)
    return torch.sparse_coo_tensor(
        torch.stack([rows, index]), x[:, 0], (ROWS, ROWS), check_invariants=False
    )


def csr(x, index):
    offsets = torch.arange(ROWS + 1, device=x.device)
    values = x[:, 0].detach().contiguous()
    return torch.sparse_csr_tensor(offsets, index, values, (ROWS, ROWS), check_invariants=False)


OURS = {
    "index_add": lambda x, i: torchops.index_add(zeros(x), 0, i, x),
    "index_reduce": lambda x, i: torchops.index_reduce(x, 0, i, x, "amax"),
    "index_put": lambda x, i: torchops.index_put(x, (i,), x),
    "scatter_mean": lambda x, i: ts.scatter_mean(x, i, 0, dim_size=ROWS),
    "scatter_max": lambda x, i: ts.scatter_max(x, i, 0, dim_size=ROWS)[0],
    "scatter_softmax": lambda x, i: ts.scatter_softmax(x, i, 0, dim_size=ROWS),
    "segment_csr": lambda x, i: ts.segment_csr(x, offsets_of(i)),
    "grouping": lambda x, i: torchops.Grouping(i, ROWS).reduce(x, "amax"),
}
PATCHED = {
    "index_add": lambda x, i: zeros(x).index_add(0, i, x),
    "index_add_columns": lambda x, i: zeros(x).T.index_add(1, i.int(), x.T, alpha=2),
    "index_add_scalar": lambda x, i: x[0, 0].index_add(0, i[2] // FAR * FAR, x[1, 1]),
    "index_copy": lambda x, i: x.index_copy(0, i, x * 2),
    "index_reduce": lambda x, i: x.index_reduce(0, i, x * 2, "mean", include_self=False),
    "scatter": lambda x, i: x.scatter(0, wide(i), x * 2),
    "scatter_add_": lambda x, i: zeros(x).scatter_add_(0, wide(i), x),
    "scatter_amax": lambda x, i: x.scatter_reduce(0, wide(i).contiguous(), x * 2, "amax"),
    "scatter_prod": lambda x, i: x.scatter_reduce(0, wide(i), x * 2, "prod"),
    "assignment": lambda x, i: assigned(x, i, x),
    "assignment_negative": lambda x, i: assigned(x, (-i, i % WIDTH), x[:, 0]),
    "assignment_cpu_index": lambda x, i: assigned(x, (i.cpu(), slice(1, 3)), x[:, :2]),
    "assignment_in_view": assigned_through_view,
    "put": lambda x, i: x.put(i, x[:, 0]),
    "bag_sum": lambda x, i: bags(x, i, mode="sum", per_sample_weights=x[:, 0]),
    "bag_mean": lambda x, i: bags(x, i, mode="mean", padding_idx=1),
    "bag_max": lambda x, i: bags(x, i, mode="max"),
    "bag_sparse": lambda x, i: bags(x, i, mode="mean", sparse=True).sum() + x.sum(),
    "bag_offsets": lambda x, i: F.embedding_bag(i % ROWS, x, offsets_of(i), sparse=True) + x,
    "segment_offsets": lambda x, i: torch.segment_reduce(x, "sum", offsets=offsets_of(i)),
    "segment_lengths": lambda x, i: torch.segment_reduce(
        x, "max", lengths=1 + i // FAR * FAR, unsafe=True
    ),
    "sparse_coo": lambda x, i: torch.sparse.mm(coo(x, i), x),
    "sparse_csr": lambda x, i: torch.sparse.mm(csr(x, i), x),
    "checkpoint": lambda x, i: checkpoint(PATCHED["index_add"], x, i, use_reentrant=False),
}
CASES = [
    *(pytest.param(f, False, id=f"torchops.{name}") for name, f in OURS.items()),
    *(pytest.param(f, True, id=name) for name, f in PATCHED.items()),
]


def patched_if(wanted):
    return torchops.patch(strict=True) if wanted else contextlib.nullcontext()


def indices():
    return torch.tensor([[3, 1, 0, 5, 2, 4], [3, 1, FAR, 5, 2, 4]], device="cuda")


def delay_gpu():
    """Lets the host run ahead, as it does in a real step, so that no call sees a fault by luck."""
    torch.cuda._sleep(100_000_000)


class Training:
    def __init__(self, function, make_optimizer=torch.optim.Adam):
        self.function = function
        self.weight = torch.rand(ROWS, WIDTH, device="cuda").add_(1).requires_grad_()
        self.optimizer = make_optimizer([self.weight])
        self.good, self.bad = indices()

    def backward(self, index):
        self.optimizer.zero_grad()
        delay_gpu()
        loss = self.function(self.weight, index).square().sum()
        loss.backward()
        return loss

    def step(self, index):
        self.backward(index)
        self.optimizer.step()

    def check(self, step):
        """`step` works on a good index, harms nothing on a bad one, and then works again."""
        step(self.good)
        before = self.weight.detach().clone()
        state = copy.deepcopy(self.optimizer.state[self.weight])
        with pytest.raises(IndexError, match="out of range"):
            step(self.bad)
        assert_same_bytes(self.weight.detach(), before.cpu())
        torch.testing.assert_close(self.optimizer.state[self.weight], state, rtol=0, atol=0)
        step(self.good)
        assert self.weight.isfinite().all()


@pytest.mark.cuda
@pytest.mark.parametrize(("function", "patched"), CASES)
def test_a_step_changes_nothing_after_a_bad_index(function, patched):
    training = Training(function)
    with patched_if(patched):
        training.check(training.step)


@pytest.mark.cuda
@pytest.mark.parametrize("name", PATCHED)
def test_guarded_backward_passes_give_the_gradients_of_pytorch(name):
    def gradient():
        x = torch.arange(1.0, 1 + ROWS * WIDTH, device="cuda").view(ROWS, WIDTH).requires_grad_()
        return torch.autograd.grad(PATCHED[name](x, indices()[0]).square().sum(), x)[0].cpu()

    with torchops.patch(strict=True):
        guarded = gradient()
        _C.guard_backward_lookups(False)
        assert_same_bytes(guarded, gradient())


OPTIMIZERS = {
    "sgd": functools.partial(torch.optim.SGD, lr=1e-3, momentum=0.9),
    "foreach": functools.partial(torch.optim.AdamW, foreach=True),
    "fused": functools.partial(torch.optim.AdamW, fused=True),
    "capturable": functools.partial(torch.optim.Adam, capturable=True),
    "lbfgs": functools.partial(torch.optim.LBFGS, lr=1e-2, max_iter=2),
}


@pytest.mark.cuda
@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("by_keyword", [False, True])
def test_a_step_with_a_closure_changes_nothing(name, by_keyword):
    training = Training(PATCHED["scatter_add_"], OPTIMIZERS[name])

    def step(index):
        closure = functools.partial(training.backward, index)
        training.optimizer.step(closure=closure) if by_keyword else training.optimizer.step(closure)

    with torchops.patch():
        training.check(step)


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["foreach", "fused"])
def test_a_grad_scaler_keeps_its_scale(name):
    training, scaler = Training(OURS["index_add"], OPTIMIZERS[name]), torch.amp.GradScaler()

    def step(index):
        training.optimizer.zero_grad()
        delay_gpu()
        scaler.scale(training.function(training.weight, index).sum()).backward()
        scaler.step(training.optimizer)
        scaler.update()

    training.check(step)
    assert scaler.get_scale() == 2**16
    assert training.weight.grad.eq(1).all()


@pytest.mark.cuda
@pytest.mark.slow
def test_lightning_stops_before_the_bad_step():
    lightning = pytest.importorskip("lightning")

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(ROWS, WIDTH))

        def training_step(self, index):
            self.before = self.weight.detach().clone()
            delay_gpu()
            return PATCHED["index_add"](self.weight, index).square().sum()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    model = Model()
    trainer = lightning.Trainer(accelerator="cuda", devices=1, max_epochs=1, barebones=True)
    with torchops.patch(), pytest.raises(IndexError):
        trainer.fit(model, torch.utils.data.DataLoader(indices().cpu(), batch_size=None))
    assert trainer.global_step == 1
    assert_same_bytes(model.weight.detach(), model.before.cpu())


class ScatterInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, index):
        ctx.index = index
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return OURS["index_add"](grad, ctx.index), None


def scatter_in_hook(x, index):
    result = x * 2
    result.register_hook(lambda grad: OURS["index_add"](grad, index))
    return result


def scatter_in_nested_backward(x, index):
    return checkpoint(ScatterInBackward.apply, x, index, use_reentrant=True)


def scatter_on_side_stream(x, index, stream=functools.cache(lambda: torch.cuda.Stream())):  # noqa: B008
    stream().wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream()):
        delay_gpu()
        OURS["index_add"](x.detach(), index)
    return OURS["index_add"](x, index % ROWS)


LATE_SCATTERS = [ScatterInBackward.apply, scatter_in_hook, scatter_in_nested_backward]


@pytest.mark.cuda
@pytest.mark.parametrize("function", [*LATE_SCATTERS, scatter_on_side_stream])
def test_a_step_waits_for_an_index_that_the_main_forward_pass_did_not_check(function):
    training = Training(function)
    training.check(training.step)


@pytest.mark.cuda
@pytest.mark.unsanitized(reason="the host must run ahead of the GPU")
def test_a_step_does_not_wait_for_the_backward_pass():
    def slow_in_backward(x, index):
        result = PATCHED["index_add"](F.embedding(index, x), index) * 2
        result.register_hook(lambda _: torch.cuda._sleep(1_000_000_000))
        return result

    training = Training(slow_in_backward)
    with torchops.patch():
        for _ in range(2):  # The first step of a process may wait, as loading a kernel does.
            torch.cuda.synchronize()
            training.step(training.good)
    assert not torch.cuda.current_stream().query()


@pytest.mark.cuda
@pytest.mark.parametrize("function", [OURS["index_add"], *LATE_SCATTERS])
@pytest.mark.unsanitized(reason="the host must run ahead of the GPU")
def test_a_fault_belongs_to_the_thread_that_made_the_call(function):
    training = Training(function)
    with ThreadPoolExecutor(1) as other:
        # Only a nested pass needs its caller to be known from an earlier call or step.
        first = training.step if function is scatter_in_nested_backward else training.backward
        other.submit(first, training.good).result()
        torch.cuda.synchronize()
        other.submit(training.backward, training.bad).result()
        torch.cuda.synchronize()
        training.step(training.good)
        torchops.raise_pending_errors()
        with pytest.raises(IndexError, match=f"index {FAR} "):
            other.submit(torchops.raise_pending_errors).result()


@pytest.mark.cuda
def test_the_first_step_of_a_new_thread_sees_a_fault_in_a_nested_backward_pass():
    training = Training(scatter_in_nested_backward)
    with ThreadPoolExecutor(1) as other, pytest.raises(IndexError, match=f"index {FAR} "):
        other.submit(training.step, training.bad).result()


@pytest.mark.cuda
@pytest.mark.slow
def test_a_compiled_step_changes_nothing():
    training = Training(OURS["index_add"])
    training.optimizer.step = torch.compile(training.optimizer.step, backend="eager")
    training.check(training.step)


@pytest.mark.cuda
def test_the_fault_of_a_thread_that_has_ended_is_not_lost():
    x, (good, bad) = torch.ones(ROWS, WIDTH, device="cuda"), indices()
    for index in [bad, *[good] * 80]:  # enough threads for their inboxes to be reused
        thread = threading.Thread(target=OURS["index_add"], args=(x, index))
        thread.start()
        thread.join()
    time.sleep(0.01)
    with pytest.raises(IndexError, match=f"index {FAR} "):
        torchops.raise_pending_errors()


@pytest.mark.cuda
def test_a_whole_step_can_be_captured_and_its_fault_is_raised_after_the_replay():
    training = Training(PATCHED["index_add"], OPTIMIZERS["capturable"])
    index, graph, stream = training.good.clone(), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torchops.patch(), torch.cuda.stream(stream):
        training.step(index)
        training.optimizer.zero_grad()  # Without the allocator's cache, a capture may not free it.
        with torch.cuda.graph(graph, stream=stream):
            training.step(index)
    graph.replay()
    torchops.raise_pending_errors()
    index.copy_(training.bad)
    graph.replay()
    with pytest.raises(IndexError, match=f"index {FAR} "):
        torchops.raise_pending_errors()


def three_scatters(x, index):
    return sum(PATCHED[name](x, index) for name in ("index_add", "scatter", "assignment"))


@pytest.mark.cuda
@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_compiled_model_changes_nothing(dynamic):
    with torchops.patch():
        training = Training(torch.compile(three_scatters, fullgraph=True, dynamic=dynamic))
        training.check(training.step)


@pytest.mark.parametrize("dynamic", [False, True])
def test_only_lookups_that_repeat_a_scatters_check_are_clamped(monkeypatch, dynamic):
    from torch.fx.experimental.proxy_tensor import make_fx

    from torchops._patching.inductor import reused_indices

    def lookups(x, index, other):
        earlier = x[index]
        sums = x.scatter_add(0, wide(index), x)
        return earlier, sums[index], sums.gather(0, wide(index)), sums[1:][index], sums[other]

    monkeypatch.setattr(reused_indices, "_DEFERRED_DEVICES", ("cpu",))
    arguments = torch.randn(ROWS, WIDTH), torch.tensor([3, 1, 0, 4, 2, 4]), torch.tensor([-1, 2])
    module = make_fx(lookups, tracing_mode="symbolic" if dynamic else "fake")(*arguments)
    aten = torch.ops.aten
    reused_indices.mark_joint_graph(module.graph, lambda n: n.target is aten.scatter_add.default)
    reused_indices.clamp_marked(module.graph)
    module.recompile()
    clamped = [
        any(each.target is aten.clamp_max.default for each in result.all_input_nodes)
        for result in module.graph.output_node().args[0]
    ]
    assert clamped == [False, True, True, False, False]
    torch.testing.assert_close(module(*arguments), lookups(*arguments), rtol=0, atol=0)


@pytest.fixture
def faults(monkeypatch):
    """Stands in for the GPU: each error in the list is raised by one check."""
    pending = []

    def raise_before_step():
        if pending:
            raise pending.pop()

    monkeypatch.setattr(_C, "raise_before_step", raise_before_step)
    return pending


class Descent(torch.optim.Optimizer):
    def __init__(self, weight):
        super().__init__([weight], {})

    def step(self, model=None, closure=None):
        self.model = model
        loss = closure and closure()
        self.param_groups[0]["params"][0].sub_(1)
        return loss


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("make", [torch.optim.Adam, torch.optim.LBFGS, torch.optim.SGD])
def test_a_step_checks_first_and_after_its_closure(faults, make, compiled):
    weight = torch.ones(2, requires_grad=True)
    optimizer = make([weight])
    step = torch.compile(optimizer.step, backend="eager") if compiled else optimizer.step

    @torch.compiler.disable
    def closure():
        weight.grad = torch.ones(2)
        faults.append(IndexError("in the closure"))
        return torch.ones(())

    faults.append(IndexError("earlier"))
    for message in ("earlier", "in the closure"):
        with pytest.raises(IndexError, match=message):
            step(closure)
    with pytest.raises(IndexError, match="in the closure"):
        step(closure=closure)
    assert weight.tolist() == [1, 1]


def test_other_arguments_of_a_step_are_left_alone():
    optimizer, model = Descent(torch.ones(2)), torch.nn.Identity()
    assert optimizer.step(model, lambda: 7) == 7
    assert optimizer.model is model


def test_a_step_still_compiles_as_one_graph():
    weight = torch.ones(2)
    torch.compile(Descent(weight).step, backend="eager", fullgraph=True)()
    assert weight.tolist() == [0, 0]
