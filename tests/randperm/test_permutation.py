import hashlib
import itertools
import pickle

import permutation_reference as reference
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import torchops
from torchops import Permutation, PermutationSampler

# Each side of each change of method, and the widest grids.
SIZES = [1, 5, 1024, 1025, 4099, 2**19, 2**19 + 1, 2**32, 2**32 + 1, 2**61 + 1, 2**62]

# The released interface: (n, seed) and the first values. These never change.
PINNED = {
    (10, 0): [0, 9, 8, 4, 1, 7, 6, 2, 3, 5],
    (10, 42): [8, 7, 6, 2, 0, 4, 5, 3, 9, 1],
    (1024, 1): [777, 455, 10, 406, 505, 465, 917, 223],
    (1025, 1): [241, 685, 728, 790, 242, 593, 946, 535],
    (10**6, 2**64 - 1): [560737, 109714, 288177, 731940, 795445, 803966],
    (10**9, 7): [426084626, 764881285, 345907464, 151806766, 719114109],
    (2**62, 7): [2024030504009456394, 3793925395575130120, 2087021239562243064],
}


@pytest.mark.parametrize(("n", "seed"), PINNED)
def test_pinned_values(n, seed, device):
    expected = PINNED[n, seed]
    assert Permutation(n, seed, device)[: len(expected)].tolist() == expected


def test_pinned_digest(device):
    values = [Permutation(n, 2024, device)[:].tolist() for n in (1000, 50_000)]
    assert hashlib.sha256(str(values).encode()).hexdigest()[:16] == "3cc870e81d383f57"


def test_pinned_epoch():
    sampler = PermutationSampler(10, 42)
    sampler.set_epoch(3)
    assert list(sampler) == reference.values_at(range(10), 10, 42, stream=-3)
    assert list(sampler) == [6, 5, 2, 4, 9, 8, 7, 0, 3, 1]


@pytest.mark.parametrize("n", SIZES)
@pytest.mark.sanitize
def test_matches_the_definition(n, device):
    positions = [0, n - 1, *torch.randint(n, (200,)).tolist()]
    seed = 0xFEDCBA9876543210
    permutation = Permutation(n, seed, device)
    values = permutation[torch.tensor(positions)]
    assert values.device.type == device
    assert values.tolist() == reference.values_at(positions, n, seed)
    assert permutation.inverse()[values].tolist() == positions


@pytest.mark.sanitize
def test_a_rejected_draw(device):
    values, rejected = reference.shuffle(1024, 13250)
    assert rejected > 0
    assert Permutation(1024, 13250, device)[:].tolist() == values


@pytest.mark.parametrize("n", [0, 1, 700, 3000])
@given(data=st.data())
def test_indexes_like_a_list(n, device, data):
    permutation = Permutation(n, 1, device)
    if data.draw(st.booleans()):
        permutation = permutation.inverse()
    values = permutation[:].tolist()
    span = data.draw(st.slices(n))
    assert permutation[span].tolist() == values[span]
    if n > 0:
        positions = data.draw(st.lists(st.integers(-n, n - 1), min_size=1))
        assert permutation[torch.tensor(positions)].tolist() == [values[i] for i in positions]
        assert permutation[positions[0]].tolist() == values[positions[0]]


@pytest.mark.parametrize("n", [700, 5000])
@pytest.mark.sanitize
def test_inverse_iteration_and_pickling(n, device):
    permutation = Permutation(n, 3, device)
    assert len(permutation) == n
    assert torch.equal(permutation.inverse()[:], permutation[:].argsort())
    assert torch.equal(permutation.inverse().inverse()[:], permutation[:])
    assert list(pickle.loads(pickle.dumps(permutation))) == permutation[:].tolist()


@pytest.mark.parametrize("n", [700, 3000])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_positions_of_any_shape(n, dtype, device):
    values = Permutation(n, 2, device)[:]
    many = torch.randint(-n, n, (600, 500), dtype=dtype, device=device)
    for positions in (many, many.T[::7], many[0, 0], many[:0]):
        assert torch.equal(Permutation(n, 2)[positions], values[positions.long()])


def test_slices_of_the_largest_size(device):
    n = 2**62
    permutation = Permutation(n, 8, device)
    for span in (slice(-3, None), slice(None, None, 2**60), slice(None, None, -(2**70))):
        assert permutation[span].tolist() == reference.values_at(range(n)[span], n, 8)


@pytest.mark.parametrize("n", [0, 700, 3000])
@pytest.mark.parametrize("excess", [0, 2**32, -(2**32)])
@pytest.mark.sanitize
def test_a_bad_position(n, excess, device):
    permutation = Permutation(n, 0, device)
    with pytest.raises(IndexError, match=rf"index {n + excess} at position 0 .*\[{-n}, {n}\)"):
        permutation[torch.tensor([n + excess])]
        torchops.raise_pending_errors()
    with pytest.raises(IndexError, match="out of range"):
        permutation[n + excess]


def test_bad_arguments():
    for n in (-1, 2**62 + 1):
        with pytest.raises(ValueError, match="n must be in"):
            Permutation(n, 0)
    with pytest.raises(ValueError, match="seed must fit"):
        Permutation(5, 2**64)
    with pytest.raises(TypeError):
        Permutation(5.0, 0)
    for dtype in (torch.bool, torch.float32):
        with pytest.raises(IndexError, match="int64 or int32"):
            Permutation(5, 0)[torch.zeros(5, dtype=dtype)]
    with pytest.raises(ValueError, match=r"rank 2 is not in \[0, 2\)"):
        PermutationSampler(5, rank=2, world_size=2)
    with pytest.raises(ValueError, match="pass rank"):
        PermutationSampler(5, world_size=2)
    with pytest.raises(ValueError, match="epoch must be"):
        PermutationSampler(5).set_epoch(-1)
    with pytest.raises(ValueError, match="start must be"):
        PermutationSampler(5).set_epoch(0, -1)


def test_compiles(device):
    permutation = Permutation(5000, 1, device)

    def lookup(positions):
        return permutation[positions] + permutation[:4]

    positions = torch.tensor([4, 0, -1, 77], device=device)
    compiled = torch.compile(lookup, backend="aot_eager", fullgraph=True)
    assert torch.equal(compiled(positions), lookup(positions))


def global_order(n, world_size, epoch=0, start=0, seed=5, **options):
    """What the ranks yield, turn by turn."""
    shards = []
    for rank in range(world_size):
        sampler = PermutationSampler(n, seed, rank=rank, world_size=world_size, **options)
        sampler.set_epoch(epoch, start)
        shards.append(list(sampler))
        assert len(shards[-1]) == len(sampler)
    return [item for turn in zip(*shards, strict=True) for item in turn]


@pytest.mark.parametrize("n", [0, 2, 12, 10_001])
@pytest.mark.parametrize("world_size", [1, 2, 3, 7])
@pytest.mark.parametrize("start", [0, 5])
def test_sampler_has_one_global_order(n, world_size, start):
    order = global_order(n, 1, epoch=2)
    assert sorted(order) == list(range(n))
    rest = order[start:]
    padding = list(itertools.islice(itertools.cycle(order), -len(rest) % world_size))
    assert global_order(n, world_size, 2, start) == rest + padding
    kept = len(rest) // world_size * world_size
    assert global_order(n, world_size, 2, start, drop_last=True) == rest[:kept]


def test_sampler_epochs_and_seeds_are_independent():
    orders = {
        tuple(global_order(30, 1, epoch, seed=seed)) for epoch in range(3) for seed in range(3)
    }
    assert len(orders) == 9
    assert global_order(30, 1) == list(Permutation(30, 5))


def test_sampler_in_a_loader_without_making_the_rest():
    n = 2**50
    sampler = PermutationSampler(n, 1, rank=1, world_size=4)
    sampler.set_epoch(0, start=2**49)
    batch = next(iter(torch.utils.data.DataLoader(range(n), batch_size=3, sampler=sampler)))
    assert torch.equal(batch, Permutation(n, 1)[2**49 + 1 : 2**49 + 13 : 4])


def test_sampler_iterator_keeps_its_epoch():
    sampler = PermutationSampler(30, 5)
    iterator = iter(sampler)
    sampler.set_epoch(1)
    assert list(iterator) == global_order(30, 1)
