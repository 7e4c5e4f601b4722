"""Each cause is planted in a training script and found at its line; harmless ones are not."""

import itertools
import textwrap

import pytest
import torch
from commands import line_of
from traces import compare, record_text

# Stands for an atomic sum: equal inputs, and other last bits in each run.
library = torch.library.Library("planted", "DEF")
library.define("jitter(Tensor x) -> Tensor")
jitters = itertools.count(1)
library.impl("jitter", lambda x: x * (1 + next(jitters) * 2**-20), "CompositeExplicitAutograd")

TRAINING = """
import io, numpy, torch
from torch import nn

class JitterBackward(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.view_as(x))
    backward = staticmethod(lambda ctx, gradient: torch.ops.planted.jitter(gradient))

class Block(nn.Linear):
    def forward(self, x):
        x = super().forward(x)
        if step == 2:
{in_module}
        return x

def train():
    global step
    torch.manual_seed(0)
    rng = numpy.random.default_rng(0)
    model = nn.Sequential(Block(4, 8), nn.ReLU(), nn.Linear(8, 1)).to(DEVICE)
    heads = {{name: nn.Linear(4, 4).to(DEVICE) for name in "abc"}}
{before}
    optimizer = torch.optim.Adam(model.parameters())
    for step in range(4):
        x = torch.from_numpy(rng.random((6, 4), "float32")).to(DEVICE)
        if step == 2:
{in_loop}
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()

train()
"""


def two_runs(tmp_path, device, before="pass", in_loop="pass", in_module="pass"):
    """RUN makes certain what would be left to chance, such as the order of a set."""
    text = TRAINING.format(
        before=textwrap.indent(before, " " * 4),
        in_loop=textwrap.indent(in_loop, " " * 12),
        in_module=textwrap.indent(in_module, " " * 12),
    )
    for run in (0, 1):
        record_text(text, tmp_path / str(run), RUN=run, DEVICE=device)
    return text, *compare(tmp_path / "0", tmp_path / "1")


OPERATOR, GENERATOR = "gave other bits for equal inputs", "was not seeded"
DATA, ORDER, OUTSIDE = "data came in different", "another order", "outside PyTorch's dispatcher"

CAUSES = {
    "operator": (OPERATOR, "x = torch.ops.planted.jitter(x)  # here"),
    "operator, through a tensor that a loss saves": (
        OPERATOR,
        "scores = heads['a'](x)\n"
        "error = torch.ops.planted.jitter(scores.detach()) - scores.detach()  # here\n"
        "nn.functional.cross_entropy(scores + 1e3 * error, x.argmax(1)).backward()\n"
        "x = x + heads['a'].bias.grad",
    ),
    "default generator": (GENERATOR, "torch.seed()\nx = x + torch.randn_like(x)  # here"),
    "own generator": (
        GENERATOR,
        "g = torch.Generator(DEVICE)\ng.seed()\n"
        "x = x * torch.rand(4, generator=g, device=DEVICE)  # here",
    ),
    "dropout": (GENERATOR, "torch.manual_seed(RUN)\nx = nn.functional.dropout(x)  # here"),
    "shuffled loader": (
        GENERATOR,
        "torch.manual_seed(RUN)\nx = next(iter(torch.utils.data.DataLoader(x, 3, True)))  # here",
    ),
    "numpy": (DATA, "x = x + torch.from_numpy(numpy.random.rand(4)).float().to(DEVICE)  # here"),
    "list": (DATA, "noise = torch.tensor([RUN, 1, 2, 3.0], device=DEVICE)  # here\nx = x + noise"),
    "number": (DATA, "x = x * numpy.random.rand()  # here"),
    "slice": (DATA, "x = x[RUN : RUN + 4] + 1  # here"),
    "batch size": (DATA, "x = torch.tensor([[1.0] * 4, [5.0] * 4][RUN:]).to(DEVICE)  # here"),
    "set of layers": (ORDER, "for name in ['abc', 'cab'][RUN]:\n    x = heads[name](x)  # here"),
    "set of terms": (
        ORDER,
        "total = x\nfor name in ['abc', 'cab'][RUN]:\n    term = heads[name](x) * 1e3\n"
        "    total = total + term  # here\nx = total - total.detach().round()",
    ),
    "set of operators": (
        ORDER,
        "for f in [torch.sin, torch.exp][:: 1 - 2 * RUN]:\n    x = f(x)  # here",
    ),
}


@pytest.mark.parametrize("name", CAUSES)
def test_a_cause_is_found_at_its_line(tmp_path, device, name):
    cause, planted = CAUSES[name]
    text, agrees, report, rows = two_runs(tmp_path, device, in_loop=planted)
    assert not agrees
    assert cause in rows["cause"], report
    assert (rows["line"], rows["step"]) == (f"train.py:{line_of(text, '# here')}", "3"), report


def test_a_backward_operator_is_found_at_its_forward_line(tmp_path, device):
    planted = "x = JitterBackward.apply(x)  # here"
    text, agrees, report, rows = two_runs(tmp_path, device, in_module=planted)
    assert not agrees
    assert OPERATOR in rows["cause"], report
    assert rows["operator"] == "planted::jitter(float32[6, 8]) -> float32[6, 8]"
    # The function's own forward() is the innermost line of the user's.
    assert rows["line"] == f"train.py:{line_of(text, 'x.view_as(x)')}, in its backward pass"
    assert (rows["module"], rows["step"]) == ("Sequential.0 (Block)", "3")


@pytest.mark.parametrize("target", ["x * 2", "torch.empty_like(x)"])
@pytest.mark.unsanitized("initcheck", reason="it leaves memory unwritten on purpose")
def test_a_kernel_outside_the_dispatcher_is_found_between_two_lines(tmp_path, device, target):
    write = {
        "cpu": "__import__('ctypes').memset(y.data_ptr(), 60 + RUN, y.nbytes)",
        "cuda": "__import__('ctypes').CDLL('libcuda.so.1').cuMemsetD8_v2("
        "__import__('ctypes').c_void_p(y.data_ptr()), 60 + RUN, y.nbytes)",
    }[device]
    planted = f"y = {target}  # before\n{write}\nx = x + y  # here"
    text, agrees, report, rows = two_runs(tmp_path, device, in_loop=planted)
    assert not agrees
    assert OUTSIDE in rows["cause"], report
    assert rows["line"] == f"train.py:{line_of(text, '# here')}"
    assert rows["changed after"].endswith(f"train.py:{line_of(text, '# before')}")


def test_the_first_of_two_differences_is_named_though_it_acts_later(tmp_path, device):
    before = (
        "torch.manual_seed(RUN)\nshift = torch.rand(4).to(DEVICE)  # here\ntorch.manual_seed(0)"
    )
    in_loop = "torch.tensor(float(RUN)).item()\nx = x + shift"
    text, agrees, _, rows = two_runs(tmp_path, device, before, in_loop)
    assert (agrees, rows["line"]) == (False, f"train.py:{line_of(text, '# here')}")


@pytest.mark.parametrize(
    "use", ["t.item()", "t.tolist()", "repr(t)", "torch.save(t, io.BytesIO())"]
)
def test_a_value_that_leaves_pytorch_has_an_effect(tmp_path, device, use):
    planted = f"t = torch.ops.planted.jitter(x).sum()\n{use}"
    _, agrees, report, rows = two_runs(tmp_path, device, in_loop=planted)
    assert not agrees and OPERATOR in rows["cause"], report


HARMLESS = {
    "nothing": "pass",
    "lstm": """
lstm = nn.LSTM(4, 4, 2).to(DEVICE)
junk = [torch.full([n], RUN + 1.5, device=DEVICE) for n in (64, 512, 4096, 32768)]
del junk
lstm(torch.ones(5, 3, 4, device=DEVICE))[0].sum().backward()
lstm.weight_hh_l0.grad.tolist()
""",
    "ctc_loss": """
scores = torch.randn(9, 2, 5, device=DEVICE, requires_grad=True)
junk = [torch.full([n], RUN + 1.5, device=DEVICE) for n in (126, 128, 90) * 4]
del junk
labels = torch.tensor([[1, 2, 3], [4, 0, 0]], device=DEVICE)
loss = nn.functional.ctc_loss(scores.log_softmax(2), labels, [9, 4], [3, 1])
loss.backward()
loss.item()
""",
    "empty filled in parts": """
junk = torch.full([6, 4], RUN + 1.5, device=DEVICE)
del junk
buffer = torch.empty(6, 4, device=DEVICE)
buffer[:2] = x[:2]
buffer[torch.tensor([2, 3])] = x[2:4]
buffer[4:].copy_(x[4:])
x = buffer
""",
    "empty filled by numpy": """
junk = torch.full([64], RUN + 1.5)
del junk
buffer = torch.empty(64)
buffer.numpy()[:] = 1
x = x + buffer.sum()
""",
    "checkpoint": """
saved = {name: tensor.clone() for name, tensor in model.state_dict().items()}
torch.manual_seed(RUN)
for layer in model[::2]:
    nn.init.orthogonal_(layer.weight), nn.init.trunc_normal_(layer.bias)
model.load_state_dict(saved)
""",
    "unshuffled loader": """
torch.manual_seed(RUN)
x = torch.cat(list(torch.utils.data.DataLoader(x, batch_size=2)))
""",
    "discarded": "torch.manual_seed(RUN)\nmodel(torch.randn(3, 4, device=DEVICE))",
    "absorbed": "x = x + (torch.ops.planted.jitter(x) > 2)",
    "logging in one run": "if RUN:\n    x.abs().mean().item()",
    "cache filled in one run": """
if RUN:
    globals()["cache"] = torch.tensor([1.0, 2]) * torch.arange(2)
""",
    "order of independent calls": """
parts = {name: heads[name](x) for name in ['abc', 'cab'][RUN]}
x = parts['a'] + parts['b']
""",
}


@pytest.mark.parametrize("name", HARMLESS)
@pytest.mark.unsanitized("initcheck", reason="it leaves memory unwritten on purpose")
@pytest.mark.unsanitized(
    "racecheck", when=lambda name, **_: name == "lstm", reason="it crashes in cuDNN's LSTM"
)
def test_no_false_alarm(tmp_path, device, name):
    _, agrees, report, _ = two_runs(tmp_path, device, in_loop=HARMLESS[name])
    assert agrees, report
    assert "4 optimizer steps" in report
    if name in ("checkpoint", "unshuffled loader", "discarded"):
        assert "note: with no effect" in report and GENERATOR in report


def test_a_result_of_unwritten_memory_is_an_alarm(tmp_path):
    # Shrinking keeps the memory, so growing again brings back what NumPy left in it.
    text = """
import torch
b = torch.empty(8)
b.numpy()[:] = RUN
b.resize_(0).resize_(8)
(b + 1).sum().item()  # here
"""
    for run in (0, 1):
        record_text(text, tmp_path / str(run), RUN=run)
    agrees, report, rows = compare(tmp_path / "0", tmp_path / "1")
    assert not agrees and "memory that no operator wrote" in rows["cause"], report
    assert rows["line"] == f"train.py:{line_of(text, '# here')}"


@pytest.mark.parametrize("last", ["y = x.sin() if RUN else x.cos()", "if RUN: x.neg_()"])
def test_what_a_block_leaves_behind_is_its_result(tmp_path, last):
    for run in (0, 1):
        record_text(f"import torch; x = torch.ones(2)\n{last}", tmp_path / str(run), RUN=run)
    agrees, _, rows = compare(tmp_path / "0", tmp_path / "1")
    assert (agrees, rows["line"]) == (False, "train.py:2")


def test_a_run_with_more_steps_differs(tmp_path):
    text = TRAINING.format(
        before="    pass", in_loop=" " * 12 + "pass", in_module=" " * 12 + "pass"
    )
    for steps in "34":
        record_text(text.replace("range(4)", f"range({steps})"), tmp_path / steps, DEVICE="cpu")
    agrees, _, rows = compare(tmp_path / "3", tmp_path / "4")
    assert (agrees, rows["step"]) == (False, "4") and rows["operator"].endswith("only in b")


def test_all_lists_each_kind_and_counts_the_rest(tmp_path, device):
    text = """
import torch
x = torch.ones(4, device=DEVICE)
y = torch.ops.planted.jitter(x).exp()
z = torch.ops.planted.jitter(x) + torch.ops.planted.jitter(y)
"""
    for run in "ab":
        record_text(text, tmp_path / run, DEVICE=device)
    agrees, report, _ = compare(tmp_path / "a", tmp_path / "b", list_all=True)
    assert not agrees
    listed = " ".join(report.split("on equal inputs:")[1].split())
    assert listed.startswith("2 of 2 planted::jitter train.py:4 Not judged")
    assert listed.endswith("3 calls, with every call of 2 kinds: add, exp")


def test_a_thread_that_trains_is_judged(tmp_path):
    text = """
import threading, torch
def train():
    w = torch.ones(2, requires_grad=True)
    w.sum().backward()
    (w.grad * RUN).sum().item()
torch.ones(1)
thread = threading.Thread(target=train)
thread.start(), thread.join()
"""
    for run in (0, 1):
        record_text(text, tmp_path / str(run), RUN=run)
    agrees, _, rows = compare(tmp_path / "0", tmp_path / "1")
    assert (agrees, rows["process"], rows["line"]) == (False, "main, thread 1", "train.py:6")


@pytest.mark.cuda
def test_a_cpu_and_a_gpu_agree_on_exact_operators(tmp_path):
    text = """
import torch, torchops
torch.manual_seed(0)
x, index = torch.randn(5000, 8).to(DEVICE), torch.randint(9, [5000]).to(DEVICE)
y = torchops.index_add(torch.zeros(9, 8, device=DEVICE), 0, index, x * x)
y.tolist()
"""
    for device in ("cpu", "cuda"):
        record_text(text, tmp_path / device, DEVICE=device)
    agrees, report, _ = compare(tmp_path / "cpu", tmp_path / "cuda")
    assert agrees, report
