"""The long statistical run that sets the rounds of randperm's Feistel network.

For each size it scores networks of 2, 4, ... rounds, and fails unless the number in use is at
least MARGIN times the least from which on every test passes. It is meant for a GPU:

    python bench/randperm_quality.py [--effort 8]
"""

import argparse
import math
import sys
from pathlib import Path

import torch

import torchops

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))
from permutation_reference import rounds_for
from shuffle_statistics import LIMIT, STATISTICS

MARGIN = 2
ROUNDS = [2, 4, 6, 8, 10, 12, 24]
# The smallest grids for 24 and for 12 rounds, primes near them, and powers of two.
WHOLE_SIZES = [1031, 33 * 32, 2**12, 2**16, 2**19 + 21, 513 * 1024, 2**24]
SPARSE_SIZES = [2**26, 2**32, 2**46, 2**62]
BATCH_ELEMENTS = 2**26
SEED = 1


def sample_of(n, rounds, batch, device):
    """Without `rounds`, the control: the order of random keys, which is how PyTorch shuffles."""
    count = min(max(BATCH_ELEMENTS // n, 2), 65535)
    if rounds is None:
        return torch.rand(count, n, dtype=torch.float64, device=device).argsort(1)
    return torch.ops.detops._permutation_batch(n, SEED, batch * count, count, rounds, device)


def grid_of(n):
    columns = 1 << (n - 1).bit_length() // 2
    return -(-n // columns), columns


def equal_pairs(keys):
    """Along the last dim. Groups of more than four, which only a weak network makes, count less."""
    keys = keys.sort().values
    return sum((keys[..., lag:] == keys[..., :-lag]).sum().item() for lag in (1, 2, 3))


def count_score(count, expected):
    return abs(count - expected) / math.sqrt(expected + 1)


def parallel_pairs(n, rounds, batches, device):
    """Pairs in one row or column that keep their displacement: a Feistel network's known bias.

    With all such pairs of every permutation, this is far sharper than the general statistics.
    """
    rows, columns = grid_of(n)
    cells = torch.arange(n, device=device, dtype=torch.int32).view(rows, columns)
    found = pairs = 0
    for batch in range(batches):
        images = sample_of(n, rounds, batch, device).int().view(-1, rows, columns)
        found += equal_pairs((images & -columns) | ((images - cells) & (columns - 1)))
        found += equal_pairs(((images - (cells & -columns)) % n).mT.contiguous())
        pairs += images.numel() * (rows + columns - 2) // 2
    return count_score(found, pairs / (n - 1))


def whole_scores(n, rounds, effort, device):
    sample = sample_of(n, rounds, 0, device)
    scores = {statistic.__name__: statistic(sample) for statistic in STATISTICS}
    if math.prod(grid_of(n)) == n:
        scores["parallel_pairs"] = parallel_pairs(n, rounds, effort, device)
    return scores


def sparse_scores(n, rounds, effort, device):
    """For a power of two too large to sample whole: flipping a bit favours no displacement."""
    rows, columns = grid_of(n)
    count = min(2**19 * effort, n // 64)
    distinct = torchops.Permutation(n // 2, SEED, device)[:count]

    def images(positions):
        if rounds is None:
            return torch.randint_like(positions, n)
        return torch.ops.detops._permutation_at(positions, n, SEED, 0, False, rounds)

    scores = {}
    for k in range(n.bit_length() - 1):
        lower = distinct + (distinct >> k << k)
        first, second = images(lower), images(lower + (1 << k))
        moves = (second // columns - first // columns) % rows * columns + (second - first) % columns
        scores[f"bit {k}"] = count_score(equal_pairs(moves), math.comb(count, 2) / (n - 1))
    return scores


def has_margin(n, score, effort, device):
    """Prints the worst score for each number of rounds, then for the control."""
    results = {rounds: score(n, rounds, effort, device) for rounds in [*ROUNDS, None]}
    worst = {rounds: max(scores.values()) for rounds, scores in results.items()}
    last_failed = max((rounds for rounds in ROUNDS if worst[rounds] >= LIMIT), default=0)
    failed = results.get(last_failed, {"": 0})
    cells = "".join(f"{value:9.3g}" for value in worst.values())
    print(
        f"{n:>20}{cells}{last_failed + 2:8}{rounds_for(n):6}  {max(failed, key=failed.get)}",
        flush=True,
    )
    return worst[None] < LIMIT and rounds_for(n) >= MARGIN * (last_failed + 2)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--effort", type=int, default=8, help="scales the sharpest tests' samples")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()
    torch.manual_seed(SEED)
    headings = "".join(f"{rounds:>9}" for rounds in [*ROUNDS, "control"])
    print(f"{'n, by rounds':>20}{headings}  passes  used  last to fail", flush=True)
    runs = [(n, whole_scores) for n in WHOLE_SIZES] + [(n, sparse_scores) for n in SPARSE_SIZES]
    short = [n for n, score in runs if not has_margin(n, score, options.effort, options.device)]
    if short:
        sys.exit(f"no margin of {MARGIN}× at n = {short}")


if __name__ == "__main__":
    main()
