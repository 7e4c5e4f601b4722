"""Puts a difference into words: where it is, what caused it, and what to do."""

import textwrap

from .._text import plain, position
from .differences import Cause, Difference
from .trace import Call, Site

_EXPLANATIONS = {
    Cause.OPERATOR: (
        "the operator gave other bits for equal inputs",
        "Run under torchops.patch(), with deterministic=True (--deterministic) for the operators "
        "that it leaves to PyTorch. If it still differs, replace the operator. Between two "
        "machines or devices, only exact operators must agree.",
    ),
    Cause.GENERATOR: (
        "a random generator was not seeded",
        "Call torch.manual_seed() before this line, or seed the torch.Generator that it uses.",
    ),
    Cause.DATA: (
        "data came in different",
        "It was made outside the recorded operators. Seed NumPy and Python's random, give a loader "
        "a seeded generator, sort lists of files and sets, and keep the clock out of it.",
    ),
    Cause.ORDER: (
        "the calls came in another order",
        "Look for a loop over a set or a folder, and put sorted() around it; or for a branch on "
        "the clock or on an unseeded random number.",
    ),
    Cause.OUTSIDE: (
        "a kernel outside PyTorch's dispatcher changed a tensor",
        "Look between the two lines for a Triton kernel, an extension, a CUDA graph or a write "
        "through NumPy, and make it deterministic.",
    ),
    Cause.RECEIVED: (
        "a collective delivered other values",
        "If no other rank differs earlier, its order of summation varies: use "
        "torchops.distributed.",
    ),
    Cause.UNWRITTEN: (
        "a result depends on memory that no operator wrote",
        "Use torch.zeros in place of torch.empty. If a kernel outside PyTorch's dispatcher fills "
        "the tensor, it is that kernel which varies.",
    ),
}


def where(site: Site | None) -> str:
    return position(site.file, site.line) if site else "no Python line"


def signature(call: Call) -> str:
    def listed(shapes: list[str]) -> str:
        return ", ".join(shapes[:4]) + (f" and {len(shapes) - 4} more" if len(shapes) > 4 else "")

    text = f"{call.name}({listed([value.shape for value in call.inputs])})"
    outputs = [value.shape for value in call.outputs if value.storage]
    return plain(f"{text} -> {listed(outputs)}" if outputs else text)


def _explanation(difference: Difference) -> tuple[str, str]:
    a, b = (call and call.generator for call in difference.calls)
    if difference.cause is Cause.GENERATOR and a and b:
        if a[0] != b[0]:
            return (
                "the generators of two devices give different numbers",
                "Draw on the CPU in both runs, and copy the result to the device.",
            )
        if a[1] == b[1]:
            return (
                "a generator had the same seed, but had drawn other numbers before",
                "Give this line a torch.Generator of its own, or find the draws that only one run "
                "makes, perhaps in another thread.",
            )
    return _EXPLANATIONS[difference.cause]


def briefly(difference: Difference) -> str:
    call = difference.call
    return f"{plain(call.name)} at {where(call.site)}: {_explanation(difference)[0]}"


def in_full(difference: Difference, process: str, labels: tuple[str, str]) -> list[str]:
    call, (in_a, in_b) = difference.call, difference.calls
    cause, advice = _explanation(difference)
    rows = {"cause": cause, "operator": signature(call), "line": where(call.site)}
    if in_a is None or in_b is None:
        rows["operator"] += f", only in {labels[in_a is None]}"
    elif (signature(in_a), where(in_a.site)) != (signature(in_b), where(in_b.site)):
        rows[f"in {labels[1]}"] = f"{signature(in_b)} at {where(in_b.site)}"
    if "b" in call.flags:
        rows["line"] += ", in its backward pass"
    if difference.last_agreed is not None:
        agreed = difference.last_agreed
        rows["changed after"] = f"{plain(agreed.name)} at {where(agreed.site)}"
    if call.site and call.site.module:
        rows["module"] = plain(call.site.module)
    rows["step"] = str(call.step + 1)
    if process:
        rows["process"] = plain(process)
    width = max(map(len, rows)) + 2
    lines = [f"  {label + ':':{width}}{text}" for label, text in rows.items()]
    return lines + textwrap.wrap(advice, 90, initial_indent="  ", subsequent_indent="  ")
