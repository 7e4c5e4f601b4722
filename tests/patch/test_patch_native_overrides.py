"""The patch stays above the overrides that PyTorch registers itself, in torch._native."""

import os
import subprocess
import sys

import pytest

pytest.importorskip("torch._native.registry")

# PyTorch's real overrides need a GPU and its kernel compilers, so one stands in for them. It cannot
# be taken out of the registry again, hence the process.
PROGRAM = """
import torch, torchops
from torch._native import registry

def is_chosen(self, *rest, **options):
    return self.shape == (3,)

def marker(self, *rest, **options):
    return torch.tensor(7.0)

def sums():
    terms = [1e8, 1.0, -1e8]
    return [torch.tensor(x).sum(0).item() for x in (terms, [*terms, 0.0])]

def toggle():
    torch.backends.python_native.disable_operations("sum.dim_IntList")
    yield
    torch.backends.python_native.enable_operations("sum.dim_IntList")
    yield

registry.register_op_override("stand_in", "aten", "sum.dim_IntList", "CPU", is_chosen, marker)
stock = sums()
assert stock != [1, 1]
for _ in range(2):  # The second patch starts above the override, and the first without it.
    with torchops.patch(strict=True) as patch:
        for _ in toggle():
            assert sums() == [1, 1]
    assert patch.served["sum"] == 4
    assert sums() == [7, stock[1]]
"""


@pytest.mark.slow
def test_toggling_native_overrides_keeps_the_patch_on_top():
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", PROGRAM], env=environment, check=True)
