import pytest
import torch

import torchops


def test_explaining_an_in_place_call_leaves_no_trace(device):
    target, src = torch.zeros(3, device=device), torch.ones(2, device=device)
    index = torch.tensor([0, 2], device=device)
    by_position = torchops.explain("scatter_add_", target, 0, index, src)
    by_name = torchops.explain("scatter_add_", self=target, dim=0, index=index, src=src)
    assert by_position == by_name
    assert by_name.strategy != "none"
    assert target._version == 0
    assert not target.any()


def test_the_index_operators_have_the_plan_of_their_scatter(device):
    target, src = torch.zeros(3, 8, device=device), torch.ones(2, 8, device=device)
    rows = torch.tensor([0, 2], device=device)
    expected = torchops.explain(
        "scatter_add", target, 0, rows[:, None].expand_as(src), src
    ).strategy
    assert torchops.explain("index_add", target, 0, rows, src).strategy == expected
    assert torchops.explain("index_reduce", target, 0, rows, src, "amax").strategy == expected
    assert torchops.explain("index_put", target, [rows], src, True).strategy == expected


@pytest.mark.parametrize("name", ["scatter", "name"])
def test_an_unknown_operator_is_named(name):
    with pytest.raises(ValueError, match=f"no operator '{name}'"):
        torchops.explain(name)
