"""PyTorch Geometric's own models on a nearest-neighbour graph of scikit-learn's digits."""

import functools

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from sklearn.neighbors import kneighbors_graph
from torch_geometric.nn import GAT, GCN, GraphSAGE
from torch_geometric.utils import to_torch_csr_tensor, to_undirected
from training import main


@functools.cache
def digits_graph(neighbours):
    images, labels = load_digits(return_X_y=True)
    nearest = kneighbors_graph(images, neighbours).tocoo()
    edges = torch.stack([torch.from_numpy(nearest.row), torch.from_numpy(nearest.col)]).long()
    return torch.tensor(images / 16).float(), to_undirected(edges), torch.tensor(labels)


def build(network, device, sparse=False, neighbours=10, **settings):
    features, edges, labels = (tensor.to(device) for tensor in digits_graph(neighbours))
    if sparse:
        edges = to_torch_csr_tensor(edges.flip(0), size=len(features))
    model = network(64, 64, num_layers=2, out_channels=10, **settings).to(device)
    return model, lambda model: F.cross_entropy(model(features, edges)[::2], labels[::2])


MODELS = {
    "gcn": functools.partial(build, GCN),
    "gcn-sparse": functools.partial(build, GCN, sparse=True),
    "sage": functools.partial(build, GraphSAGE),
    "gat": functools.partial(build, GAT, heads=4),
    "gcn-large": functools.partial(build, GCN, neighbours=600),  # over a million edges
}

if __name__ == "__main__":
    main(__doc__, MODELS)
