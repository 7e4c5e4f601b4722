"""Records programs in the test's own process, and compares the traces."""

import re

import torchops
from torchops._recording import trace, verdict


def record_text(text, path, **names):
    """Runs the text as train.py, and returns its variables."""
    code = compile(text, "train.py", "exec")
    with torchops.record(path):
        exec(code, names)
    return names


def calls_in(path):
    (process,) = trace.read(path)
    return list(process.calls(0))


def compare(a, b, list_all=False):
    """Whether they agree, the text, and its labelled rows."""
    result = verdict.compare((a, b), ("a", "b"), list_all)
    text = "\n".join(result.lines)
    return result.agrees, text, dict(re.findall(r"^  ([a-z ]+): +(.*)$", text, re.M))
