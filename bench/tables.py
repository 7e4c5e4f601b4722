"""Prints saved runs of the perf suite as Markdown, a table for each group of rows."""

import argparse

from report import figure, load, mean_speedup


def micros(value):
    return "" if value is None else f"{value:,.0f}" if value >= 100 else figure(value)


def times(value):
    return "" if value is None else f"{figure(value)}×"


def cells(row, peers):
    return {
        "Workload": row.name,
        "torchops": micros(row.ours),
        "PyTorch": micros(row.torch),
        "Speed-up": times(row.speedup),
        "Deterministic": micros(row.deterministic),
        "Speed-up over it": times(row.deterministic_speedup),
        **{f"`{peer}`": micros(row.peers.get(peer)) for peer in peers},
        "Floor": micros(row.floor),
        "Scratch MB": "" if row.megabytes is None else figure(row.megabytes),
        "Strategy": row.strategy,
        "Missed": "; ".join(row.misses),
    }


def table(rows):
    peers = dict.fromkeys(peer for row in rows for peer in row.peers)
    body = [cells(row, peers) for row in rows]
    columns = [column for column in body[0] if any(line[column] for line in body)]
    rule = ["---" if column in ("Workload", "Strategy", "Missed") else "--:" for column in columns]
    lines = [columns, rule, *([line[column] for column in columns] for line in body)]
    text = "\n".join(f"| {' | '.join(line)} |" for line in lines)
    if len(rows) > 1 and all(row.speedup for row in rows):
        text += f"\n\nGeometric mean speed-up: {times(mean_speedup(rows))}."
    return text


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reports", nargs="+", help="a later file's row replaces an earlier one's")
    parser.add_argument("--group", action="append", help="default: all")
    options = parser.parse_args(argv)
    machine, rows = load(*options.reports)
    print(
        f"{machine['device']}, torch {machine['torch']}, copying "
        f"{figure(machine['copy_bytes_per_micro'] / 1e3)} GB/s. Times are µs per call."
    )
    for group in options.group or dict.fromkeys(row.group for row in rows):
        chosen = [row for row in rows if row.group == group]
        if not chosen:
            parser.error(f"no rows in the group {group!r}")
        print(f"\n### {group}\n\n{table(chosen)}")


if __name__ == "__main__":
    main()
