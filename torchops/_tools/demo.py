"""k-means on the pixels of a photograph, with PyTorch's two modes and with torchops."""

import contextlib
import math
from collections.abc import Callable, Iterable
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from . import timing
from .kmeans import EXACT, STOCK, Method

REPEATS = 10
LONGEST_SIDE = 1024
# A float32 level k/255 is 0 or above 2^-8, so it is a whole number of these.
PIXEL_QUANTUM = Fraction(1, 2**31)

CONTENDERS: list[tuple[str, Method, Callable[[], contextlib.AbstractContextManager[None]]]] = [
    ("PyTorch", STOCK, contextlib.nullcontext),
    ("PyTorch, deterministic", STOCK, timing.torch_deterministic),
    ("torchops", EXACT, contextlib.nullcontext),
]


class Outcome(NamedTuple):
    sums_micros: float
    kmeans_micros: float
    error_ulps: float
    results_of_runs: int
    results_of_shuffles: int
    centres: Tensor


def load_pixels(path: Path | None) -> Tensor:
    """Height × width × RGB in [0, 1]. A large photograph is scaled down."""
    try:
        import numpy
        from PIL import Image

        if path is None:
            from sklearn.datasets import load_sample_image

            image = Image.fromarray(load_sample_image("china.jpg"))
        else:
            image = Image.open(path).convert("RGB")
    except ImportError as error:
        raise SystemExit(f"demo: {error}; run `pip install pillow scikit-learn`") from None
    except OSError as error:
        raise SystemExit(f"demo: cannot read the photograph: {error}") from None
    image.thumbnail((LONGEST_SIDE, LONGEST_SIDE))
    return torch.tensor(numpy.array(image), dtype=torch.float32) / 255


def distances(pixels: Tensor, centres: Tensor) -> Tensor:
    """Each operation is rounded apart, so the CPU and the GPU agree; a matmul would not."""
    red, green, blue = ((pixels[:, c, None] - centres[:, c]).square_() for c in range(3))
    return red.add_(green).add_(blue)


def cluster(method: Method, pixels: Tensor, centres: Tensor, steps: int) -> Tensor:
    for _ in range(steps):
        centres = method.means(centres, method.nearest(distances(pixels, centres)), pixels)
    return centres


def worst_error(sums: Tensor, labels: Tensor, pixels: Tensor) -> float:
    """In units of float32's last place. Rounding the exact sum alone costs up to a half."""
    quanta = (pixels.cpu() / float(PIXEL_QUANTUM)).long()
    totals = torch.zeros(sums.shape, dtype=torch.int64).index_add_(0, labels.cpu(), quanta)
    errors = []
    for found, total in zip(sums.flatten().tolist(), totals.flatten().tolist(), strict=True):
        exact = total * PIXEL_QUANTUM
        last_place = Fraction(2) ** (math.frexp(exact)[1] - 24)
        errors.append(abs(Fraction(found) - exact) / last_place)
    return float(max(errors))


def count_distinct(results: Iterable[Tensor]) -> int:
    return len({tuple(result.view(torch.int32).flatten().tolist()) for result in results})


def measure(method: Method, pixels: Tensor, start: Tensor, steps: int) -> Outcome:
    def run(points: Tensor = pixels) -> Tensor:
        return cluster(method, points, start, steps)

    generator = torch.Generator().manual_seed(0)
    orders = (torch.randperm(len(pixels), generator=generator) for _ in range(REPEATS))
    labels = distances(pixels, start).argmin(1)
    runs = [run() for _ in range(REPEATS)]
    return Outcome(
        sums_micros=timing.micros(lambda: method.sums(start, labels, pixels)),
        kmeans_micros=timing.warm_micros(run, budget_ms=60),
        error_ulps=worst_error(method.sums(start, labels, pixels), labels, pixels),
        results_of_runs=count_distinct(runs),
        results_of_shuffles=count_distinct(
            run(pixels[order.to(pixels.device)]) for order in orders
        ),
        centres=runs[0].cpu(),
    )


def main(path: Path | None, colours: int, steps: int, device: str) -> int:
    image = load_pixels(path)
    pixels = image.reshape(-1, 3)
    start = pixels[
        torch.randint(len(pixels), (colours,), generator=torch.Generator().manual_seed(0))
    ]
    print(
        f"k-means on {path or 'china.jpg'} ({image.shape[1]} × {image.shape[0]} pixels): "
        f"{colours} colours, {steps} steps\n{timing.device_name(device)}, torch {torch.__version__}"
        f"\n\n{'':22}{'time of':>11}{'time of':>11}{'error of':>12}{'different results in':>24}"
        f"\n{'':22}{'the sums':>11}{'k-means':>11}{'the sums':>12}"
        f"{f'{REPEATS} runs':>11}{f'{REPEATS} shuffles':>13}"
    )
    for name, method, mode in CONTENDERS:
        with mode():
            outcome = measure(method, pixels.to(device), start.to(device), steps)
        print(
            f"{name:22}{outcome.sums_micros:8,.0f} µs{outcome.kmeans_micros / 1e3:8,.1f} ms"
            f"{outcome.error_ulps:8,.1f} ulp{outcome.results_of_runs:11}"
            f"{outcome.results_of_shuffles:13}",
            flush=True,
        )
    print("\nThe error is the worst against exact arithmetic; rounding once costs up to 0.5 ulp.")
    agreed = outcome.results_of_runs == outcome.results_of_shuffles == 1
    if device != "cpu":
        same = count_distinct([outcome.centres, cluster(EXACT, pixels, start, steps)]) == 1
        print(f"torchops gives {'the same bits' if same else 'DIFFERENT bits'} on the CPU.")
        agreed &= same
    return 0 if agreed else 1
