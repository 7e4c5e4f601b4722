"""Keeps the statistics that a program wrote from being decomposed into sums that round twice.

``var`` and ``var_mean`` are not here: layer norms decompose into them, so lowering.py tells those
apart node by node.
"""

from collections.abc import Callable
from typing import Any

import torch

aten = torch.ops.aten

_NORMS = (
    aten.linalg_vector_norm.default,
    aten.norm.Scalar,
    aten.norm.ScalarOpt_dim,
    aten.norm.ScalarOpt_dim_dtype,
    aten.norm.ScalarOpt_dtype,
)
OPERATORS = {aten.std.correction, aten.std_mean.correction, aten.logsumexp.default, *_NORMS}


def _unless_served(decompose: Callable[..., Any]) -> Callable[..., Any]:
    def rule(x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        order = args[0] if args else None
        return NotImplemented if order in (None, 1, 2) else decompose(x, *args, **kwargs)

    return rule


def rules_for_other_norms(table: dict[Any, Callable[..., Any]]) -> dict[Any, Callable[..., Any]]:
    """Decompositions of the norms that the patch does not serve, so that those stay fused."""
    return {op: _unless_served(table[op]) for op in _NORMS if op in table}
