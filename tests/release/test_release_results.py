"""Results keep the bits that a release gave on the CPU, on every device."""

import pytest
from release_pins import pins
from release_results import run


@pytest.mark.filterwarnings("ignore:Sparse")
@pins("results")
def test_result(release, name, pinned, device):
    assert run(name, device) == pinned
