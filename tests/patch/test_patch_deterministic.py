import pytest
import torch

import torchops

cudnn = torch.backends.cudnn


def settings():
    return (
        torch.get_deterministic_debug_mode(),
        torch.utils.deterministic.fill_uninitialized_memory,
        cudnn.benchmark,
    )


@pytest.fixture(autouse=True)
def default_settings_afterwards():
    yield
    torch.set_deterministic_debug_mode(0)
    cudnn.benchmark = False


@pytest.mark.parametrize("mode", [0, 1, 2])
@pytest.mark.parametrize("benchmarks", [False, True])
def test_the_settings_hold_inside_and_are_restored(mode, benchmarks):
    torch.set_deterministic_debug_mode(mode)
    cudnn.benchmark = benchmarks
    with pytest.raises(KeyError), torchops.patch(deterministic=True):
        assert settings() == (2, False, False)
        raise KeyError
    assert settings() == (mode, True, benchmarks)


def test_a_plain_patch_leaves_the_settings_alone():
    cudnn.benchmark = True
    with torchops.patch():
        assert settings() == (0, True, True)


def test_the_settings_hold_while_any_patch_asks_for_them():
    with torchops.patch():
        with torchops.patch(deterministic=True):
            with torchops.patch(deterministic=True), torchops.patch():
                assert settings() == (2, False, False)
            assert settings() == (2, False, False)
        assert settings() == (0, True, False)


def test_a_script_cannot_turn_benchmarking_on():
    with torchops.patch(deterministic=True):
        cudnn.benchmark = True
        assert not cudnn.benchmark
        with cudnn.flags(enabled=True, benchmark=True):
            assert not cudnn.benchmark
    with cudnn.flags(enabled=True, benchmark=True):
        assert cudnn.benchmark


def test_inductor_does_not_keep_the_mode():
    from torch._inductor import config

    with torchops.patch(deterministic=True):
        torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))
    assert not config.deterministic
