"""The patch under torch.compile. All that uses the private API of Inductor is in here.

Inductor has no public way to keep an operator out of its generated kernels.
"""

from . import compile_hook  # noqa: F401  (registers its hook)
