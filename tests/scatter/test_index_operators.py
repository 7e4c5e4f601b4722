"""index_add, index_reduce and index_put against PyTorch, and against exact arithmetic."""

import math
from fractions import Fraction

import pytest
import torch
from derivative_checks import assert_same_results_and_gradients, check_derivatives, leaves
from exact import FLOATS, assert_same_bytes, make_data, raises_index_error, round_once, tensor_of
from hypothesis import given, settings
from hypothesis import strategies as st
from scatter_reference import layouts, make_index, reference_scatter

import torchops

detops = torch.ops.detops
accumulating_or_not = pytest.mark.parametrize("accumulate", [True, False])


@pytest.mark.parametrize("dim", [0, 1, -1])
@pytest.mark.parametrize("reduce", ["sum", "prod", "mean", "amax", "amin"])
def test_slices_match_the_reference(device, dim, reduce):
    shape = [4, 3, 5]
    target = make_data(shape, torch.float32, "ties").to(device)
    shape[dim] = 30
    source = make_data(shape, torch.float32, "ties").to(device)
    index = make_index((60,), target.shape[dim]).int().to(device)[::2]
    expanded = index.view(-1, *[1] * (2 - dim % 3)).expand(shape)
    if reduce == "sum":
        result = torchops.index_add(target, dim, index, source)
    else:
        result = torchops.index_reduce(target, dim, index, source, reduce, include_self=False)
    expected = reference_scatter(target, dim, expanded, source, reduce, reduce == "sum")
    assert_same_bytes(result, expected)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("alpha", [0.1, -3, 1 + 2.0**-8 + 2.0**-30])
def test_alpha_and_each_product_are_rounded_to_the_dtype(device, dtype, alpha):
    target, source = make_data((3,), dtype), make_data((1_100,), dtype)
    index = make_index((1_100,), 3)
    rounded = Fraction(round_once(Fraction(alpha), dtype))
    terms = tensor_of([round_once(rounded * Fraction(x), dtype) for x in source.tolist()], dtype)
    result = torchops.index_add(
        target.to(device), 0, index.to(device), source.to(device), alpha=alpha
    )
    assert_same_bytes(result, reference_scatter(target, 0, index, terms))


@pytest.mark.parametrize(
    ("dtype", "alpha"),
    [
        (torch.int8, torch.tensor(100)),
        (torch.bool, False),
        (torch.complex64, 2),
        (torch.complex64, 2 - 3j),
    ],
    ids=str,
)
def test_alpha_of_other_types(device, dtype, alpha):
    target, source = torch.arange(3).to(dtype), torch.arange(5).to(dtype)
    source = source * (1 + 2j) if dtype.is_complex else source
    index = make_index((5,), 3)
    result = torchops.index_add(
        target.to(device), 0, index.to(device), source.to(device), alpha=alpha
    )
    assert_same_bytes(result, torch.index_add(target, 0, index, source, alpha=alpha))


@pytest.mark.parametrize(
    ("target_shape", "index_shape", "source_shape"),
    [((), (), ()), ((), (1,), ()), ((2,), (), (1,)), ((2, 3), (), (1, 3)), ((2, 3), (0,), (0, 3))],
    ids=str,
)
def test_scalar_and_empty_slices(device, target_shape, index_shape, source_shape):
    target, source = leaves(device, target_shape, source_shape)
    index = torch.zeros(index_shape, dtype=torch.int64, device=device)
    assert_same_results_and_gradients(
        lambda x, y: torchops.index_add(x, 0, index, y),
        lambda x, y: torch.index_add(x, 0, index, y),
        (target, source),
    )


def test_derivatives_of_slices(device):
    index = torch.tensor([2, 0, 2, 2], device=device)
    inputs = leaves(device, (2, 3), (2, 4))
    check_derivatives(lambda x, y: torchops.index_add(x, 1, index, y, alpha=-0.3), inputs)
    check_derivatives(lambda x, y: torchops.index_reduce(x, 1, index, y, "mean"), inputs)
    inputs = leaves(device, (2, 3), (2, 4), dtype=torch.complex128)
    check_derivatives(lambda x, y: torchops.index_add(x, 1, index, y, alpha=1 + 2j), inputs)


def test_out_may_be_a_view_or_resized(device):
    target, source = torch.ones(3, device=device), torch.ones(2, device=device)
    index = torch.tensor([1, 1], device=device)
    memory = torch.zeros(6, device=device)
    torchops.index_add(target, 0, index, source, out=memory[::2])
    assert memory.tolist() == [1, 0, 3, 0, 1, 0]
    out = target.new_empty(0)
    assert torchops.index_reduce(target, 0, index, 2 * source, "prod", out=out) is out
    assert out.tolist() == [1, 4, 1]
    with pytest.raises(RuntimeError, match=r"out is torch\.float64"):
        torchops.index_add(target, 0, index, source, out=out.double())
    with pytest.raises(RuntimeError, match="does not support gradients"):
        torchops.index_add(target, 0, index, source.requires_grad_(), out=out)


def ints(*shape):
    return torch.zeros(shape, dtype=torch.int64)


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("index_add", (2, ints(2), torch.ones(2, 3)), "dim 2 is out of range"),
        ("index_add", (0, ints(2, 1), torch.ones(2, 3)), "index must be a vector"),
        ("index_add", (0, ints(2).float(), torch.ones(2, 3)), "index must be int32 or int64"),
        ("index_add", (0, ints(3), torch.ones(2, 3)), "index has 3 elements but source has 2"),
        ("index_add", (0, ints(2), torch.ones(2, 2)), "must match self"),
        ("index_add", (0, ints(2), torch.ones(2)), "must match self"),
        ("index_add", (0, ints(2), ints(2, 3)), "source has dtype Long"),
        ("index_reduce", (0, ints(2), torch.ones(2, 3), "sum"), "reduce must be one of prod"),
        ("index_put", ((ints(1),) * 3, torch.ones(1)), "too many indices"),
        ("index_put", ((ints(1).float(),), torch.ones(1)), "indices must be int64"),
        ("index_put", ((ints(2), ints(3)), torch.ones(1)), "cannot be broadcast together"),
        ("index_put", ((ints(3).bool(),), torch.ones(3)), "mask of shape"),
        ("index_put", ((ints(2),), torch.ones(2)), r"values of shape \[2\] cannot be broadcast"),
        ("index_put", ((ints(4) == 0,), torch.ones(2, 3)), r"result of shape \[4, 3\]"),
        ("index_put", ((ints(2),), ints(2, 3)), "values has dtype Long"),
    ],
)
@pytest.mark.filterwarnings("ignore:index_reduce")
def test_bad_arguments_raise_what_pytorch_raises(device, name, arguments, message):
    arguments = (torch.zeros(4, 3), *arguments)
    with pytest.raises((IndexError, RuntimeError)) as stock:
        getattr(torch, name)(*arguments)
    moved = torch.utils._pytree.tree_map_only(torch.Tensor, lambda x: x.to(device), arguments)
    with pytest.raises(stock.type, match=rf"^{name}\(\): .*{message}"):
        getattr(torchops, name)(*moved)


@pytest.mark.sanitize
@pytest.mark.parametrize("length", [3, 5_000])
def test_bad_indices_are_named_once(device, length):
    target, ones = torch.zeros(4, 5, device=device), torch.ones(length, device=device)
    good, bad = ints(2, length).to(device)
    for value in (5, -6, 2**32):
        bad[-1] = value
        with raises_index_error(rf"index_put\(\): index {value} at position {length - 1} .*-5, 5"):
            torchops.index_put(target, (good, bad), ones, accumulate=True)
        torchops.raise_pending_errors()
    bad[-1] = -1
    with raises_index_error(r"index_add\(\): index -1 "):
        torchops.index_add(target[0], 0, bad, ones)
    with raises_index_error(r"index_add\(\): index -1 "):
        torchops.index_add(target[:, :0], 0, bad, ones.new_empty(length, 0))
    with pytest.raises(IndexError, match="dim 1 has size 0"):
        torchops.index_put(target[:, :0], (good, good), ones)


@pytest.mark.parametrize("dim", [0, 1, 2, -1])
def test_the_index_of_empty_slices_is_checked_along_the_callers_dim(device, dim):
    index = torch.tensor([0, 9, 2, 9], device=device)[::2]

    def empty_slices(count):
        return torch.zeros(count, 0, 3, device=device).movedim(0, dim)

    result = torchops.index_add(empty_slices(3), dim, index, empty_slices(2))
    torchops.raise_pending_errors()
    assert result.shape == empty_slices(3).shape
    with raises_index_error(r"index 2 at position 1 .*\[0, 2\)"):
        torchops.index_add(empty_slices(2), dim, index, empty_slices(2))
    with pytest.raises(IndexError, match=f"dim {dim % 3} has size 0"):
        torchops.index_add(empty_slices(0), dim, index, empty_slices(2))


@pytest.mark.cuda
@pytest.mark.parametrize("length", [4_096, 4_097])
def test_index_put_fills_its_output_after_a_bad_index(length):
    target, ones = torch.zeros(4, device="cuda"), torch.ones(length, device="cuda")
    index = ints(length).cuda()
    # In a graph, the call's second kernel cannot raise the fault of its first.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = torchops.index_put(target, (index,), ones, accumulate=True)
    index[-1] = 4
    with raises_index_error("index 4 "):
        graph.replay()
    assert result.isnan().all()
    index[-1] = -1
    graph.replay()
    assert result.tolist() == [length - 1, 0, 0, 1]


@st.composite
def put_calls(draw):
    """A shape and its layout; for each leading dim None, "mask" or the shape of an index."""
    shape = draw(st.lists(st.sampled_from([1, 2, 3, 3, 4]), min_size=1, max_size=5))
    index_shapes = draw(st.sampled_from([[(5,), (1,), ()], [(3, 4), (3, 1), (4,)], [(0,), ()]]))
    choices = st.sampled_from([None, None, *index_shapes])
    indices = draw(st.lists(choices, min_size=1, max_size=len(shape)))
    if all(index is None for index in indices):
        indices[-1] = "mask"
    return {
        "shape": shape,
        "layout": draw(layouts(len(shape), expands=0.1)),
        "indices": indices,
        "mask_dims": draw(st.integers(1, len(shape) - len(indices) + 1)),
        "dropped_dims": draw(st.sampled_from([0, 0, 1, 2, 9])),
        "broadcast": draw(st.lists(st.sampled_from([False, False, True]), min_size=7, max_size=7)),
        "accumulate": draw(st.booleans()),
    }


@settings(max_examples=200)
@given(call=put_calls())
def test_index_put_matches_the_reference(device, call):
    shape, accumulate, dtype = call["shape"], call["accumulate"], torch.float32
    indices = []
    for d, kind in enumerate(call["indices"]):
        if kind == "mask":
            indices.append(torch.rand(shape[d : d + call["mask_dims"]]) < 0.6)
        else:
            indices.append(None if kind is None else torch.randint(-shape[d], shape[d], kind))
    # PyTorch's indexing says which element each update goes to.
    elements = torch.ops.aten.index(torch.arange(math.prod(shape)).view(shape), indices)
    values_shape = [1 if b else n for n, b in zip(elements.shape, call["broadcast"], strict=False)]
    values = make_data(values_shape[call["dropped_dims"] :], dtype, "ties")
    target = call["layout"].apply(make_data(shape, dtype, "ties").to(device))
    inputs = (target.requires_grad_(), values.to(device, copy=True).requires_grad_())

    moved = [index if index is None else index.to(device) for index in indices]
    result = torchops.index_put(inputs[0], moved, inputs[1], accumulate)
    updates, reduce = values.expand(elements.shape).flatten(), "sum" if accumulate else "set"
    expected = reference_scatter(target.flatten(), 0, elements.flatten(), updates, reduce)
    assert_same_bytes(result, expected.view(shape))
    assert result.stride() == target.clone().stride()

    grad = make_data(shape, dtype, "cancelling")
    target_grad, values_grad = torch.autograd.grad(result, inputs, grad.to(device))
    elements = elements.flatten()
    terms = grad.flatten()[elements]
    if not accumulate:
        terms[(elements[:, None] == elements).triu(1).any(1)] = 0
        grad.view(-1)[elements] = 0
    owners = torch.arange(values.numel()).view(values.shape)
    owners = owners.expand(torch.ops.aten.index(grad, indices).shape).flatten()
    sums = reference_scatter(torch.zeros(values.numel()), 0, owners, terms)
    assert_same_bytes(target_grad, grad)
    assert_same_bytes(values_grad, sums.view(values.shape))


@pytest.mark.parametrize("values_shape", [(), (1,), (3,), (1, 3)], ids=str)
def test_one_value_or_row_under_a_mask(device, values_shape):
    target, values = torch.randn(4, 3, device=device), torch.randn(values_shape, device=device)
    arguments = (target, [torch.tensor([True, False, False, True], device=device)], values)
    assert torchops.explain("_index_put", *arguments).strategy == "mask"
    assert_same_bytes(torchops.index_put(*arguments), torch.index_put(*arguments))


def test_more_index_tensors_than_one_pass_takes(device):
    target = torch.zeros([2] * 11, dtype=torch.int64)
    indices, values = torch.randint(-2, 2, (11, 50)), torch.arange(50)
    result = torchops.index_put(
        target.to(device), list(indices.to(device)), values.to(device), True
    )
    assert_same_bytes(result, target.index_put(list(indices), values, True))


@accumulating_or_not
@pytest.mark.parametrize("form", ["apart", "mask"])
def test_derivatives_of_index_put(device, accumulate, form):
    index = torch.tensor([-1, 0, 1], device=device)
    mask = torch.tensor([True, False, True], device=device)
    indices = (index, None, index * 0) if form == "apart" else (None, mask)
    inputs = leaves(device, (2, 3, 2), (3,) if form == "apart" else (2,))
    check_derivatives(lambda x, y: torchops.index_put(x, indices, y, accumulate), inputs)


@pytest.mark.filterwarnings("error:There is a performance drop")
@pytest.mark.parametrize("index_dim", [0, None])
def test_vmap_of_values_and_gradients(device, index_dim):
    targets, values = torch.randn(2, 3, 4, device=device), torch.randn(2, 5, 4, device=device)
    indices = make_index((2, 5), 3).to(device)

    def loss(target, index, values):
        added = torchops.index_add(target, 0, index, values, alpha=2)
        return torchops.index_put(added, (index,), values[0], accumulate=True)[1, 2] ** 2

    both = torch.func.grad_and_value(loss, argnums=2)
    index = indices if index_dim == 0 else indices[0]
    batched = torch.vmap(both, (0, index_dim, 0))(targets, index, values)
    for i in range(2):
        sample = both(targets[i], index.expand(2, 5)[i], values[i])
        for together, alone in zip(batched, sample, strict=True):
            assert_same_bytes(together[i], alone)


def test_opcheck(device):
    target, values = leaves(device, (4, 3), (2, 3))
    index = torch.tensor([1, 1], device=device)
    torch.library.opcheck(detops._index_put.default, (target.T, [None, index], values.T, True))
    torch.library.opcheck(detops._index_put_gradient.default, (target, [index], [3], False))
    torch.library.opcheck(detops._index_add.default, (target, 0, index, values, 2))


def test_compiled_with_masks_and_dynamic_shapes(device):
    def function(target, index, values):
        target = torchops.index_add(target, 0, index, values, alpha=0.5)
        target = torchops.index_reduce(target, 0, index, values, "amin")
        target = torchops.index_put(target, (index - 1,), values, accumulate=True)
        return torchops.index_put(target, (target > 0,), values[0, 0])

    torch.compiler.reset()
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=True)
    for slots, length, width in [(4, 7, 3), (9, 20, 5)]:
        target, values = leaves(device, (slots, width), (length, width))
        inputs = (target, make_index((length,), slots).to(device), values)
        assert_same_results_and_gradients(compiled, function, inputs)


@pytest.mark.cuda
@accumulating_or_not
def test_host_indices_and_scalars_with_a_cuda_target(accumulate):
    target, value = torch.arange(4.0), torch.tensor(7.0)
    for index in (torch.tensor([1, -1]), target > 1):
        result = torchops.index_put(target.cuda(), (index,), value, accumulate)
        assert_same_bytes(result, target.index_put((index,), value, accumulate))


@pytest.mark.cuda
def test_graphs_capture_index_put_and_index_add():
    target, values = torch.randn(4, 3, device="cuda"), torch.randn(2, 3, device="cuda")
    index = torch.tensor([1, 3], device="cuda")

    def function():
        result = torchops.index_add(target, 0, index, values, alpha=3)
        result = torchops.index_put(result, (index - 2,), values, accumulate=True)
        result = torchops.index_put(result, (result > 1,), torch.tensor(1.0))
        return torchops.index_put(result, (result[:, 0] < 0,), values[0])

    function()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = function()
    index.fill_(2)
    graph.replay()
    assert_same_bytes(captured, function())
