"""Draws an SVG of speeds relative to PyTorch's default from saved runs of the perf suite."""

import argparse
import math
from dataclasses import replace
from html import escape
from pathlib import Path

from report import figure, load

WIDTH, LEFT, RIGHT, TOP, BOTTOM, ROW, BAR = 760, 170, 55, 74, 32, 27, 10
OURS, DETERMINISTIC, INK, GRID = "#0b6bcb", "#d9822b", "#24292f", "#e1e4e8"


def text(x, y, content, anchor="start", size=12):
    return (
        f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" font-size="{size}">'
        f"{escape(content)}</text>"
    )


def box(x, y, width, height, colour):
    return (
        f'<rect x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height:.1f}" fill="{colour}"/>'
    )


def draw(title, machine, rows):
    speeds = [
        {OURS: row.speedup, DETERMINISTIC: row.deterministic and row.torch / row.deterministic}
        for row in rows
    ]
    logs = [0, *(math.log10(speed) for pair in speeds for speed in pair.values() if speed)]
    low, high = min(logs) - 0.35, max(logs) + 0.05  # room for the labels
    height = TOP + ROW * len(rows) + BOTTOM

    def x_of(speed):
        return LEFT + (math.log10(speed) - low) / (high - low) * (WIDTH - LEFT - RIGHT)

    parts = [
        box(0, 0, WIDTH, height, "#fff"),
        text(16, 24, f"{title}: speed relative to PyTorch's default (log scale)", size=15),
        text(16, 42, f"{machine['device']}, torch {machine['torch']}"),
        box(16, 52, BAR, BAR, OURS),
        text(31, 61, "torchops, exact"),
        box(146, 52, BAR, BAR, DETERMINISTIC),
        text(161, 61, "PyTorch's deterministic mode"),
    ]
    for power in range(math.ceil(low), math.floor(high) + 1):
        x = x_of(10**power)
        parts.append(box(x - 0.5, TOP - 4, 1, ROW * len(rows) + 4, GRID if power else INK))
        parts.append(text(x, height - 14, f"{10**power:g}×", "middle"))
    for number, (row, pair) in enumerate(zip(rows, speeds, strict=True)):
        top = TOP + ROW * number
        parts.append(text(LEFT - 10, top + BAR + 4, row.name, "end"))
        for y, (colour, speed) in zip((top, top + BAR + 1), pair.items(), strict=True):
            if speed:
                x, origin = x_of(speed), x_of(1)
                parts.append(box(min(x, origin), y, abs(x - origin), BAR, colour))
                end, anchor = (x + 4, "start") if speed >= 1 else (x - 4, "end")
                parts.append(text(end, y + BAR - 1, f"{figure(speed)}×", anchor, size=10))
    body = "\n".join(parts)
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" width="{WIDTH}" '
        f'height="{height}" font-family="sans-serif" fill="{INK}">\n{body}\n</svg>\n'
    )


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reports", nargs="+", help="a later file's row replaces an earlier one's")
    parser.add_argument("--group", action="append", help="GROUP[:NOTE]; default: scatter_add")
    parser.add_argument("--title", help="default: the first group")
    parser.add_argument("--output", "-o", type=Path, required=True)
    options = parser.parse_args(argv)
    machine, rows = load(*options.reports)
    groups = [group.partition(":") for group in options.group or ["scatter_add"]]
    drawn = []
    for group, _, note in groups:
        chosen = [row for row in rows if row.group == group and row.speedup]
        if not chosen:
            parser.error(f"no rows in the group {group!r}")
        chosen.sort(key=lambda row: -row.speedup)
        drawn += [replace(row, name=f"{row.name}, {note}") if note else row for row in chosen]
    options.output.write_text(draw(options.title or groups[0][0], machine, drawn))


if __name__ == "__main__":
    main()
