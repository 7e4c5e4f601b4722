"""Exact, order-independent scatters and reductions for PyTorch.

Importing the package registers ``torch.ops.detops``.
"""

from . import _extension  # noqa: F401  (imports torch and checks its version, so it comes first)

# isort: split
from . import _integrations, distributed, torch_scatter  # noqa: F401
from ._errors import raise_pending_errors
from ._exact_sum import ExactSum
from ._grouping import Grouping
from ._patching import Patch, patch, unpatch
from ._randperm import Permutation, PermutationSampler, randperm
from ._recording import record
from ._reduce import argreduce, reduce_axis
from ._routing import Plan, explain
from ._scan import cumsum
from ._scatter import det_scatter, index_add, index_put, index_reduce, scatter_add

__version__ = "0.1.0"

__all__ = [
    "ExactSum",
    "Grouping",
    "Patch",
    "Permutation",
    "PermutationSampler",
    "Plan",
    "argreduce",
    "cumsum",
    "det_scatter",
    "distributed",
    "explain",
    "index_add",
    "index_put",
    "index_reduce",
    "patch",
    "raise_pending_errors",
    "randperm",
    "record",
    "reduce_axis",
    "scatter_add",
    "torch_scatter",
    "unpatch",
]
