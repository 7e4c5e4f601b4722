"""PyTorch's private Python API, apart from what a folder of ``_patching`` needs for its library.

Each use is one function that serves one feature, says why no public API will do, and has a test in
tests/compat. It looks the private name up when it is called, never on import, so that a name that
PyTorch drops can be handled there, for that feature alone.
"""
