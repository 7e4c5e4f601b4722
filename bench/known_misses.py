"""The targets that are missed today, so that a run fails only on something new or worse.

A miss is printed and saved whether or not it is listed. Delete its line once the target holds.
"""

# A figure this close to its bound is a tie, which either side may win in any run.
TIE = 0.05
# How far a known figure may drift.
DRIFT = 0.15

# (device, group, row, what is required): the figure on an H100, or on its host's cores
KNOWN_MISSES = {
    ("cuda", "eager_step", "moe-loop", "speedup"): 0.91,
    ("cuda", "sweep", "scatter", "share near the best strategy"): 0.92,
    ("cuda", "sweep", "scatter", "least speed beside PyTorch's default"): 0.33,
    ("cuda", "sweep", "scatter", "share near PyTorch's default"): 0.989,
    ("cuda", "sweep", "scatter", "least speed beside PyTorch's deterministic mode"): 0.79,
    ("cuda", "sweep", "scatter", "share near PyTorch's deterministic mode"): 0.974,
    ("cuda", "sweep", "everyday", "least speed beside PyTorch's default"): 0.44,
    ("cuda", "sweep", "everyday", "share near PyTorch's default"): 0.89,
    ("cuda", "everyday", "add-4", "speedup"): 0.55,
    ("cuda", "everyday", "add-1", "speedup"): 0.79,
    ("cuda", "molecules", "gcn", "speedup"): 0.95,
    ("cuda", "molecules", "gin", "speedup"): 0.91,
    ("cuda", "molecules", "gatv2", "speedup"): 0.87,
    ("cuda", "sampled_neighbourhoods", "gcn", "speedup"): 0.94,
    ("cuda", "sampled_neighbourhoods", "sage", "speedup"): 0.90,
    ("cuda", "sampled_neighbourhoods", "gin", "speedup"): 0.93,
    ("cuda", "sampled_neighbourhoods", "gatv2", "speedup"): 0.92,
    ("cuda", "cumsum", "2^27", "speedup"): 0.73,
    ("cuda", "nll_loss", "tokens", "speedup"): 0.63,
    ("cuda", "backward", "gnn-small", "time over sum's"): 8.2,
    ("cpu", "growth", "scalar-100m", "time over a tenth's"): 17.1,
    ("cpu", "growth", "scalar-zipf", "time over a tenth's"): 18.0,
    ("cpu", "growth", "scalar-1m", "time over a tenth's"): 18.4,
    ("cpu", "growth", "gnn-uniform", "time over a tenth's"): 12.1,
    ("cpu", "everyday", "bags", "speedup"): 0.19,
    ("cpu", "everyday", "csr-mv", "speedup"): 0.29,
    # On two cores of an AMD EPYC
    ("cpu", "everyday", "bags-weighted", "speedup"): 0.27,
}


def is_excused(key, value, *, at_least=None, at_most=None, tie=TIE, drift=DRIFT):
    """Whether `value`, which misses one of the bounds, is a tie or no worse than is known."""
    known = KNOWN_MISSES.get(key)
    if at_least is not None and not value >= at_least:
        return value >= at_least * (1 - tie) or (known is not None and value >= known * (1 - drift))
    return value <= at_most * (1 + tie) or (known is not None and value <= known * (1 + drift))
