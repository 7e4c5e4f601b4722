"""A Grouping inside a model and in a file, and tensors that only pretend to be one."""

import copy
import io
import pickle
import weakref

import pytest
import torch
from exact import assert_same_bytes
from optional_parts import needs_torchscript

from torchops import Grouping

detops = torch.ops.detops
INDEX = [2, 0, 2, 4, 0, 2]
kinds = pytest.mark.parametrize("kind", ["index", "offsets"])


def make(kind, device="cpu"):
    if kind == "index":
        return Grouping(torch.tensor(INDEX, device=device), 6)
    return Grouping.from_offsets(torch.tensor([0, 2, 2, 2, 5, 6, 6], device=device), 6)


def assert_same_groups(grouping, expected):
    assert_same_bytes(grouping.index, expected.index)
    src = torch.arange(6.0).exp2()
    results = [each.reduce(src.to(each.device)) for each in (grouping, expected)]
    assert_same_bytes(*results)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.grouping = torch.nn.Linear(2, 2), make("index")

    def forward(self, x):
        return self.linear(x)


def test_the_index_is_a_copy(device):
    grouping = make("index", device)
    grouping.index.zero_()
    assert_same_bytes(grouping.index, torch.tensor(INDEX))
    assert make("offsets", device).index.tolist() == [0, 0, 3, 3, 3, 4]


@kinds
def test_to_leaves_the_original(device, kind):
    grouping = make(kind)
    moved = grouping.to(device)
    assert (grouping.to("meta").device.type, grouping.device.type) == ("meta", "cpu")
    assert (moved.device.type, moved.cpu().device.type) == (device, "cpu")
    assert_same_groups(moved, grouping)


def test_it_moves_with_a_model_and_adds_no_state(device):
    model = Model()
    assert list(model.state_dict()) == ["linear.weight", "linear.bias"]
    assert not list(model.buffers())  # DistributedDataParallel would send them to every rank.
    for moved in (model.to(device), model.half(), model.type(torch.float64).to(device)):
        assert moved.grouping.device.type == device
        assert_same_groups(moved.grouping, make("index"))
    assert_same_groups(copy.deepcopy(model).grouping, make("index"))
    assert_same_groups(model.to_empty(device=device).grouping, make("index"))
    assert model.to("meta").grouping.device.type == "meta"


def test_moving_one_holder_leaves_another():
    first, second = Model(), Model()
    second.grouping = first.grouping
    assert first.double().grouping is second.grouping
    torch.nn.Sequential(first).to("meta")
    assert (first.grouping.device.type, second.grouping.device.type) == ("meta", "cpu")


def test_it_is_a_plain_attribute_of_its_holder():
    class Chain(torch.nn.Sequential):
        def __init__(self):
            self.grouping = make("index")
            super().__init__(torch.nn.ReLU())

    model = Chain()
    model.other = make("offsets")
    assert [type(child) for child in model.children()] == [torch.nn.ReLU]
    assert model(torch.tensor([-1.0, 2.0])).tolist() == [0, 2]
    model.other = (model.other, model.grouping)
    assert model.to("meta").grouping.device.type == "meta"


def test_a_program_may_keep_its_own_index_on_one():
    class Edges(Grouping):
        def __init__(self, index):
            self.index = index
            super().__init__(index, 6)

    index = torch.tensor(INDEX, dtype=torch.int32)
    assert Edges(index).index is index
    state = make("index").__getstate__()
    assert from_state({"_tensors": state["_tensors"], "index": index}).index is index


def test_a_model_without_one_moves_as_ever():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2))
    trainer = type("Trainer", (), {})()
    model.trainer = weakref.proxy(trainer)
    del trainer
    assert model.to_empty(device="meta", recurse=False)[0].weight.device.type == "cpu"
    assert model.double() is model
    assert model[0].weight.dtype == torch.float64


@needs_torchscript
def test_a_model_that_holds_one_can_be_scripted():
    assert torch.jit.script(Model())(torch.ones(2)).shape == (2,)


def saved(value, **options):
    file = io.BytesIO()
    torch.save(value, file, **options)
    return file.getvalue()


@kinds
@pytest.mark.parametrize("zipped", [True, False])
def test_plain_torch_load_reads_it(device, kind, zipped):
    grouping = make(kind, device)
    grouping.label = "bonds"
    stored = saved({"graph": grouping}, _use_new_zipfile_serialization=zipped)
    for location in (None, "cpu"):
        loaded = torch.load(io.BytesIO(stored), location, weights_only=zipped)["graph"]
        assert (loaded.device.type, loaded.label) == (location or device, "bonds")
        assert_same_groups(loaded, grouping)


def from_state(state):
    grouping = Grouping.__new__(Grouping)
    grouping.__setstate__(state)
    return grouping


@kinds
@pytest.mark.parametrize("version", [1, 2])
def test_any_flipped_bit_of_an_array_is_found(kind, version):
    state = make(kind).__getstate__()
    if version == 1:
        state = {"_tensors": state["_tensors"]}
    assert_same_groups(from_state(state), make(kind))
    for tensor in state["_tensors"]:
        octets = tensor.view(torch.uint8)
        for position in range(8 * len(octets)):
            octets[position // 8] ^= 1 << position % 8
            with pytest.raises(ValueError, match="damaged"):
                from_state(state)
            octets[position // 8] ^= 1 << position % 8


@pytest.mark.parametrize("form", ["zip", "legacy", "pickle"])
def test_a_damaged_file_is_refused(form):
    grouping = make("index")
    if form == "pickle":
        stored = bytearray(pickle.dumps(grouping))
    else:
        stored = bytearray(saved(grouping, _use_new_zipfile_serialization=form == "zip"))
    stored[stored.index(b"".join(value.to_bytes(4, "little") for value in INDEX))] ^= 1
    with pytest.raises(ValueError, match="damaged"):
        file = io.BytesIO(stored)
        loaded = (
            pickle.load(file) if form == "pickle" else torch.load(file, weights_only=form == "zip")
        )
        assert form == "legacy"  # That format has no data yet while its objects are built.
        loaded.reduce(torch.ones(6))


def test_other_damage_and_later_versions_are_refused():
    state = make("index").__getstate__()
    offsets, *rest = state["_tensors"]
    for message, change in {
        "version 3": {"_version": 3},
        "recorded lengths": {"_tensors": [offsets[:-1], *rest]},
        "vectors of integers": {"_tensors": [offsets.float(), *rest]},
    }.items():
        with pytest.raises(ValueError, match=message):
            from_state(state | change)


def operators(device):
    rows = torch.ones(6, 2, device=device)
    return [
        lambda a, b: detops._group_reduce(rows, a, b, None, "sum"),
        lambda a, b: detops._group_reduce(rows, a, b, rows, "sum"),
        lambda a, b: detops._group_match(rows, rows, rows, a, b),
        lambda a, b: detops._group_dot(rows, rows, a, b),
        lambda a, b: detops._group_score(rows, rows, rows[0], a, b, 0.2, None),
        lambda a, b: detops._group_score_gradient(rows[:, 0], rows, rows, rows[0], a, b, 0.2, True),
    ]


def test_the_operators_refuse_tensors_of_the_wrong_form(device):
    good = offsets, keys, flag, order = make("index", device)._tensors
    for bad in (
        [offsets, keys],
        [offsets, keys, flag, order, order],
        [offsets[:0], keys, flag, order],
        [offsets, keys, flag, order[:2]],
        [offsets, keys, flag[:0], order],
        [offsets, keys, flag.long(), order],
        [offsets.short(), keys, flag, order],
        [offsets, keys[:1].expand(6), flag, order],
        [offsets, keys, flag, order[None]],
        [offsets, keys, flag, order.to("meta" if device == "cpu" else "cpu")],
    ):
        for call in operators(device):
            for sides in ((bad, good), (good, bad)):
                with pytest.raises(RuntimeError, match="Grouping"):
                    call(*sides)
        with pytest.raises(RuntimeError, match="Grouping"):
            detops._group_winners(torch.ones(6, device=device), bad, True, "test")


def test_the_operators_refuse_values_out_of_range_on_the_cpu():
    good = offsets, keys, flag, order = make("index")._tensors
    swapped = offsets[[0, 3, 2, 1, 4, 5, 6]]
    for sides in (
        ([offsets * 1000, keys, flag, order], good),
        ([swapped, keys, flag, order], good),
        ([offsets, keys, flag, order + 10**6], good),
        ([offsets, keys, flag + 1, order], good),
        (good, [offsets, keys - 10**6, flag, order]),
    ):
        for call in operators("cpu"):
            with pytest.raises((RuntimeError, IndexError), match="Grouping"):
                call(*sides)
