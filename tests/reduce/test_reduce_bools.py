"""A bool is true for any byte but 0. Pillow's mode `1` gives 255, and a view of uint8 anything."""

import pytest
import torch
from exact import assert_same_bytes
from reduce_reference import ARGREDUCE, LAYOUTS, STRATEGIES, moved, run

import torchops
from torchops._routing import force_strategy

CALLS = [
    *((reduce, {}) for reduce in ["sum", "prod", "amax", "amin", "any", "all", *ARGREDUCE]),
    ("nansum", {"dtype": torch.int16}),
    ("mean", {"dtype": torch.float32}),
    ("prod", {"dtype": torch.float64}),
]


@pytest.mark.parametrize("falses", [0, 0.3, 0.95])
def test_every_true_byte_counts_as_one(device, falses):
    def data(shape):
        return torch.randint(1, 256, shape, dtype=torch.uint8) * (torch.rand(shape) >= falses)

    for name in ["rows", "odd rows", "short rows", "columns", "odd columns", "stepped"]:
        raw, dim = LAYOUTS[name](data)
        x = moved(raw, device).view(torch.bool)
        for reduce, options in CALLS:
            expected = run(raw != 0, dim, reduce, **options)
            for strategy in STRATEGIES[device]:
                with force_strategy(strategy):
                    for pair in zip(run(x, dim, reduce, **options), expected, strict=True):
                        assert_same_bytes(*pair)


def test_under_the_patch(device):
    x = torch.tensor([0, 1, *[255] * 15], dtype=torch.uint8, device=device).view(torch.bool)
    with torchops.patch(strict=True):
        assert x.sum().item() == 16
        assert x.max(0).indices.item() == 1
