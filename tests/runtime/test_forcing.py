import pytest
import torch
from forcing import must_run, skip_unless_it_ran

import torchops
from torchops._routing import force_strategy, strategies


def scatter(reduce):
    return torchops.det_scatter(torch.ones(2), 0, torch.tensor([0, 1]), torch.ones(2), reduce)


@pytest.mark.parametrize("name", ["tabel", "auto", "Table", "table:1", "rows:x", "rows:1:2:3:4"])
def test_an_unknown_name_is_an_error(name):
    with pytest.raises(ValueError, match=f"unknown strategy '{name}'"), force_strategy(name):
        pass


def test_an_unknown_table_is_an_error():
    with pytest.raises(ValueError, match="no table for 'scatters' on 'cpu'"):
        strategies("scatters", "cpu")


def test_forcing_tells_what_ran():
    with force_strategy("hashed") as ran:
        torchops.explain("reduce_axis", torch.ones(3), 0)
        scatter("sum")
    assert ran == {"hashed"}
    with force_strategy("hashed") as ran:
        scatter("prod")
    assert ran == {"grouped"}


def test_a_test_does_not_pass_without_its_strategy():
    with pytest.raises(AssertionError, match="hashed was forced"), must_run("hashed"):
        scatter("prod")

    @skip_unless_it_ran
    def multiply(strategy):
        with force_strategy(strategy):
            scatter("prod")

    with pytest.raises(pytest.skip.Exception, match="hashed takes none"):
        multiply(strategy="hashed")


@pytest.mark.parametrize("strategy", strategies("scatter", "cuda"))
@pytest.mark.cuda
def test_no_forced_strategy_loses_weights_or_source_rows(strategy):
    table = torch.arange(12.0, device="cuda").view(4, 3)
    index, rows = torch.tensor([[0, 1, 1, 0], [3, 3, 0, 2]], device="cuda")
    weights = torch.tensor([2.0, 3, 5, 7], device="cuda")
    start = torch.zeros(2, 3, device="cuda")
    with force_strategy(strategy) as ran:
        result = torch.ops.detops._gather_add(start, 0, index, False, table, rows, False, weights)
    assert torch.equal(result, start.index_add(0, index, weights[:, None] * table[rows]))
    assert ran and all("indirect_terms" in strategies("scatter", "cuda")[name] for name in ran)
