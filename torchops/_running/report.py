"""The report of ``run``, from the files that the program's processes left."""

import json
import struct
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

from .._text import plain, position

_ROW = struct.Struct("qq16s352s640s")  # TallyRow of csrc/ops/patch/tally.cpp
_TITLES = {
    "served": "served by torchops",
    "passed": "passed on to PyTorch",
    "fused": "graph layers fused",
    "unfused": "graph layers left unfused",
    "varies": "non-deterministic PyTorch operators",
    "varies on CUDA": "ran on the CPU, and would not repeat on CUDA",
    "rounds": "sums that stayed PyTorch's, whose bits depend on the machine",
    "third party": "third-party operators, unchecked",
}
_SHOWN_ONLY_WITH_ENTRIES = ("fused", "unfused", "varies on CUDA")


def _rows(tally: Path) -> Iterator[tuple[str, str, int, str]]:
    with tally.open("rb") as rows:
        while row := rows.read(_ROW.size):
            count, line, *texts = _ROW.unpack(row)
            if count == 0:
                return
            section, entry, file = (text.rstrip(b"\0").decode(errors="replace") for text in texts)
            yield section, entry, count, position(file, line) if file else ""


def unpatched_processes(folder: Path) -> list[str]:
    words = [json.loads(path.read_text()) for path in folder.glob("*.unpatched")]
    return sorted({plain(f"{' '.join(command)}: {reason}") for command, reason in words})


def report(folder: Path) -> str:
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    sites: dict[tuple[str, str], str] = {}
    # A child that is still starting may not have written its name yet.
    named = [(json.loads(path.read_text() or '"?"'), path) for path in folder.glob("*.name")]
    for _, path in sorted(named):
        for section, entry, count, site in _rows(path.with_suffix(".tally")):
            counts[section][entry] += count
            sites.setdefault((section, entry), site)

    lines = ["torchops report"]
    for section, title in _TITLES.items():
        entries = sorted(counts[section].items(), key=lambda item: (-item[1], item[0]))
        if entries or section not in _SHOWN_ONLY_WITH_ENTRIES:
            lines.append(f"  {title}:" if entries else f"  {title}: none")
        width = min(max((len(entry) for entry, _ in entries), default=0), 40)
        for entry, count in entries:
            lines.append(
                f"  {count:>10,}  {plain(entry):{width}}  {sites[section, entry]}".rstrip()
            )
    if len(named) > 1:
        names = sorted(plain(name.removeprefix("main > ")) for name, _ in named)
        more = f" and {len(names) - 16} more" if len(names) > 16 else ""
        lines.append(f"  patched processes: {', '.join(names[:16])}{more}")
    if unpatched := unpatched_processes(folder):
        lines += ["  processes that ran unpatched:", *(f"    {line}" for line in unpatched)]
    return "\n".join(lines)
