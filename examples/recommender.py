"""Predicts a click from an item and a weighted history, on synthetic data with popular items."""

import torch
import torch.nn.functional as F
from torch import nn
from training import main

ITEMS, USERS, WIDTH = 20_000, 4096, 64


class Recommender(nn.Module):
    def __init__(self):
        super().__init__()
        self.item = nn.Embedding(ITEMS, WIDTH)
        self.weighted = nn.EmbeddingBag(ITEMS, WIDTH, mode="sum")
        self.typical = nn.EmbeddingBag(ITEMS, WIDTH, mode="mean", padding_idx=0)
        self.head = nn.Sequential(nn.Linear(3 * WIDTH, 128), nn.ReLU(), nn.Linear(128, 1))

    def forward(self, item, history, offsets, recency):
        bags = self.weighted(history, offsets, recency), self.typical(history, offsets)
        return self.head(torch.cat([self.item(item), *bags], dim=1)).squeeze(1)


def popular_items(count):
    return (ITEMS ** torch.rand(count) - 1).long()


def build(device):
    lengths = torch.randint(1, 64, (USERS,))
    history = popular_items(int(lengths.sum()))
    item = popular_items(USERS)
    offsets = lengths.cumsum(0) - lengths
    clicked = (item % 3 == history[offsets] % 3).float().to(device)
    inputs = [tensor.to(device) for tensor in (item, history, offsets, torch.rand(len(history)))]
    model = Recommender().to(device)
    return model, lambda model: F.binary_cross_entropy_with_logits(model(*inputs), clicked)


MODELS = {"recommender": build}

if __name__ == "__main__":
    main(__doc__, MODELS)
