"""The operators that Inductor's code calls under the patch, and the passes that put them there."""

import pytest
import torch
from exact import FLOATS, assert_same_bytes, make_data, raises_index_error
from scatter_reference import STRATEGIES
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import torchops
from torchops._patching.inductor import direct, zero_targets
from torchops._routing import force_strategy

aten = torch.ops.aten


@pytest.fixture(
    params=[
        pytest.param(
            (device, name), id=f"{device}-{name}", marks=[pytest.mark.cuda] * (device == "cuda")
        )
        for device, names in STRATEGIES.items()
        for name in names
    ]
)
def routed(request):
    """A device, with one of its strategies forced."""
    device, strategy = request.param
    with force_strategy("" if strategy == "auto" else strategy):
        yield device


def reduce_into_zeros(rows, index, src, reduce, include_self):
    expanded = index.view(-1, *[1] * (src.dim() - 1)).expand_as(src)
    zeros = src.new_zeros(rows, *src.shape[1:])
    return zeros.scatter_reduce(0, expanded, src, reduce, include_self=include_self)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("rows", "shape"),
    [(7, (300,)), (7, (300, 4, 5)), (5000, (300,)), (3000, (300, 4)), (7, (0, 3))],
)
def test_unwritten_zeros_give_the_bits_of_written_ones(routed, dtype, rows, shape):
    index = torch.randint(1, rows, shape[:1], device=routed)
    src = make_data((300, *shape[1:]), dtype, "cancelling")[: shape[0]].to(routed)
    src[index == 1] = -0.0
    strided = src.transpose(0, -1).contiguous().transpose(0, -1)
    with torchops.patch(strict=True):
        for reduce in ("sum", "mean", "prod", "amax", "amin"):
            for terms, include_self in [(src, True), (src, False), (strided, True)]:
                result = direct._scatter_onto_zeros(
                    rows, index, terms, "scatter_reduce", reduce, include_self
                )
                assert_same_bytes(result, reduce_into_zeros(rows, index, src, reduce, include_self))


@pytest.mark.parametrize("bad", [-1, 9, 2**32])
def test_bad_indices_are_reported(routed, bad):
    table, good = torch.ones(9, 16, device=routed), torch.arange(3000, device=routed) % 9
    wrong = good.clone()
    wrong[2500] = bad
    with raises_index_error(f"index_add.* {bad} "):
        direct._scatter_onto_zeros(9, wrong, table[good], "index_add", "sum", True)
    with raises_index_error(f"index_add.* {bad} "):
        direct._gather_add(None, 9, wrong, False, table, good, False, None)
    with raises_index_error(f"index_select.* {bad} "):
        direct._gather_add(None, 9, good, False, table, wrong, False, None)


@pytest.mark.parametrize("rows", [7, 5000])
def test_a_fused_gather_onto_zeros(routed, rows):
    table = make_data((9, 16), torch.float32, "cancelling").to(routed)
    index, sources = (torch.randint(-n, n, (300,), device=routed) for n in (rows, 9))
    weights = torch.rand(300, device=routed)
    assert_same_bytes(
        direct._gather_add(None, rows, index, True, table, sources, True, weights),
        torchops.index_add(
            table.new_zeros(rows, 16), 0, index % rows, weights[:, None] * table[sources]
        ),
    )


def test_direct_calls_are_counted_and_hold_under_a_function_mode(device):
    x = torch.tensor([[1e8, 1, -1e8]], device=device)
    with torchops.patch() as patch:
        assert direct.sum(x, [1]).tolist() == [1]
        assert direct.mean(x, None, True, dtype=torch.float64).tolist() == [[1 / 3]]
        with torch.device(device):
            assert direct.sum(x).tolist() == 1
    assert patch.served == {"sum": 2, "mean": 1}


def test_only_whole_rows_into_positive_zeros_lose_their_target(monkeypatch):
    monkeypatch.setattr(torchops._C, "with_cuda", True)  # Fake tensors need no kernels.

    def scatters(index, elements, src):
        def full(value, width=4):
            return aten.full.default([5, width], value, dtype=src.dtype, device=src.device)

        rows = index.unsqueeze(1).expand(6, 4)
        return (
            aten.scatter_add.default(full(0), 0, rows, src),
            aten.index_add.default(full(0), -2, index, src),
            aten.scatter_reduce.two(full(0.0), 0, rows, src, "amax", include_self=False),
            aten.index_put.default(full(0), [index], src, True),
            aten.index_put.default(full(0), [index], src),
            aten.index_put.default(full(0), [index], aten.select.int(src, 0, 0), True),
            aten.scatter_add.default(full(-0.0), 0, rows, src),
            aten.scatter_add.default(full(0), 0, elements, src),
            aten.scatter_add.default(full(0, width=8), 0, rows, src),
            aten.index_add.default(full(0), 0, index, src, alpha=2),
        )

    with FakeTensorMode():
        index, elements = (torch.empty(s, dtype=torch.long, device="cuda") for s in (6, (6, 4)))
        graph = make_fx(scatters)(index, elements, torch.empty(6, 4, device="cuda")).graph
    zero_targets.drop_zero_targets(graph)
    results = graph.output_node().args[0]
    assert [r.args[3:] for r in results if r.target is zero_targets.SCATTER_ONTO_ZEROS] == [
        ("scatter_add", "sum", True),
        ("index_add", "sum", True),
        ("scatter_reduce", "amax", False),
        ("index_put", "sum", True),
    ]
