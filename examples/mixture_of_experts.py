"""A small Mixtral from `transformers`, in bfloat16, learning the bytes of a Python module."""

import argparse
import contextlib
import functools
from pathlib import Path

import torch
from training import deterministic, main
from transformers import MixtralConfig, MixtralForCausalLM

import torchops


@contextlib.contextmanager
def complete_recipe():
    """Attention's backward pass is not ours to replace; PyTorch's deterministic mode fixes it."""
    with torchops.patch() as patch, deterministic(fill_memory=False):
        yield patch


def build(device, experts):
    config = MixtralConfig(
        vocab_size=256,
        hidden_size=256,
        intermediate_size=512,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        num_local_experts=8,
        num_experts_per_tok=4,
        output_router_logits=True,
        use_cache=False,
        experts_implementation=experts,
    )
    model = MixtralForCausalLM(config).to(device, torch.bfloat16)
    text = Path(argparse.__file__).read_bytes()[: 8 * 512]
    tokens = torch.tensor(list(text), device=device).view(8, 512)
    return model, lambda model: model(tokens, labels=tokens).loss


MODELS = {
    "moe": functools.partial(build, experts="grouped_mm"),
    "moe-loop": functools.partial(build, experts="eager"),  # one index_add_ for each expert
}

if __name__ == "__main__":
    main(__doc__, MODELS, patched=complete_recipe)
