"""A forked child can use the CPU kernels, and PyTorch's, after its parent has."""

import os
import subprocess
import sys

import pytest

PROGRAM = """
import multiprocessing, torch, torchops

def work(size):
    ones, index = torch.ones(size, 4), torch.arange(size) % 7
    return [
        ones.sum(1)[0].item(),
        torch.zeros(7, 4).index_add_(0, index, ones).sum().item(),
        ones.gather(0, index[:, None]).exp().amax().item(),
        torchops.ExactSum().add(ones).round().item(),
        torchops.Permutation(size, 0)[:].sum().item(),
    ]

class Work(torch.utils.data.Dataset):
    def __getitem__(self, size):
        return work(size)

torch.set_num_threads(2)
torchops.patch()
sizes = [4000, 200_000]
expected = [work(size) for size in sizes]
with multiprocessing.get_context("fork").Pool(1) as pool:
    assert pool.map_async(work, sizes).get(timeout=60) == expected
assert [work(size) for size in sizes] == expected
options = {"num_workers": 1, "multiprocessing_context": "fork", "timeout": 60}
assert list(torch.utils.data.DataLoader(Work(), None, sampler=sizes, **options)) == expected
"""


@pytest.mark.slow
def test_forked_workers_finish():
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", PROGRAM], env=environment, check=True, timeout=200)
