"""The state of ``torch.load``."""

import traceback


def is_loading_without_data() -> bool:
    """Whether ``torch.load`` is reading a file in the format from before zip files.

    It fills tensors only after it has built every object, and tells no ``__setstate__`` so.
    """
    return any(
        (frame.f_globals.get("__name__"), frame.f_code.co_name)
        == ("torch.serialization", "_legacy_load")
        for frame, _ in traceback.walk_stack(None)
    )
