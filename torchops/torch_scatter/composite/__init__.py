"""Functions made of scatters and elementwise steps.

The sums are exact, so no result depends on the order of the updates. ``exp`` and ``log`` are
PyTorch's, whose last bits differ between the CPU and the GPU.
"""

from .logsumexp import scatter_logsumexp
from .softmax import scatter_log_softmax, scatter_softmax
from .std import scatter_std

__all__ = ["scatter_log_softmax", "scatter_logsumexp", "scatter_softmax", "scatter_std"]
