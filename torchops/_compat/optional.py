"""Turns off one feature, and no more, where a library lacks a private name that it needs."""

import contextlib
import warnings
from collections.abc import Iterator


@contextlib.contextmanager
def optional_feature(feature: str) -> Iterator[None]:
    """Leave the block with a warning if it imports or looks up something that is gone."""
    try:
        yield
    except (AttributeError, ImportError) as error:
        message = f"torchops: {feature} is off, since this version lacks what it needs: {error}"
        warnings.warn(message, RuntimeWarning, stacklevel=3)
