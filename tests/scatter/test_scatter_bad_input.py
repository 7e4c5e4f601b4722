"""Bad arguments raise before any work. A bad index is reported and harms nothing."""

import contextlib
import os
import subprocess
import sys
import textwrap

import pytest
import torch
from exact import assert_same_bytes, raises_index_error
from hypothesis import given, settings
from hypothesis import strategies as st
from scatter_reference import make_index, routes

import torchops
from torchops._routing import force_strategy

detops = torch.ops.detops

# The last two are in range if only their low 32 bits are read.
BAD_VALUES = [-1, 50, 2**32 + 1, -(2**63)]


@routes([torch.float32, torch.int32], ["sum", "amax", "prod", "set"])
def test_a_bad_index_leaves_the_target_unchanged(device, strategy, dtype, reduce):
    sizes = [(7, 1), (3_000, 8), (70_001, 1)] if reduce == "sum" else [(3_000, 2)]
    for length, width in sizes:
        target = torch.arange(50 * width, device=device).to(dtype).view(50, width)
        before = target.clone()
        src = torch.ones(length, width, dtype=dtype, device=device)
        for value, position in zip(
            BAD_VALUES, [0, length - 1, length - 1, length // 2], strict=True
        ):
            index = make_index((length, 1), 50).to(device)
            index[position] = value
            message = rf"det_scatter_\(\): index {value} at position {position} .* \[0, 50\)"
            with force_strategy(strategy), raises_index_error(message):
                detops.det_scatter_(target, 0, index.expand(-1, width), src, reduce)
            assert_same_bytes(target, before)


@routes()
def test_a_bad_index_in_one_row_leaves_all_unchanged(device, strategy, dtype, reduce):
    for shape, dim, slots in [((80, 300), 1, 64), ((300, 9), 0, 64), ((40,), 0, 100_000)]:
        check_a_bad_last_index(device, strategy, shape, dim, slots)


def check_a_bad_last_index(device, strategy, shape, dim, slots):
    index = make_index(shape, slots).to(device)
    index.view(-1)[-1] = slots
    target = torch.zeros(*shape[:dim], slots, *shape[dim + 1 :], device=device)
    message = f"index {slots} at position {index.numel() - 1} "
    with force_strategy(strategy), raises_index_error(message):
        detops.scatter_add_(target, dim, index, torch.ones(shape, device=device))
    assert not target.any()


@pytest.mark.sanitize
@routes([torch.float32, torch.int32], devices=["cuda"])
def test_a_new_output_is_filled_after_a_bad_index(device, strategy, dtype, reduce):
    for length, slots in [(9, 20), (40_001, 300), (9, 3_000)]:
        index = make_index((length, 1), slots).to(device)
        index[-1] = 2**40
        target, src = (torch.ones(rows, 2, dtype=dtype, device=device) for rows in (slots, length))
        with force_strategy(strategy), raises_index_error(r"scatter_add\(\)"):
            result = torchops.scatter_add(target, 0, index.expand(-1, 2), src)
        assert (result.isnan() if dtype.is_floating_point else result == 0).all()


@pytest.mark.sanitize
@pytest.mark.parametrize(("length", "width"), [(3, 1), (5_000, 1), (70, 3), (70, 600)])
@pytest.mark.parametrize("is_last", [False, True])
@pytest.mark.parametrize("strategy", ["", "sorted"])
def test_take_names_a_bad_index_and_fills_only_its_row(device, length, width, is_last, strategy):
    index, position = make_index((length, 1), 9).to(device), length - 1 if is_last else 0
    index[position] = 2**40
    table = torch.ones(9, width, device=device)
    with force_strategy(strategy), raises_index_error(f"index {2**40} at position {position} "):
        taken = detops._take(table, 0, index.expand(-1, width), "take")
    if device == "cuda":
        assert torch.equal(taken.isnan(), (index > 9).expand(-1, width))


def test_the_position_is_the_callers_on_the_cpu():
    index = torch.zeros(3, 4, dtype=torch.int64)
    index[1, 2] = 9
    with pytest.raises(IndexError, match="index 9 at position 6 "):
        detops.scatter_add_(torch.zeros(4, 5).T, 0, index, torch.ones(4, 3).T)


def test_no_index_is_valid_without_slots(device):
    index = torch.zeros(2, dtype=torch.int64, device=device)
    with pytest.raises(IndexError, match="dim 0 has size 0"):
        torchops.scatter_add(torch.zeros(0, device=device), 0, index, torch.ones(2, device=device))


@pytest.mark.cuda
def test_the_next_call_raises_a_recorded_fault_once():
    target = torch.zeros(3, device="cuda")
    good, bad = torch.tensor([[0, 1, 2], [0, 1, 3]], device="cuda")
    src = torch.ones(3, device="cuda")
    detops.scatter_add_(target, 0, bad, src)
    torch.cuda.synchronize()
    with pytest.raises(IndexError, match=r"scatter_add_\(\): index 3 at position 2"):
        torchops.scatter_add(target, 0, good, src)
    assert torchops.scatter_add(target, 0, good, src).tolist() == [1, 1, 1]


@pytest.mark.cuda
@pytest.mark.parametrize("reduce", ["sum", "mean", "prod", "amax", "set"])
def test_the_backward_pass_survives_a_bad_index(reduce):
    src = torch.ones(3, device="cuda", requires_grad=True)
    index = torch.tensor([0, 2**40, 1], device="cuda")
    with raises_index_error("det_scatter"):
        result = torchops.det_scatter(torch.ones(2, device="cuda"), 0, index, src, reduce)
    with raises_index_error("scatter_backward"):
        result.sum().backward()
    with contextlib.suppress(IndexError):  # Each kernel of the pass may have met the index.
        torchops.raise_pending_errors()
    assert torch.ones(2, device="cuda").sum().item() == 2


@pytest.mark.cuda
@pytest.mark.slow
@pytest.mark.parametrize("synchronous", ["0", "1"])
def test_a_fault_is_raised_in_the_call_or_reported_at_exit(synchronous):
    program = """
        import torch, torchops
        ones = torch.ones(1, device="cuda")
        try:
            torchops.scatter_add(ones, 0, torch.tensor([7], device="cuda"), ones)
        except IndexError as error:
            print("raised", error)
    """
    run = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(program)],
        env={**os.environ, "TORCHOPS_SYNC_CHECKS": synchronous},
        capture_output=True,
        text=True,
        check=True,
    )
    message = "scatter_add(): index 7 at position 0 is out of range [0, 1)"
    assert "torchops: index 7 at position 0" in run.stdout
    assert (f"raised {message}" in run.stdout) == (synchronous == "1")
    assert (message in run.stderr) == (synchronous == "0")


def arguments(device, **changes):
    good = {
        "self": torch.zeros(4, 3),
        "dim": 0,
        "index": torch.zeros(2, 3, dtype=torch.int64),
        "src": torch.ones(2, 3),
    }
    return [x.to(device) if torch.is_tensor(x) else x for x in {**good, **changes}.values()]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"dim": 2}, r"dim 2 is out of range \[-2, 2\)"),
        ({"dim": -3}, "dim -3"),
        ({"index": torch.zeros(2, 3)}, "index must be int32 or int64, but got Float"),
        ({"index": torch.zeros(2, 3, dtype=torch.int16)}, "index must be"),
        ({"index": torch.zeros(2, dtype=torch.int64)}, "index has 1 dims but self has 2"),
        ({"src": torch.ones(2, 3, 1)}, "index has 2 dims but src has 3"),
        ({"src": torch.ones(1, 3)}, r"larger than src of shape \[1, 3\] along dim 0"),
        ({"self": torch.zeros(4, 2)}, r"larger than self of shape \[4, 2\] along dim 1"),
        ({"src": torch.ones(2, 3).double()}, "src has dtype Double but self has dtype Float"),
    ],
)
def test_bad_arguments_raise_what_pytorch_raises(device, changes, message):
    with pytest.raises((IndexError, RuntimeError)) as stock:
        torch.scatter_add(*arguments("cpu", **changes))
    for where in (device, "meta"):
        for name in ("scatter_add", "scatter_add_", "det_scatter", "det_scatter_"):
            with pytest.raises(stock.type, match=rf"^{name}\(\): .*{message}"):
                getattr(detops, name)(*arguments(where, **changes))


def test_bad_reductions_and_dtypes_are_named(device):
    with pytest.raises(RuntimeError, match=r'reduce must be one of .* "max"'):
        torchops.det_scatter(*arguments(device), "max")
    target, dim, index, src = arguments(device)
    with pytest.raises(NotImplementedError, match="complex numbers have no maximum"):
        torchops.det_scatter(target.cfloat(), dim, index, src.cfloat(), "amax")
    with pytest.raises(NotImplementedError, match="Float8_e5m2"):
        torchops.scatter_add(target.to(torch.float8_e5m2), dim, index, src.to(torch.float8_e5m2))


@pytest.mark.cuda
@pytest.mark.parametrize(("position", "name"), [(0, "src"), (2, "index"), (3, "src")])
def test_mixed_devices_are_named(position, name):
    mixed = arguments("cuda")
    mixed[position] = mixed[position].cpu()
    with pytest.raises(RuntimeError, match=f"{name} is on .* but self is on"):
        torchops.scatter_add(*mixed)


def test_overlapping_memory_is_refused(device):
    index = torch.zeros(3, dtype=torch.int64, device=device)
    memory = torch.zeros(4, dtype=torch.int64, device=device)
    with pytest.raises(RuntimeError, match="more than one element of the written-to tensor"):
        detops.scatter_add_(memory[:1].expand(3), 0, index, torch.ones_like(index))
    for overlapping in [(index, memory[1:]), (index, memory[:3]), (memory[1:], index)]:
        with pytest.raises(RuntimeError, match="refer to a single memory location"):
            detops.scatter_add_(memory[:3], 0, *overlapping)


def test_overlap_that_pytorch_allows_reads_the_old_values(device):
    memory = torch.arange(2 * 5_000.0, device=device)
    rows = memory[::2]
    index = torch.randperm(5_000, device=device)
    expected = torchops.scatter_add(rows, 0, index, rows)
    assert_same_bytes(detops.scatter_add_(rows, 0, index, memory[::2]), expected)


any_shape = st.lists(st.sampled_from([0, 1, 1, 2, 2, 2, 3]), max_size=2)


@settings(max_examples=150)
@given(shapes=st.tuples(any_shape.filter(all), any_shape, any_shape), dim=st.integers(-3, 2))
def test_accepts_and_refuses_the_shapes_that_pytorch_does(device, shapes, dim):
    def outcome(library, name, where):
        target, index, src = (
            torch.full(shape, value, device=where)
            for shape, value in zip(shapes, (5, 0, 1), strict=True)
        )
        try:
            if name == "index_put":
                return library.index_put(target, (index,), src, accumulate=True).tolist()
            return getattr(library, name)(target, dim, index, src).tolist()
        except (IndexError, RuntimeError):
            return "refused"

    for name in ("scatter_add", "index_add", "index_put"):
        assert outcome(torchops, name, device) == outcome(torch, name, "cpu"), name


def test_overlapping_windows_are_refused_in_place(device):
    base, ones = torch.zeros(6, device=device), torch.ones(4, 3, device=device)
    index = torch.arange(3, device=device).expand(4, 3)
    with pytest.raises(RuntimeError, match="may share a memory location"):
        torch.ops.detops.scatter_add_(base.unfold(0, 3, 1), 1, index, ones)
    assert not base.any()
    torch.ops.detops.scatter_add_(base.unfold(0, 2, 4), 1, index[:2, :2], ones)
    assert base.tolist() == [1, 1, 0, 0, 1, 1]


def test_an_alpha_that_needs_a_gradient_is_refused():
    alpha, ones = torch.tensor(2.0, requires_grad=True), torch.ones(1)
    with pytest.raises(RuntimeError, match="alpha has no gradient"):
        torchops.index_add(ones, 0, torch.tensor([0]), ones, alpha=alpha)
    assert torchops.index_add(ones, 0, torch.tensor([0]), ones, alpha=alpha.detach()) == 3
