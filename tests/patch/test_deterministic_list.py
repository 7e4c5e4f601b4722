"""Every operator that PyTorch's deterministic mode refuses runs under the patch, and repeats."""

import re

import pytest
import torch
import torch.nn.functional as F
from exact import assert_same_bytes

import torchops

BATCH, CHANNELS, SIDE = 2, 4, 12


def slots(x, count):
    """Few distinct values, so that atomics would collide."""
    return torch.arange(x.numel(), device=x.device).mul(7).remainder(count).view(x.shape)


def fractional(pool, dims):
    def call(x):
        samples = torch.full((BATCH, CHANNELS, dims), 0.3, device=x.device)
        return pool(x, 4, output_size=8, _random_samples=samples)

    return dims, call


def unpool(dims):
    function = getattr(F, f"max_unpool{dims}d")
    return dims, lambda x: function(x, slots(x, 5), 2)


def resize(mode, dims):
    return dims, lambda x: F.interpolate(x, scale_factor=2.5, mode=mode)


def reflect(dims):
    return dims, lambda x: F.pad(x, (7,) * 2 * dims, mode="reflect")


def ctc(x):
    log_probs = x.permute(2, 0, 1).log_softmax(2)
    return F.ctc_loss(log_probs, slots(x[:, 0, :5], 3) + 1, [SIDE] * BATCH, [5] * BATCH)


def bag(x):
    return F.embedding_bag(slots(x[0], 8), x.flatten(0, 1), mode="max")


# By the name in the docstring: the number of spatial dims of the input, and the call.
CALLS = {
    "AvgPool3d": [(3, lambda x: F.avg_pool3d(x, 3, 1))],
    "AdaptiveAvgPool2d": [(2, lambda x: F.adaptive_avg_pool2d(x, 29))],
    "AdaptiveAvgPool3d": [(3, lambda x: F.adaptive_avg_pool3d(x, 7))],
    "MaxPool3d": [(3, lambda x: F.max_pool3d(x, 3, 1))],
    "AdaptiveMaxPool2d": [(2, lambda x: F.adaptive_max_pool2d(x, 29))],
    "FractionalMaxPool2d": [fractional(F.fractional_max_pool2d, 2)],
    "FractionalMaxPool3d": [fractional(F.fractional_max_pool3d, 3)],
    **{f"MaxUnpool{dims}d": [unpool(dims)] for dims in (1, 2, 3)},
    "interpolate": [
        resize("linear", 1),
        resize("bilinear", 2),
        resize("bicubic", 2),
        resize("trilinear", 3),
    ],
    **{f"ReflectionPad{dims}d": [reflect(dims)] for dims in (1, 2, 3)},
    "NLLLoss": [(2, lambda x: F.nll_loss(x, slots(x[:, 0], CHANNELS)))],
    "CTCLoss": [(1, ctc)],
    "EmbeddingBag": [(1, bag)],
    "put_": [
        (2, lambda x: x.new_zeros(5).put_(slots(x, 5), x.detach())),
        (2, lambda x: x.new_zeros(5).put_(slots(x, 5), x, accumulate=True)),
    ],
    "histc": [(2, lambda x: torch.histc(x.detach(), 9, -2, 2))],
    "bincount": [(2, lambda x: torch.bincount(slots(x, 5).flatten(), x.detach().flatten()))],
    "median": [(2, lambda x: (x + (x.round() - x).detach()).median(2).values)],
    "grid_sample": [(2, lambda x: F.grid_sample(x, x[:, :2].movedim(1, 3), align_corners=True))],
    "cumsum": [(2, lambda x: x.flatten().cumsum(0))],
    "scatter_reduce": [
        (1, lambda x: x.new_ones(30).scatter_reduce(0, slots(x, 30).flatten(), x.flatten(), "prod"))
    ],
}


def test_the_cases_cover_the_docstring():
    text = torch.use_deterministic_algorithms.__doc__
    refused = text.split("operations will throw a")[1].split("In addition")[0]
    entries = [entry for entry in refused.split("* ")[1:] if not re.search("MPS|ROCm", entry)]
    names = {re.match(r":\w+:`[\w.]*?(\w+)`", entry)[1] for entry in entries}
    assert len(names) > 15
    assert names - {"resize_"} <= CALLS.keys()


def results(call, x):
    x = x.clone().requires_grad_()
    result = call(x)
    if not result.requires_grad:
        return [result]
    grad = torch.arange(result.numel(), device=x.device).sin().view(result.shape)
    return [result, *torch.autograd.grad(result, x, grad)]


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize(
    ("device", "compiled"),
    [
        ("cpu", False),
        pytest.param("cuda", False, marks=pytest.mark.cuda),
        pytest.param("cuda", True, marks=[pytest.mark.cuda, pytest.mark.slow]),
    ],
)
def test_it_runs_and_repeats(name, device, compiled):
    with torchops.patch(deterministic=True) as patch:
        for dims, call in CALLS[name]:
            x = torch.randn(BATCH, CHANNELS, *[SIDE] * dims, device=device)
            function = torch.compile(call) if compiled else call
            first = results(function, x)
            for _ in range(3):
                for pair in zip(results(function, x), first, strict=True):
                    assert_same_bytes(*pair)
    assert compiled or patch.served
    assert not patch.passed
