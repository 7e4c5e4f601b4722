"""Skips for what some supported releases of torch lack."""

import pytest
import torch

# From 2.16 torch has neither torch.jit.script nor torch.jit.trace.
HAS_TORCHSCRIPT = hasattr(torch.jit, "script")
needs_torchscript = pytest.mark.skipif(not HAS_TORCHSCRIPT, reason="this torch has no TorchScript")


def import_geometric(name):
    if not HAS_TORCHSCRIPT:
        pytest.skip("PyTorch Geometric 2.8 needs TorchScript to import", allow_module_level=True)
    return pytest.importorskip(name)
