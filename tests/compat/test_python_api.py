"""One test for each function of torchops._compat. A failure names the use that PyTorch changed."""

import pytest
import torch
from torch.fx.experimental.symbolic_shapes import ShapeEnv

import torchops
from torchops._compat import compiler, runtime


def test_never_compiled_runs_eagerly_inside_compiled_code():
    is_traced = compiler.never_compiled(lambda: torch.compiler.is_dynamo_compiling())
    assert torch.compile(lambda x: x + is_traced(), backend="eager")(torch.zeros(())) == 0


def test_keep_every_call_keeps_equal_draws_apart_in_a_training_graph():
    def two_draws(x):
        return x[torchops.randperm(50)], x[torchops.randperm(50)]

    compiled = torch.compile(two_draws, backend="aot_eager", fullgraph=True)
    assert not torch.equal(*compiled(torch.arange(50.0, requires_grad=True)))


def test_check_symbolic_raises_and_accepts_an_unknown_size():
    with pytest.raises(RuntimeError, match="too small"):
        compiler.check_symbolic(False, lambda: "too small")
    size = ShapeEnv().create_unbacked_symint()
    compiler.check_symbolic(size >= 3, lambda: "too small")
    assert size >= 2


def test_is_operator_packet_tells_it_from_an_overload():
    assert runtime.is_operator_packet(torch.ops.detops.scatter_add)
    assert not runtime.is_operator_packet(torch.ops.detops.scatter_add.default)


def test_set_eager_deterministic_sets_the_public_flag():
    try:
        runtime.set_eager_deterministic(True)
        assert torch.are_deterministic_algorithms_enabled()
    finally:
        runtime.set_eager_deterministic(False)
    assert not torch.are_deterministic_algorithms_enabled()
