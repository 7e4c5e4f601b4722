"""Running sums and losses through the patch, beside PyTorch and CUB."""

import ctypes

import pytest
import torch
import torch.nn.functional as F
from checks import check_exact, sample_positions
from nvcc import load_cuda_source

import torchops

# The shape, the dim, and the speed-up required.
SCANS = {
    "2^27": ((1 << 27,), 0, 0.9),
    "64x151936/1": ((64, 151_936), 1, 3),
    "262144x192/1": ((262_144, 192), 1, 6),
    "65536x512/0": ((65_536, 512), 0, 50),
}


def make_scan(name, device, scaled):
    shape, dim, _ = SCANS[name]
    x = torch.randn([scaled(size) for size in shape], device=device)
    return x.softmax(1) if name == "64x151936/1" else x, dim


def check_prefixes(result, x, dim):
    result, x = result.movedim(dim, -1), x.movedim(dim, -1)
    for *line, last in sample_positions(x.shape):
        check_exact(result[(*line, last)], x[tuple(line)][: last + 1])


def cub_scan(x):
    function = load_cuda_source("cub_scan.cu").scan_float32
    pointer = ctypes.c_void_p
    function.argtypes = [pointer, pointer, ctypes.c_int, pointer, ctypes.c_size_t, pointer]
    scratch = x.new_empty(1 << 22)

    def call():
        out = torch.empty_like(x)
        context = scratch.data_ptr(), scratch.nbytes, torch.cuda.current_stream().cuda_stream
        assert function(x.data_ptr(), out.data_ptr(), len(x), *context) == 0
        return out

    return call


@pytest.mark.parametrize("name", SCANS)
def test_cumsum(compare_patched, device, scaled, name, pytestconfig):
    x, dim = make_scan(name, device, scaled)
    with_cub = pytestconfig.option.peers and x.is_cuda and x.dim() == 1
    compare_patched(
        lambda: x.cumsum(dim),
        check=lambda result: check_prefixes(result, x, dim),
        peers={"cub": cub_scan(x)} if with_cub else {},
        floor_bytes=2 * x.nbytes,
        required=SCANS[name][2],
        strategy=torchops.explain("cumsum", x, dim).strategy,
    )


@pytest.mark.parametrize("name", SCANS)
@pytest.mark.parametrize("kind", ["wide", "cancelling"])
def test_cumsum_of_hard_data(compare, device, scaled, name, kind):
    normal, dim = make_scan(name, device, scaled)
    decades = 6 if kind == "wide" else 30
    x = normal * 10 ** torch.empty_like(normal).uniform_(-decades, decades)
    if kind == "cancelling":  # Each run of eight terms ends by taking back its first four.
        runs = x.movedim(dim, -1)[..., : x.size(dim) // 8 * 8].unflatten(-1, (-1, 8))
        runs[..., 4:] = -runs[..., :4]
    row = compare(
        lambda: torchops.cumsum(x, dim),
        check=lambda result: check_prefixes(result, x, dim),
        peers={"normal": lambda: torchops.cumsum(normal, dim)},
    )
    limit = 1.5 if kind == "wide" else 10
    row.require("time over normal data", row.ours / row.peers["normal"], at_most=limit)


@pytest.mark.parametrize(
    ("shape", "required"), [((8, 21, 512, 512), 2), ((8192, 1000), 0.7)], ids=["pixels", "tokens"]
)
def test_nll_loss(compare_patched, device, shape, required):
    scores = torch.randn(shape, device=device)
    labels = torch.randint(shape[1], (shape[0], *shape[2:]), device=device)
    terms = -scores.gather(1, labels.unsqueeze(1))
    compare_patched(
        lambda: F.nll_loss(scores, labels),
        check=lambda result: check_exact(result, terms, labels.numel()),
        floor_bytes=labels.numel() * 12,
        required=required,
    )


def test_ctc_loss_backward(compare_patched, device):
    x = torch.randn(500, 32, 32, device=device).log_softmax(2).requires_grad_()
    targets = torch.randint(1, 32, (32, 100), device=device)
    loss = F.ctc_loss(x, targets, [500] * 32, [100] * 32)

    def gradient():
        return torch.autograd.grad(loss, x, retain_graph=True)[0]

    expected = gradient()
    compare_patched(
        gradient,
        check=lambda result: torch.testing.assert_close(result, expected, rtol=0, atol=1e-5),
        required=1,
    )


@pytest.mark.parametrize("shape", [(1_000_000, 9), (16_384, 1000), (8, 1_000_000)], ids=str)
def test_median(compare_patched, device, shape):
    x = torch.randn(shape, device=device)
    expected = x.median(1).values
    compare_patched(
        lambda: x.median(1).values,
        check=lambda result: torch.testing.assert_close(result, expected, rtol=0, atol=0),
        required=0.7,
    )
