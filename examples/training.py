"""Shared by the model examples: train several times from one seed and count the outcomes."""

import argparse
import contextlib
import hashlib

import torch

import torchops


@contextlib.contextmanager
def deterministic(fill_memory=True):
    """PyTorch's own deterministic mode."""
    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = fill_memory
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)
        torch.utils.deterministic.fill_uninitialized_memory = True


class Trainer:
    """`build(device)` returns a model, and a function that takes the model and gives its loss."""

    def __init__(self, build, device, compiled=False):
        torch.manual_seed(0)
        self.model, self.loss_of = build(device)
        self.forward = torch.compile(self.model) if compiled else self.model
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=3e-3)

    def step(self):
        self.optimizer.zero_grad()
        loss = self.loss_of(self.forward)
        loss.backward()
        self.optimizer.step()
        return loss.detach()

    def digest(self):
        """A hash of every byte of the weights."""
        weights = [p.detach().cpu().flatten().view(torch.uint8) for p in self.model.parameters()]
        return hashlib.sha256(torch.cat(weights).numpy()).hexdigest()[:16]


def parse_options(description, models):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--model", choices=models, action="append", help="default: all")
    return parser.parse_args()


def main(description, models, patched=torchops.patch):
    """Exits with an error unless all patched runs of a model end in the same weights."""
    options = parse_options(description, models)
    unrepeatable = []
    for name in options.model or models:
        for label, mode in (("stock", contextlib.nullcontext), ("patched", patched)):
            digests = set()
            for _ in range(options.runs):
                with mode():
                    trainer = Trainer(models[name], options.device)
                    losses = [trainer.step() for _ in range(options.steps)]
                digests.add(trainer.digest())
            print(
                f"{name:12} {label:8} loss {losses[0]:.4f} -> {losses[-1]:.4f}, "
                f"{len(digests)} different result(s) in {options.runs} runs"
            )
            if label == "patched" and len(digests) > 1:
                unrepeatable.append(name)
    if unrepeatable:
        raise SystemExit(f"patched runs differ: {', '.join(unrepeatable)}")
