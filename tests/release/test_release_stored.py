"""What a release stored loads, and gives the results that it gave then."""

import pytest
from release_pins import pins
from release_results import digest
from release_stored import load, use


@pytest.mark.parametrize("suffix", [".pickle", ".pt"])
@pins("stored")
def test_stored_object(release, name, pinned, suffix):
    assert digest(use(name, load(release / "stored" / f"{name}{suffix}"))) == pinned


@pytest.mark.cuda
@pins("stored", prefix="state_dict")
def test_state_dict_loads_onto_a_gpu(release, name, pinned):
    assert digest(use(name, load(release / "stored" / f"{name}.pt"), "cuda")) == pinned
