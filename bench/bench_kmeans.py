"""A whole k-means step, 50M × 10 into 100 clusters, beside the stock one."""

import torch
from checks import check_exact, check_near

from torchops._tools import kmeans

CHUNKS = 10  # All the distances at once would take 20 GB.


def assign(method, centres, points):
    # A point's own norm does not change which centre is nearest.
    norms = centres.square().sum(1)
    distances = (torch.addmm(norms, part, centres.T, alpha=-2) for part in points.chunk(CHUNKS))
    return torch.cat([method.nearest(part) for part in distances])


def test_kmeans_step(compare, device, scaled):
    points = torch.randn(scaled(50_000_000), 10, device=device)
    centres = points[:100].clone()

    def step(method):
        return lambda: method.means(centres, assign(method, centres, points), points)

    def check(result):
        labels = assign(kmeans.STOCK, centres, points)
        wide_centres, wide_points = centres.double(), points.double()
        estimate = kmeans.stock_means(wide_centres, labels, wide_points)
        magnitude = kmeans.stock_means(wide_centres, labels, wide_points.abs_())
        check_near(result, estimate, magnitude, len(points))
        for cluster, column in [(0, 0), (41, 5), (99, 9)]:
            terms = points[:, column][labels == cluster]
            check_exact(result[cluster, column], terms, len(terms))

    compare(
        step(kmeans.EXACT),
        check=check,
        default=step(kmeans.STOCK),
        deterministic=step(kmeans.STOCK),
    )
