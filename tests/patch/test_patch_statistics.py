"""var, std, logsumexp and the norms under the patch."""

import math
import re
import warnings

import pytest
import torch
import torch.nn.functional as F
from exact import FLOATS, assert_same_bytes, exact_sum, make_data, tensor_of
from reduce_reference import STRATEGIES, reference, unprovable
from statistics_reference import exact_spread, tied_norms
from torch._inductor.utils import run_and_get_code
from torch._subclasses import FakeTensorMode
from torch.linalg import vector_norm

import torchops
from torchops._routing import force_strategy

aten = torch.ops.aten


def exact_norm(x, order, dtype=None):
    dtype = dtype or x.dtype
    terms = x.abs().flatten().tolist() or [0.0]
    value = exact_sum(terms, dtype) if order == 1 else exact_spread(terms, "norm", dtype)
    return tensor_of([value], dtype)[0]


def test_small_terms_count_in_a_norm(device):
    x = torch.cat([torch.full((64,), 4096.0), torch.ones(1 << 20)]).to(device)
    with torchops.patch():
        assert_same_bytes(x.norm(), torch.tensor(32783.996))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_every_spelling_is_served(device, dtype):
    data = make_data((3, 5, 8), dtype)
    x = data.to(device)
    calls = [
        ("var", [], {}, lambda: x.var()),
        ("var", [1], {"correction": 0}, lambda: x.var(1, unbiased=False)),
        ("var", [0, 2], {"correction": 2.5}, lambda: torch.var(x, (0, 2), correction=2.5)),
        ("var", [1], {}, lambda: torch.var(x, 1, out=x.new_empty(0))),
        ("var", [1], {}, lambda: torch.var_mean(x, 1)[0]),
        ("mean", [1], {}, lambda: torch.std_mean(x, 1)[1]),
        ("std", [2], {}, lambda: torch.std_mean(x, -1, keepdim=True)[0].squeeze(2)),
        ("std", [2], {}, lambda: torch.std(x, 2, out=x.new_empty(5, 3).T)),
        ("logsumexp", [0, 1], {}, lambda: x.logsumexp((0, 1))),
        ("logsumexp", [1], {}, lambda: torch.special.logsumexp(x, 1, out=x.new_empty(0))),
        ("norm", [], {}, lambda: x.norm()),
        ("norm", [], {}, lambda: aten.norm.Scalar(x)),
        ("norm", [1, 2], {}, lambda: torch.linalg.matrix_norm(x)),
        ("norm", [1], {}, lambda: vector_norm(x, 2.0, 1, out=x.new_empty(0))),
        ("norm", [1], {}, lambda: aten.norm(x, None, [1])),
        ("norm", [1], {"dtype": torch.half}, lambda: aten.norm(x, 2, [1], False, dtype=torch.half)),
        ("norm", [1], {"dtype": torch.double}, lambda: vector_norm(x, dim=1, dtype=torch.double)),
    ]
    expected = [reference(data, dim, name, **options)[0] for name, dim, options, _ in calls]
    with torchops.patch(strict=True) as patch:
        for (*_, call), wanted in zip(calls, expected, strict=True):
            assert_same_bytes(call(), wanted)
    assert sum(patch.served.values()) == len(calls)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_norms_of_order_one_are_exact_sums(device, dtype):
    for kind in ("normal", "ties", "special"):
        rows = make_data((4, 300), dtype, kind)
        expected = torch.stack([exact_norm(row, 1) for row in rows])
        x = rows.to(device)
        with torchops.patch():
            for strategy in STRATEGIES[device]:
                with force_strategy(strategy):
                    assert_same_bytes(vector_norm(x, 1, 1), expected)
                    assert_same_bytes(x.T.contiguous().norm(1, 0), expected)
            assert_same_bytes(
                vector_norm(x, 1, dtype=torch.double), exact_norm(rows, 1, torch.double)
            )


UNUSUAL_CALLS = {
    "complex var": lambda x: torch.var_mean(x.cfloat() * 1j, 1),
    "complex norms": lambda x: [(x * (1 + 2j)).norm(order) for order in (1, 2)],
    "complex dtype": lambda x: vector_norm(x.cfloat(), dtype=torch.cdouble),
    "complex logsumexp": lambda x: (x * 1j).logsumexp(1),
    "integer logsumexp": lambda x: [x.long().logsumexp(1), x.bool().logsumexp(0)],
    "integer var": lambda x: x.long().var(),
    "integer norm": lambda x: vector_norm(x.long()),
    "other orders": lambda x: [x.norm(order) for order in (0, 3, -1, math.inf)],
    "narrowing dtype": lambda x: vector_norm(x, dtype=torch.half),
    "no freedom": lambda x: [x.var(1, correction=4), x[:1].std(0), x.var(correction=math.inf)],
    "negative correction": lambda x: x.std(correction=-2),
    "no terms": lambda x: [x[:0].var(0), x[:0].norm(1, 0), x[:0].norm(), x[:0].logsumexp(0)],
    "no outputs": lambda x: [x[:0].std(1), x[:0].norm(dim=1), x[:0].logsumexp(1)],
    "scalars": lambda x: [x[0, 0].var(correction=0), x[0, 0].norm(), x[0, 0].logsumexp(0)],
    "wider out": lambda x: torch.var(x, 1, out=x.new_empty(0, dtype=torch.double)),
    "wider out of logsumexp": lambda x: torch.logsumexp(x, 1, out=x.new_empty(0).double()),
    "wider out of a norm": lambda x: vector_norm(x, out=x.new_empty(0).double()),
    "bad dim": lambda x: x.std(2),
    "repeated dim": lambda x: x.logsumexp((0, 0)),
    "sparse": lambda x: x.to_sparse().norm(),
    "mixed list": lambda x: torch._foreach_norm([x, x.double(), x[:, ::2], x.cfloat(), x.cpu()]),
    "list of integers": lambda x: torch._foreach_norm([x.long()]),
    "list with another order": lambda x: torch._foreach_norm([x, -x], math.inf),
}


@pytest.mark.parametrize("name", UNUSUAL_CALLS)
def test_unusual_calls_behave_as_in_stock(device, name):
    x = 3 * torch.randn(3, 4, device=device)

    def outcome():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                result = UNUSUAL_CALLS[name](x)
            except (RuntimeError, IndexError) as error:
                return type(error), []
        return sum("freedom" in str(warning.message) for warning in caught), result

    stock = outcome()
    with torchops.patch(strict=True):
        patched = outcome()
    assert patched[0] == stock[0]
    torch.testing.assert_close(patched[1], stock[1], equal_nan=True)


@pytest.mark.sanitize
@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_the_norms_of_a_list(device, dtype, order):
    """More tensors than one launch takes, on both sides of a chunk, and some that need a redo."""
    tie = torch.tensor([2.0**11, 1, 2.0**-24]) if dtype == torch.half else unprovable(1, 700, dtype)
    data = [make_data((size,), dtype) for size in [0, 1, 32768, 32769, *range(2, 280)]]
    data += [tied_norms(1, 4, dtype), tied_norms(1, 70_000, dtype), tie.to(dtype)]
    data += [make_data((50,), dtype, "special"), make_data((7, 9), dtype, "wide").T]
    data += [torch.tensor([2 / torch.finfo(dtype).eps, *[0] * 600, -1, 2.0**-120], dtype=dtype)]
    tensors = [x.to(device) for x in data]
    data.append(data[3][1:])
    tensors.append(tensors[3][1:])
    for result_type in {None, torch.promote_types(dtype, torch.float32)}:
        with torchops.patch():
            norms = torch._foreach_norm(tensors, order, result_type)
        expected = [exact_norm(x, order, result_type) for x in data]
        assert_same_bytes(torch.stack(norms), torch.stack(expected))


@pytest.mark.cuda
@pytest.mark.unsanitized(reason="the profiler cannot run beside the sanitizer")
def test_clipping_takes_a_handful_of_launches_and_replays():
    weights = [torch.zeros(1000 + i, device="cuda") for i in range(300)]
    for weight in weights:
        weight.grad = torch.randn_like(weight)
    grads = [weight.grad for weight in weights]
    with torchops.patch() as patch:
        with torch.profiler.profile() as profile:
            torch.nn.utils.clip_grad_norm_(weights, 1.0)
            torch.cuda.synchronize()
        assert patch.served == {"_foreach_norm": 1, "norm": 1}
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            norms = torch.stack(torch._foreach_norm(grads))
    kernels = [e.name for e in profile.events() if e.device_type == torch.autograd.DeviceType.CUDA]
    assert sum("torchops" in name for name in kernels) == 6
    grads[7].copy_(tied_norms(1, 1007, torch.float32)[0])
    graph.replay()
    assert_same_bytes(norms, torch.stack([torchops.reduce_axis(g, 0, "norm") for g in grads]))


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
@pytest.mark.parametrize("shape", [(2, 3, 4, 5), (2, 3, 1, 5)])
def test_fake_results_have_our_strides(shape):
    def strides(x):
        calls = [torch.std, torch.var, torch.logsumexp, vector_norm]
        results = [call(x, dim=2, keepdim=keep) for call in calls for keep in (False, True)]
        return [result.is_contiguous() for result in results]

    with FakeTensorMode():
        assert all(strides(torch.empty(shape).contiguous(memory_format=torch.channels_last)))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_compiled_statistics_have_eager_bits_and_layers_stay_fused(device):
    def statistics(x, far, labels):
        written = [
            *(x.var(1), x.std(1), *torch.var_mean(x, 1), *torch.std_mean(x, 1, correction=0)),
            *(x.logsumexp(1), x.norm(dim=1), x.norm(1, 1), aten.norm(x, 2, [1]), far.std(1)),
        ]
        normalized = F.layer_norm(x, x.shape[1:]).softmax(1) * x.norm(math.inf)
        return written, F.cross_entropy(normalized, labels)

    x = torch.randn(8, 300, device=device)
    far = torch.tensor([-1.0, 0, 1]) * torch.tensor([[2.0**100], [2.0**-100]])
    inputs = x, far.to(device), torch.arange(8, device=device)
    with torchops.patch(strict=True):
        (results, _), (code,) = run_and_get_code(torch.compile(statistics, fullgraph=True), *inputs)
        assert_same_bytes(torch.cat(results), torch.cat(statistics(*inputs)[0]))
    assert results[-1].tolist() == [2.0**100, 2.0**-100]
    called = re.findall(r"= (?:torch\.ops\.aten|torchops_direct)\.(\w+)", code)
    assert sorted(called) == [
        *("linalg_vector_norm", "linalg_vector_norm", "logsumexp", "norm"),
        *("std", "std", "std_mean", "var", "var_mean"),
    ]
