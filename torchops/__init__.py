"""Exact, order-independent scatters and reductions for PyTorch."""

import importlib
import pkgutil

import torch  # noqa: F401  (loads the libraries that the extension links to)

from . import _C  # noqa: F401

for _info in pkgutil.iter_modules(__path__):
    if _info.name != "__main__":
        _module = importlib.import_module(f"{__name__}.{_info.name}")
        if _info.name.startswith("_"):
            globals().update({n: getattr(_module, n) for n in getattr(_module, "__all__", ())})
