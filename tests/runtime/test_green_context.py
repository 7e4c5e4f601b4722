"""Every strategy runs on a stream that may use only a few of the GPU's multiprocessors."""

import os
import subprocess
import sys

import pytest

PROGRAM = """
import torch, torchops
from exact import assert_same_bytes, make_data
from torchops._routing import force_strategy, strategies

def check_scatters():
    for dtype in (torch.float32, torch.int32):
        for length, slots, width in [(100_000, 20_000, 32), (16_384, 8192, 8), (7000, 8192, 8)]:
            src, target = make_data((length, width), dtype), make_data((slots, width), dtype)
            index = torch.randint(slots, (length,))
            expected = torchops.index_add(target, 0, index, src)
            arguments = target.cuda(), 0, index.cuda(), src.cuda()
            for strategy in ("", *strategies("scatter", "cuda")):
                with force_strategy(strategy):
                    assert_same_bytes(torchops.index_add(*arguments), expected)
            optimizer.step()  # waits for an event on this stream

optimizer = torch.optim.SGD([torch.zeros(1, device="cuda")])
green = torch.cuda.green_contexts.GreenContext.create(num_sms=16, device_id=0)
with torch.cuda.stream(green.Stream()):
    check_scatters()
green.set_context()
check_scatters()
green.pop_context()
check_scatters()
"""


@pytest.mark.cuda
@pytest.mark.slow
def test_scatters_run_in_a_green_context_of_16_multiprocessors():
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", PROGRAM], env=environment, check=True)
