"""Checks that the extension suits this torch. Loading one that does not could crash."""

import importlib.util
import json
import warnings
from pathlib import Path

import torch

REBUILD = (
    "pip install --no-build-isolation --no-deps --no-cache-dir --force-reinstall <path to torchops>"
)


def build_record() -> dict[str, str]:
    """What the build wrote beside the extension: "torch", "cuda", "architectures", "warning"."""
    spec = importlib.util.find_spec(f"{__package__}._C")
    if spec is None:
        raise ImportError(
            f"torchops at {Path(__file__).parent} has no extension built for this Python. Run "
            "`./dev build` in that checkout, or leave it to import an installed torchops."
        )
    record = Path(f"{spec.origin}.json")
    # Tools that bundle applications copy libraries but not their neighbours.
    return dict(json.loads(record.read_text())) if record.exists() else {}


def check_torch() -> None:
    built = build_record()
    if not built:
        return
    same_release = built["torch"].split("+")[0] == torch.__version__.split("+")[0]
    same_cuda = built["cuda"].split(".")[0] in ("", (torch.version.cuda or "").split(".")[0])
    if not (same_release and same_cuda):
        raise ImportError(
            f"torchops was built against torch {built['torch']} (CUDA {built['cuda'] or 'unused'})"
            f", but this is torch {torch.__version__} (CUDA {torch.version.cuda or 'absent'}). "
            f"Rebuild it with `{REBUILD}`, or `./dev build` in a checkout."
        )
    if built.get("warning"):
        warnings.warn(built["warning"], stacklevel=1)


check_torch()
