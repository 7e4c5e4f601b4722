"""What it costs to raise a bad index before the optimizer step: python bench/bad_index_cost.py

Times patched training steps on CUDA with and without the step's wait, and with and without the
guards on PyTorch's lookups. The variants take turns, and each figure is a median.
"""

import statistics
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch.optim.optimizer import _global_optimizer_pre_hooks as step_hooks

import torchops
from torchops import _C

Step = Callable[[], object]


def microseconds(step: Step, repeats: int) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        step()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / repeats * 1e6


def training(shapes: list[tuple[int, int]], loss: Callable[..., torch.Tensor]) -> Step:
    weights = [torch.randn(shape).mul_(0.01).requires_grad_() for shape in shapes]
    optimizer = torch.optim.AdamW(weights, lr=1e-5)

    def step() -> None:
        optimizer.zero_grad()
        loss(*weights).backward()
        optimizer.step()

    return step


def graph_network(nodes: int, edges: int, width: int) -> Step:
    features, (source, target) = torch.randn(nodes, width), torch.randint(nodes, (2, edges))
    slots = target[:, None].expand(-1, width)

    def loss(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
        x = torch.zeros_like(features).index_add_(0, target, (features @ first)[source]).relu()
        x = torch.zeros_like(x).scatter_add_(0, slots, (x @ second).index_select(0, source))
        return x.square().mean()

    return training([(width, width)] * 2, loss)


def language_model(tokens: int, width: int) -> Step:
    """Begins with an embedding, whose scatter ends the backward pass, and routes rows."""
    words, order = torch.randint(30_000, (tokens,)), torch.randperm(tokens)

    def loss(table: torch.Tensor, *layers: torch.Tensor) -> torch.Tensor:
        x = F.embedding(words, table)
        for layer in layers:
            x = x + F.gelu(x @ layer)
        routed = torch.empty_like(x)
        routed[order] = x
        return routed.square().mean()

    return training([(30_000, width), *[(width, width)] * 8], loss)


def slowdown(step: Step, switch: Callable[[bool], object], repeats: int, rounds: int) -> float:
    def timed(enabled: bool) -> float:
        switch(enabled)
        return microseconds(step, repeats)

    ratios = []
    for _ in range(rounds):  # In this order, a steady drift cancels.
        off, on, on_again, off_again = map(timed, (False, True, True, False))
        ratios.append((on + on_again) / (off + off_again))
    switch(True)
    return statistics.median(ratios) - 1


def compare(name: str, step: Step, repeats: int, rounds: int) -> None:
    hooks = dict(step_hooks)

    def switch_wait(enabled: bool) -> None:
        step_hooks.update(hooks) if enabled else step_hooks.clear()

    step()
    base = microseconds(step, 2 * repeats)
    wait = slowdown(step, switch_wait, repeats, rounds)
    guards = slowdown(step, _C.guard_backward_lookups, repeats, rounds // 2)
    print(f"{name}: step {base:.0f} µs, wait {wait:+.2%}, guards {guards:+.2%}")


def main() -> None:
    torch.set_default_device("cuda")
    x, index = torch.ones(64, 8), torch.arange(64)

    def calls() -> str:
        steps = (lambda: torchops.index_add(x, 0, index, x), lambda: x.index_select(0, index))
        return ", ".join(f"{min(microseconds(s, 300) for _ in range(8)):.2f} µs" for s in steps)

    models = [
        ("graph network, 10k edges", graph_network(2_700, 10_000, 64), 1, 200),
        ("graph network, 2M edges", graph_network(200_000, 2_000_000, 64), 5, 4),
        ("language model, 16k tokens", language_model(16_384, 512), 5, 4),
    ]
    torch.set_default_device(None)
    print("index_add and index_select, unpatched and before any step:", calls())
    with torchops.patch():
        models[0][1]()
        print("patched, and with the mark that a step waits for:", calls())
        for model in models:
            compare(*model)


if __name__ == "__main__":
    main()
