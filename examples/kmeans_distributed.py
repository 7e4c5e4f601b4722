"""k-means on sharded points. The centroids have one checksum at any number of ranks.

torchrun --nproc-per-node 4 examples/kmeans_distributed.py [--device cuda]
"""

import argparse
import hashlib
import os

import torch
import torch.distributed as dist

import torchops
import torchops.distributed


def make_points(count: int, width: int, clusters: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(0)
    centres = torch.rand(clusters, width, generator=generator) * 4
    return centres[torch.arange(count) % clusters] + torch.rand(count, width, generator=generator)


def nearest(points: torch.Tensor, centroids: torch.Tensor) -> torch.Tensor:
    # Not a matmul, whose bits may change with the number of rows in the shard.
    distances = torchops.reduce_axis((points[:, None] - centroids).square(), -1)
    return torchops.argreduce(distances, 1, "min")[1]


def fit(shard: torch.Tensor, centroids: torch.Tensor, steps: int) -> torch.Tensor:
    # A column of ones counts each cluster's points in the same call.
    rows = torch.cat([shard, shard.new_ones(len(shard), 1)], 1)
    zeros = rows.new_zeros(len(centroids), rows.size(1))
    for _ in range(steps):
        index = nearest(shard, centroids)[:, None].expand_as(rows)
        totals = torchops.distributed.scatter_add(zeros, 0, index, rows)
        sums, counts = totals[:, :-1], totals[:, -1:]
        centroids = torch.where(counts > 0, sums / counts, centroids)
    return centroids


def main() -> None:
    parser = argparse.ArgumentParser(description="k-means with one result on any number of ranks")
    parser.add_argument("--points", type=int, default=20_000)
    parser.add_argument("--clusters", type=int, default=16)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    options = parser.parse_args()

    if options.device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if options.device == "cuda" else "gloo")
    rank, world_size = dist.get_rank(), dist.get_world_size()

    points = make_points(options.points, 8, options.clusters)
    first = points[torchops.Permutation(options.points, seed=0)[: options.clusters]]
    shard = points.tensor_split(world_size)[rank]
    centroids = fit(shard.to(options.device), first.to(options.device), options.steps)

    if rank == 0:
        checksum = hashlib.sha256(bytes(centroids.view(torch.uint8).flatten().tolist()))
        print(f"{world_size} ranks: checksum {checksum.hexdigest()[:16]}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
