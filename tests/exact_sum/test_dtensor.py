"""DTensors in every placement give the bits of one process."""

import itertools

import pytest
import torch
import torch.distributed as dist
from exact import assert_same_bytes, make_data
from ranks import Ranks
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import torchops

pytestmark = pytest.mark.slow

PLACEMENTS = [Replicate(), Shard(0), Shard(1), Partial()]


def placed(tensor, mesh, placements):
    """Partial sums are the tensor on the first rank of their mesh dim, and zeros on the others."""
    cut = [Replicate() if p.is_partial() or p.is_shard(tensor.dim()) else p for p in placements]
    local = distribute_tensor(tensor, mesh, cut, src_data_rank=None).to_local()
    if not tensor.is_floating_point():
        placements = cut
    placements = [p if p.is_partial() else c for p, c in zip(placements, cut, strict=True)]
    if any(p.is_partial() and mesh.get_local_rank(axis) for axis, p in enumerate(placements)):
        local = torch.zeros_like(local)
    return DTensor.from_local(local, mesh, placements, shape=tensor.shape, stride=tensor.stride())


def in_place(target, index, src):
    target = target.clone()
    assert torch.ops.detops.scatter_add_(target, 0, index, src) is target
    return target


CALLS = [
    lambda t, i, s, rows: torchops.scatter_add(t, 0, i, s),
    lambda t, i, s, rows: torchops.det_scatter(t, 0, i, s, "mean", include_self=False),
    lambda t, i, s, rows: torchops.det_scatter(t, 0, i, s, "amax"),
    lambda t, i, s, rows: torchops.det_scatter(t, 0, i, s, "set"),
    lambda t, i, s, rows: in_place(t, i, s),
    lambda t, i, s, rows: torchops.index_add(t, 0, rows, s, alpha=3),
    lambda t, i, s, rows: torchops.index_reduce(t, 0, rows, s, "mean"),
    lambda t, i, s, rows: torchops.index_put(t, [rows], s, accumulate=True),
    lambda t, i, s, rows: torchops.reduce_axis(s, 0),
    lambda t, i, s, rows: torchops.reduce_axis(s, -1, "mean", True),
    lambda t, i, s, rows: torchops.reduce_axis(s, [], dtype=torch.float64),
    lambda t, i, s, rows: torchops.reduce_axis(s, 0, "amin"),
    lambda t, i, s, rows: torchops.reduce_axis(i, 0),
    lambda t, i, s, rows: torchops.argreduce(s, 0).values,
    lambda t, i, s, rows: torchops.argreduce(s, 1).indices,
    lambda t, i, s, rows: torchops.cumsum(s, 0),
]


def operands():
    target, src = (make_data((rows, 5), torch.float32, "cancelling") for rows in (3, 7))
    return target, torch.randint(3, (7, 5)), src, torch.randint(3, (7,))


def mesh_of(group, device, grid=None):
    if grid:
        return init_device_mesh(device, grid)
    return DeviceMesh.from_group(group or dist.group.WORLD, device)


def every_call(tensors, layouts, grid, group):
    mesh = mesh_of(group, tensors[0].device.type, grid)
    results = []
    for layout in layouts:
        dtensors = [placed(tensor, mesh, p) for tensor, p in zip(tensors, layout, strict=True)]
        results.append([call(*dtensors).full_tensor() for call in CALLS])
    return results


def check_every_call(ranks, layouts, grid=None):
    tensors = operands()
    expected = [call(*tensors) for call in CALLS]
    for results in ranks.run(every_call, [(tensors, layouts, grid)] * ranks.size):
        for result, right in zip(itertools.chain(*results), itertools.cycle(expected)):
            assert_same_bytes(result, right)


def skip_where_dtensor_cannot_gather(ranks):
    if (ranks.backend, ranks.device) == ("gloo", "cuda"):
        pytest.skip("DTensor's own collectives need NCCL for CUDA tensors")


def test_every_placement(ranks):
    skip_where_dtensor_cannot_gather(ranks)
    alike = [[[p]] * 4 for p in PLACEMENTS]
    mixed = [[[p] for p in PLACEMENTS[k:] + PLACEMENTS[:k]] for k in (0, 2)]
    check_every_call(ranks, alike + mixed)


def test_a_mesh_of_two_dims(processes):
    pairs = [(1, 1), (1, 2), (3, 1), (2, 3), (3, 3)]
    layouts = [[[PLACEMENTS[a], PLACEMENTS[b]]] * 4 for a, b in pairs]
    check_every_call(Ranks(processes, "gloo", 4, "cpu"), layouts, (2, 2))


DIFFERENTIABLE = [CALLS[k] for k in (0, 1, 2, 5, 7, 8, 9, 11, 13, 15)]


def gradients(target, index, src, rows):
    for call in DIFFERENTIABLE:
        leaf = src.detach().requires_grad_()
        result = call(target, index, leaf, rows)
        yield torch.autograd.grad(result, leaf, result.detach())[0]


def sharded_gradients(tensors, group):
    mesh = mesh_of(group, tensors[0].device.type)
    dtensors = [placed(tensor, mesh, [Shard(0)]) for tensor in tensors]
    return [gradient.full_tensor() for gradient in gradients(*dtensors)]


def test_gradients(ranks):
    skip_where_dtensor_cannot_gather(ranks)
    tensors = operands()
    for results in ranks.run(sharded_gradients, [(tensors,)] * ranks.size):
        for pair in zip(results, gradients(*tensors), strict=True):
            assert_same_bytes(*pair)


def sums_of(x):
    return [x.sum(), x.sum(0), x.mean(0, keepdim=True), x.mean(), x.nansum(0), (x > 0).sum()]


def patched_sums(x, group):
    mesh = mesh_of(group, x.device.type)
    with torchops.patch(strict=True):
        return [[s.full_tensor() for s in sums_of(placed(x, mesh, [p]))] for p in PLACEMENTS]


def test_patched_sums_over_a_sharded_dim(ranks):
    skip_where_dtensor_cannot_gather(ranks)
    x = torch.tensor([[1e8, 3], [1, 1e30], [-1e8, 0.1], [1, -1e30]])
    with torchops.patch():
        expected = sums_of(x)
    assert expected[1][0] == 2
    for results in ranks.run(patched_sums, [(x,)] * ranks.size):
        for result, right in zip(itertools.chain(*results), itertools.cycle(expected)):
            assert_same_bytes(result, right)


def sum_of_partials(x, group):
    partial = DTensor.from_local(x, mesh_of(group, "cpu"), [Partial()])
    return torchops.cumsum(partial, 0).full_tensor()


def test_partial_sums_are_added_exactly(processes):
    terms = torch.tensor([[1e30], [1], [-1e30]])
    results = Ranks(processes, "gloo", 3, "cpu").run(sum_of_partials, [(own,) for own in terms])
    assert [result.item() for result in results] == [1] * 3
