"""Exact, order-independent scatters and reductions for PyTorch."""

import importlib
import pkgutil

from . import _extension  # noqa: F401  (imports torch and checks its version, so it comes first)

# isort: split
from . import _C  # noqa: F401

__version__ = "0.1.0"

for _info in pkgutil.iter_modules(__path__):
    if _info.name != "__main__":
        _module = importlib.import_module(f"{__name__}.{_info.name}")
        if _info.name.startswith("_"):
            globals().update({n: getattr(_module, n) for n in getattr(_module, "__all__", ())})
