"""The command line: ``python -m torchops {run,verify,record,compare,demo,bench,info}``."""

import argparse
import sys
from pathlib import Path

import torch

from . import _C
from ._running import run, verify
from ._tools import demo, info, quick_bench

# Their arguments may hold a program's own options.
_WITH_OWN_PARSER = {
    "run": (run.main, "run a program with PyTorch patched"),
    "verify": (verify.verify, "say whether a program repeats, and where it first does not"),
    "record": (verify.record, "write a trace of a program"),
    "compare": (verify.compare, "find the first difference between two traces"),
}


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not positive")
    return int(text)


def main(argv: list[str]) -> int:
    if argv and argv[0] in _WITH_OWN_PARSER:
        return _WITH_OWN_PARSER[argv[0]][0](argv[1:])

    parser = argparse.ArgumentParser("python -m torchops")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, (_, summary) in _WITH_OWN_PARSER.items():
        commands.add_parser(name, help=summary)
    commands.add_parser("info", help="print what a bug report needs")
    demo_parser = commands.add_parser("demo", help="k-means on a photograph, beside PyTorch")
    demo_parser.add_argument("image", nargs="?", type=Path, help="default: one of scikit-learn's")
    demo_parser.add_argument("--colours", type=positive, default=8)
    demo_parser.add_argument("--steps", type=positive, default=5)
    bench_parser = commands.add_parser("bench", help="a short speed comparison with PyTorch")
    bench_parser.add_argument("--rows", type=positive, help="default: 1e6 on a GPU, else 1e5")
    bench_parser.add_argument("--budget-ms", type=positive, default=100, help="for each timing")
    devices = ["cuda", "cpu"] if _C.with_cuda and torch.cuda.is_available() else ["cpu"]
    for command in (demo_parser, bench_parser):
        command.add_argument("--device", choices=devices, default=devices[0])

    options = parser.parse_args(argv)
    if options.command == "demo":
        return demo.main(options.image, options.colours, options.steps, options.device)
    if options.command == "bench":
        return quick_bench.main(options.device, options.rows, options.budget_ms)
    return info.main()


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
