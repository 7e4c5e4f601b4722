"""Bad indices that CUDA kernels have recorded."""

import atexit
import sys

from . import _C

__all__ = ["raise_pending_errors"]


def raise_pending_errors() -> None:
    """Wait for the GPU, then raise ``IndexError`` if a torchops kernel met a bad index.

    CUDA calls never wait, so otherwise the error comes from the next call that sees it.
    """
    _C.raise_pending_errors()


@atexit.register
def _report_at_exit() -> None:
    try:
        raise_pending_errors()
    except IndexError as error:
        print(f"torchops: unraised IndexError: {error}", file=sys.stderr)
    except RuntimeError:
        pass  # A forked child or a lost context cannot wait, and has nothing of ours to report.
