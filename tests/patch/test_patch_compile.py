"""The patch under torch.compile with Inductor."""

import pytest
import torch
import torch.nn.functional as F
from exact import assert_same_bytes, make_data

import torchops

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

# In any order, and in float64 too, the last term is lost and the tie goes down.
TERMS, EXACT, ROUNDED_TWICE = [2.0**24, 1, 2.0**-40], 2**24 + 2, 2**24


def many_operators(src, table, index, state):
    rows = index[:, None].expand_as(src)
    zeros = torch.zeros_like(table)
    state.index_add_(0, index, src.detach())
    masked = 2 * state
    masked[index[:1]] = 1e30
    masked[masked > 1] = 0
    return (
        zeros.scatter_add(0, rows, src),
        zeros.scatter(0, rows, src).detach(),
        table.scatter_reduce(0, rows, src, "mean").detach(),
        table.T.index_add(1, index, src.T).detach(),
        zeros.index_put((index,), src, accumulate=True).detach(),
        masked,
        src.sum(0).detach(),
        src.mean().detach(),
        F.embedding(index, table),
    )


def test_compiled_forward_and_backward_have_the_eager_bits(device):
    src = make_data((64, 4), torch.float32, "cancelling").to(device).requires_grad_()
    table = torch.randn(3, 4, device=device, requires_grad=True)
    index = torch.randint(3, (64,), device=device)

    def run(function):
        state = torch.ones(3, 4, device=device)
        results = function(src, table, index, state)
        grads = torch.autograd.grad((results[0], results[-1]), (src, table), (table, src))
        return [*results, *grads, state]

    with torchops.patch(strict=True):
        for compiled, eager in zip(
            run(torch.compile(many_operators, fullgraph=True)), run(many_operators), strict=True
        ):
            assert_same_bytes(compiled, eager)


def test_message_passing_is_fused_and_keeps_its_bits(device):
    def pass_messages(x, weights, sources, targets):
        rows = targets[:, None].expand(-1, x.shape[1])
        weighted = x.scatter_add(0, rows, weights[:, None] * x[sources])
        return weighted.index_add(0, targets, weighted.index_select(0, targets.flip(0)))

    def run(function):
        result = function(x, weights, sources, targets)
        return result, *torch.autograd.grad(result, x, x)

    x, weights = torch.randn(5, 16, device=device).requires_grad_(), torch.rand(90, device=device)
    sources, targets = torch.randint(-5, 5, (90,)).to(device), torch.randint(5, (90,)).to(device)
    with torchops.patch(strict=True):
        expected = run(pass_messages)
        with torchops.patch() as compiled:
            results = run(torch.compile(pass_messages, dynamic=True))
    assert compiled.served == {"gather_add": 4}
    for result, eager in zip(results, expected, strict=True):
        assert_same_bytes(result, eager)


def test_a_layer_saves_no_zeros_and_wraps_no_rows(device):
    def layer(x, edges):
        rows = edges[1, :, None].expand(-1, 16)
        sums = x.new_zeros(5, 16).scatter_add(0, rows, x.index_select(0, edges[0]))
        return sums + x.new_zeros(5, 16).index_add(0, edges[1], sums[edges[0]].square())

    def run(function):
        result = function(x, edges)
        return result, *torch.autograd.grad(result, x, x)

    x = torch.randint(-3, 4, (5, 16)).float().to(device).requires_grad_()
    edges = torch.randint(5, (2, 12), device=device)
    with torchops.patch(strict=True):
        compiled = torch.compile(layer)
        for result, eager in zip(run(compiled), run(layer), strict=True):
            assert_same_bytes(result, eager)
        result = compiled(x, edges)
        assert all(tensor.any() for tensor in result.grad_fn.saved_tensors)
        edges[0, 3] = -1
        with pytest.raises(IndexError, match=r"index_select.* -1 "):
            compiled(x, edges)
            torchops.raise_pending_errors()


@pytest.mark.cuda
def test_indexing_gradients_wrap_unless_the_index_is_a_position():
    def select(x, index):
        return x[index].square(), x[index.sort().indices // 4].square()

    def run(function):
        results = function(x, index)
        return torch.autograd.grad(results, x, results)[0]

    x = torch.randint(-3, 4, (5, 3), device="cuda").float().requires_grad_()
    index = torch.randint(-5, 5, (20,), device="cuda")
    with torchops.patch(strict=True):
        assert_same_bytes(run(torch.compile(select)), run(select))


def test_setting_distinct_slots_stays_fused_even_in_deterministic_mode(request, device):
    def route(scores):
        best, experts = scores.topk(2)
        order = experts.flatten().sort(stable=True).indices
        places = torch.empty_like(order)
        places[order] = torch.arange(len(order), device=device)
        repeats = torch.zeros_like(scores).scatter(0, experts, best.detach())
        return 2 * best, places, repeats

    def run(function):
        results = function(scores)
        return *results, *torch.autograd.grad(results[0], scores, results[0])

    scores = torch.randn(9, 4, device=device, requires_grad=True)
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    torch.use_deterministic_algorithms(True)
    with torchops.patch(strict=True):
        expected = run(route)
        with torchops.patch() as compiled:
            results = run(torch.compile(route))
    assert compiled.served == {"scatter": 1}
    for result, eager in zip(results, expected, strict=True):
        assert_same_bytes(result, eager)


def test_either_order_of_compiling_and_patching_with_a_pass_of_the_user(device):
    from torch._inductor import compile_fx, config, lowering

    seen = []

    def users_pass(graph):
        seen.append(config.deterministic)

    @torch.compile(options={"post_grad_custom_post_pass": users_pass})
    def total(x):
        return x.sum()

    x = torch.tensor(TERMS, device=device)
    stock_entry, stock_sum = compile_fx.compile_fx, lowering.lowerings[torch.ops.aten.sum.default]
    stock = total(x).item()
    assert stock == ROUNDED_TWICE
    with torchops.patch(strict=True):
        assert total(x).item() == EXACT
    assert total(x).item() == stock
    assert seen == [False, True, False]
    assert compile_fx.compile_fx is stock_entry
    assert lowering.lowerings[torch.ops.aten.sum.default] is stock_sum


@pytest.mark.cuda
def test_the_caches_keep_patched_and_stock_code_apart_and_softmax_stays_fused():
    @torch.compile(mode="reduce-overhead", dynamic=True)
    def total(x):
        return x.sum() + x.softmax(0)[-1]

    x = torch.tensor(TERMS, device="cuda")
    assert total(x).item() == ROUNDED_TWICE
    with torchops.patch(strict=True) as patch:
        assert total(x).item() == EXACT
        assert patch.served == {"sum": 1}
        assert [total(x).item() for _ in range(3)] == [EXACT] * 3
    assert total(x).item() == ROUNDED_TWICE
