"""Trains a compiled GCN in separate processes, each with empty compiler caches."""

import contextlib
import multiprocessing
import os
import tempfile

from graph_networks import MODELS
from training import Trainer, parse_options

import torchops


def train(name, patched, options):
    with tempfile.TemporaryDirectory() as cache:
        os.environ.update(TORCHINDUCTOR_CACHE_DIR=cache, TRITON_CACHE_DIR=cache)
        with torchops.patch() if patched else contextlib.nullcontext():
            trainer = Trainer(MODELS[name], options.device, compiled=True)
            for _ in range(options.steps):
                trainer.step()
        return trainer.digest()


if __name__ == "__main__":
    options = parse_options(__doc__, MODELS)
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # The runs themselves fill the cores.
    workers = min(options.runs, os.cpu_count())
    with multiprocessing.get_context("spawn").Pool(workers, maxtasksperchild=1) as pool:
        for name in options.model or ["gcn"]:
            runs = [(name, patched, options) for patched in (True, False)] * options.runs
            digests = pool.starmap(train, runs, chunksize=1)
            patched, stock = len(set(digests[::2])), len(set(digests[1::2]))
            print(f"{name}: {stock} stock and {patched} patched result(s) in {options.runs} runs")
            if patched > 1:
                raise SystemExit(f"patched runs differ: {name}")
