"""Calls from ordinary models, through the patch, beside stock PyTorch. everyday.py has them."""

import pytest
from everyday import MIX, TABLE

ANY_OTHER_CALL = 0.7


@pytest.mark.parametrize("name", MIX)
def test_everyday(compare_patched, device, scaled, name):
    workload = MIX[name]
    call = workload.resized(scaled(workload.count), scaled(workload.slots)).make(device)
    compare_patched(
        call.run,
        check=call.check,
        required=TABLE[name][1] if name in TABLE else ANY_OTHER_CALL,
    )


def test_everyday_mean(require_mean):
    require_mean("everyday", count=len(MIX), at_least=1.2, at_least_on_cpu=0.7)
