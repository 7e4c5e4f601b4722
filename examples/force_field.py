"""A float64 message-passing potential fitted to Morse forces. Its loss needs a double backward."""

import torch
import torch.nn.functional as F
from torch import nn
from training import main

SIDE, CUTOFF, BASIS, WIDTH = 10, 2.0, 16, 32


def distances(positions, edges):
    return (positions.index_select(0, edges[0]) - positions.index_select(0, edges[1])).norm(dim=1)


class Potential(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("centres", torch.linspace(0.5, CUTOFF, BASIS))
        self.species = nn.Embedding(2, WIDTH)
        self.filters = nn.ModuleList(nn.Linear(BASIS, WIDTH) for _ in range(2))
        self.updates = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(2))
        self.energy = nn.Linear(WIDTH, 1)

    def forward(self, positions, species, edges):
        basis = torch.exp(-50 * (distances(positions, edges)[:, None] - self.centres) ** 2)
        state = self.species(species)
        for radial_filter, update in zip(self.filters, self.updates, strict=True):
            messages = state.index_select(0, edges[0]) * radial_filter(basis)
            received = torch.zeros_like(state).index_add_(0, edges[1], messages)
            state = state + F.silu(update(received / 10))
        return self.energy(state).sum()


def build(device):
    lattice = torch.cartesian_prod(*[torch.arange(SIDE, dtype=torch.float64)] * 3)
    positions = lattice + 0.05 * torch.randn_like(lattice)
    apart = torch.cdist(positions, positions).fill_diagonal_(CUTOFF)
    edges = (apart < CUTOFF).nonzero().T.contiguous()
    species = torch.randint(2, (len(positions),))

    positions.requires_grad_()
    morse = (1 - torch.exp(2 * (1 - distances(positions, edges)))).square().sum() / 2
    target = -torch.autograd.grad(morse, positions)[0].to(device)
    positions = positions.detach().to(device).requires_grad_()
    species, edges = species.to(device), edges.to(device)

    def loss_of(model):
        energy = model(positions, species, edges)
        forces = -torch.autograd.grad(energy, positions, create_graph=True)[0]
        return F.mse_loss(forces, target)

    return Potential().to(device, torch.float64), loss_of


MODELS = {"force-field": build}

if __name__ == "__main__":
    main(__doc__, MODELS)
