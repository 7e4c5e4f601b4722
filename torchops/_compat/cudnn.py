"""cuDNN's global settings."""

from typing import Any

import torch


def benchmark_setters() -> list[tuple[Any, str]]:
    """The owner and name of each function through which Python switches cuDNN's benchmarking.

    The public flag can be set, but not locked. Its property holds its own reference to the setter.
    """
    flag = vars(type(torch.backends.cudnn))["benchmark"]
    return [(flag, "setter"), (torch._C, "_set_cudnn_benchmark")]
