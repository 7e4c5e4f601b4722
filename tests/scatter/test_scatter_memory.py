"""A scatter's memory follows its updates, and no shortage of it changes a bit."""

import contextlib
import functools

import pytest
import torch
import torch.nn.functional as F
from exact import FLOATS, assert_same_bytes, make_data, raises_index_error
from memory_use import MB, gpu_with_room_for, peak_bytes, short_of_memory
from scatter_reference import has_reduce, name_of, reference_scatter

import torchops
from torchops.torch_scatter import scatter_max, scatter_min

pytestmark = pytest.mark.filterwarnings("ignore:.*(beta|deprecated|invariant)")

REDUCES = ["sum", "mean", "prod", "amax", "amin", "set"]
DTYPES = [*FLOATS, torch.complex64, torch.int8, torch.int16, torch.int32, torch.int64, torch.bool]
KINDS = [
    pytest.param(dtype, reduce, id=f"{name_of(dtype)}-{reduce}")
    for dtype in DTYPES
    for reduce in REDUCES
    if has_reduce(dtype, reduce)
]
ROUTES = ["pieces", "passes"]

det_scatter_ = torch.ops.detops.det_scatter_


@pytest.fixture(autouse=True)
def patched():
    with torchops.patch(strict=True):
        yield


def cropped(tensor, device):
    """The same values inside a larger tensor, which is returned too."""
    whole = tensor.new_ones([size + 3 for size in tensor.shape], device=device)
    part = whole[tuple(slice(1, -2) for _ in tensor.shape)]
    return part.copy_(tensor), whole


def assert_only_part_changed(whole, expected):
    assert_same_bytes(whole, cropped(expected, "cpu")[1])


@pytest.mark.parametrize(("dtype", "reduce"), KINDS)
@pytest.mark.parametrize("include_self", [True, False])
def test_every_route_is_exact(device, dtype, reduce, include_self):
    start, src = make_data((3, 40, 4), dtype), make_data((2, 9, 4), dtype)
    index = torch.randint(4, (2, 9, 1)).mul(13).expand(2, 9, 4)
    expected = reference_scatter(start, 1, index, src, reduce, include_self)
    arguments = (1, index[..., :1].to(device).expand(2, 9, 4), cropped(src, device)[0], reduce)
    for route in ["", *ROUTES]:
        part, whole = cropped(start, device)
        with short_of_memory(route):
            result = torchops.det_scatter(part, *arguments, include_self=include_self)
            det_scatter_(part, *arguments, include_self=include_self)
        assert_same_bytes(result, expected)
        assert_only_part_changed(whole, expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int32])
@pytest.mark.parametrize("reduce", REDUCES)
@pytest.mark.parametrize(
    ("updates", "slots", "width"), [(700, 300, 1), (20, 3, 1100), (140_000, 2, 1), (600, 5, 70)]
)
def test_passes_over_ranges_columns_and_chunks(device, dtype, reduce, updates, slots, width):
    if reduce == "prod":
        updates = min(updates, 700)
    kind = "cancelling" if dtype.is_floating_point and reduce != "prod" else "normal"
    start, src = make_data((slots, width), dtype), make_data((updates, width), dtype, kind)
    index = torch.randint(slots, (updates, 1), device=device).expand(-1, width)
    arguments = (start.to(device), 0, index, src.to(device), reduce)
    with short_of_memory("passes"):
        result = torchops.det_scatter(*arguments)
    assert_same_bytes(result, torchops.det_scatter(*arguments))


@pytest.mark.parametrize("reduce", REDUCES)
def test_passes_keep_the_rules_for_zeros_and_nan(device, reduce):
    values = torch.tensor([0.0, -0.0, 1.0, -1.0, float("inf"), -float("inf"), float("nan")])
    triples = torch.cartesian_prod(values, values, values).to(device)
    arguments = (
        triples[:, :1],
        1,
        triples.new_zeros(len(triples), 2).long(),
        triples[:, 1:],
        reduce,
    )
    with short_of_memory("passes"):
        result = torchops.det_scatter(*arguments)
    assert_same_bytes(result, torchops.det_scatter(*arguments))


def grouped_calls(device):
    """Calls that reach the scatter kernels with groups, source rows, weights or positions."""
    table = make_data((30, 9), torch.float32).to(device)
    weights = make_data((200,), torch.float32).to(device)
    index = torch.randint(30, (200,), device=device)
    offsets = torch.tensor([0, 0, 7, 150, 150, 200], device=device)
    ties = torch.randint(3, (2, 200, 3), device=device).float()
    sparse = (table * (table > 0)).to_sparse()

    def bag(mode, **options):
        weight = table.clone().requires_grad_()
        bags = F.embedding_bag(index, weight, offsets[:-1], mode=mode, **options)
        return bags, *torch.autograd.grad(bags, weight, bags.detach())

    return [
        lambda: bag("sum", per_sample_weights=weights),
        lambda: bag("mean", padding_idx=3),
        lambda: bag("max"),
        lambda: [
            torch.segment_reduce(weights, r, offsets=offsets) for r in ("prod", "mean", "min")
        ],
        lambda: [matrix @ table.T for matrix in (sparse, sparse.to_sparse_csr())],
        lambda: (*scatter_max(ties, index, 1, dim_size=40), *scatter_min(ties, index, 1)),
        lambda: [torch.bincount(index, weights), torch.histc(weights, 7)],
    ]


@pytest.mark.sanitize
def test_passes_serve_every_caller_of_the_kernels(device):
    for call in grouped_calls(device):
        with short_of_memory("passes"):
            results = call()
        for result, expected in zip(results, call(), strict=True):
            assert_same_bytes(result, expected)


def indexed_writes(device):
    """Each writes `values`, of the shape given, into a (9, 8, 7) target."""
    i = torch.tensor([[0, -1, 3], [3, 3, 0]], device=device)
    j = torch.tensor([1, 1, -2], dtype=torch.int32, device=device)
    mask = torch.eye(9, 8, dtype=torch.bool, device=device)
    places = [(i, j), (i, None, j), (None, i, j), (i, j, j), (None, i), (mask,)]
    shapes = [(2, 3, 7), (2, 1, 8), (9, 2, 3), (2, 3), (9, 2, 3, 7), (8, 7)]
    for accumulate in (False, True):
        for indices, shape in zip(places, shapes, strict=True):
            yield shape, lambda x, y, p=indices, a=accumulate: torch.ops.aten.index_put_(x, p, y, a)
            yield (
                shape,
                lambda x, y, p=indices, a=accumulate: x.copy_(torchops.index_put(x, p, y, a)),
            )
        yield (3, 2), lambda x, y, a=accumulate: x.put_(i.T * 100, y, a)


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64, torch.int16])
@pytest.mark.parametrize("route", ["", *ROUTES])
def test_indexed_writes_into_a_crop(device, dtype, route):
    start = make_data((9, 8, 7), dtype)
    for shape, write in indexed_writes(device):
        values = make_data(shape, dtype)
        expected = write(start.to(device, copy=True), values.to(device)).cpu()
        part, whole = cropped(start, device)
        with short_of_memory(route):
            write(part, cropped(values, device)[0])
        assert_only_part_changed(whole, expected)


@pytest.mark.parametrize("route", ["", *ROUTES])
@pytest.mark.parametrize("reduce", ["sum", "prod", "set"])
def test_a_bad_index_leaves_the_target_unchanged(device, route, reduce):
    start = make_data((3, 40, 4), torch.float32)
    index = torch.zeros(3, 9, 4, dtype=torch.long, device=device)
    index[2, 8, 3] = 40
    part, whole = cropped(start, device)
    src = cropped(torch.ones(3, 9, 4), device)[0]
    message = r"index 40 at position 107 is out of range \[0, 40\)"
    with raises_index_error(message), short_of_memory(route):
        det_scatter_(part, 1, index, src, reduce)
    assert_only_part_changed(whole, start)


@pytest.mark.cuda
@pytest.mark.parametrize("route", ROUTES)
def test_a_bad_index_makes_a_new_result_nan(route):
    index = torch.zeros(3, 9, 4, dtype=torch.long, device="cuda")
    index[2, 8, 3] = -1
    start, src = torch.zeros(3, 5, 4, device="cuda"), cropped(torch.ones(3, 9, 4), "cuda")[0]
    # The error may come from a later step of the same call, which then returns nothing.
    with raises_index_error("index -1"), short_of_memory(route):
        assert torchops.scatter_add(start, 1, index, src).isnan().all()


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("shape", [(300,), (50, 3), (50, 16), (4, 50, 9)])
@pytest.mark.parametrize(
    ("dtype", "alpha"),
    [
        *[(dtype, 0.3) for dtype in FLOATS],
        (torch.complex64, -1.7),
        (torch.complex64, 0.3 - 1.7j),
        (torch.int16, -300),
        (torch.bool, False),
    ],
)
def test_alpha_gives_the_same_bits_without_stored_terms(device, route, shape, dtype, alpha):
    dim = len(shape) // 3
    source = make_data(shape, dtype).to(device).requires_grad_(dtype.is_floating_point)
    start = make_data((*shape[:dim], 5, *shape[dim + 1 :]), dtype).to(device)
    index = torch.randint(5, (shape[dim],), device=device)

    def results():
        ours = torchops.index_add(start, dim, index, source, alpha=alpha)
        gradients = torch.autograd.grad(ours, source, start) if source.requires_grad else ()
        return ours, start.index_add(dim, index, source, alpha=alpha), *gradients

    with short_of_memory(route):
        found = results()
    for result, expected in zip(found, results(), strict=True):
        assert_same_bytes(result, expected)


def test_alpha_in_the_kernel_has_first_and_second_derivatives(device):
    index = torch.randint(4, (12,), device=device)
    inputs = [
        torch.randn(n, 2, dtype=torch.cdouble, device=device).requires_grad_() for n in (4, 12)
    ]

    def function(start, source):
        return torchops.index_add(start, 0, index, source, alpha=0.5 - 2j)

    with short_of_memory("pieces"):
        assert "ScaledIndexAdd" in function(*inputs).grad_fn.name()
        assert torch.autograd.gradcheck(function, inputs, fast_mode=True)
        assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)


def small_writes(device):
    """In-place calls that write a few elements of a 16 MB target that does not fold."""
    image = torch.zeros(2048, 2048, device=device)[1:-1, 1:-1]
    cache = torch.zeros(4, 8, 2048, 64, device=device)
    i = torch.arange(8, device=device)
    per_sample = i[:4].view(4, 1, 1, 1).expand(4, 8, 1, 64)
    ones = torch.ones(4, 8, 1, 64, device=device)
    for accumulate in (False, True):
        yield lambda a=accumulate: image.index_put_((i, i), ones[0, :, 0, 0], a)
        yield lambda a=accumulate: image.put_(i, ones[0, :, 0, 0], a)
        yield lambda a=accumulate: image.index_put_((i[:0], i[:0]), ones[0, 0, 0, 0], a)
        yield lambda a=accumulate: cache[:, :4].index_put_((i[:4], i[:4], i[:4]), ones[:, 0, 0], a)
    yield lambda: cache[:, :4].index_copy_(2, i[:1], ones[:, :4])
    yield lambda: cache[:, :4].index_add_(2, i[:1], ones[:, :4], alpha=2)
    yield lambda: cache.scatter_(2, per_sample, ones)
    for reduce in REDUCES[:-1]:
        yield lambda r=reduce: cache.scatter_reduce_(2, per_sample, ones, r)


def test_scratch_in_place_follows_the_updates(device):
    for write in small_writes(device):
        assert peak_bytes(write, device) < MB // 2


@pytest.mark.parametrize("dtype", [*FLOATS, torch.int16])
def test_a_histogram_in_pieces_has_the_same_counts(device, dtype):
    if device == "cpu" and not dtype.is_floating_point:
        pytest.skip("PyTorch counts integers on CUDA alone")
    values = cropped((torch.randn(30, 25) * 9).to(dtype), device)[0]
    for arguments in [(1,), (7, -9, 9), (19, -9, 9)]:
        with short_of_memory("pieces"):
            counts = values.histc(*arguments)
        assert_same_bytes(counts, values.contiguous().histc(*arguments))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int16])
def test_bincount_of_a_narrow_index_in_pieces(device, dtype):
    index = torch.randint(120, (600,), dtype=dtype, device=device)[::2]
    for weights in (None, make_data((300,), torch.float32, "cancelling").to(device)):
        with short_of_memory("pieces"):
            counts = torch.bincount(index, weights, minlength=130)
        assert_same_bytes(counts, torch.bincount(index.long(), weights, minlength=130))


@pytest.mark.parametrize("reduce", ["sum", "mean", "max"])
def test_segments_of_many_rows_need_no_key_for_each_element(device, reduce):
    data = make_data((3, 40), torch.float32).to(device)
    offsets = torch.tensor([[0, 9, 40], [5, 5, 30], [0, 0, 0]], dtype=torch.int32, device=device)
    with short_of_memory("pieces"):
        result = torch.segment_reduce(data, reduce, offsets=offsets, axis=1)
        with raises_index_error("offset"):
            torch.segment_reduce(data, reduce, offsets=offsets + 1, axis=1)
    assert_same_bytes(result, torch.segment_reduce(data, reduce, offsets=offsets, axis=1))


def sparse_extreme_and_gradients(matrix, dense, reduce):
    matrix, dense = matrix.detach().requires_grad_(), dense.detach().requires_grad_()
    result = torch.sparse.mm(matrix, dense, reduce)
    by_matrix, by_dense = torch.autograd.grad(result, (matrix, dense), result.detach())
    return result, by_matrix.values(), by_dense


def test_sparse_products_in_pieces_have_the_same_bits(device):
    # Whole numbers, since the last bit of PyTorch's complex product depends on the layout.
    matrix, dense = (
        torch.view_as_complex(torch.randint(-9, 9, (*shape, 2), device=device).float())
        for shape in [(20, 30), (30, 5)]
    )
    matrix[::3] = 0

    def results():
        yield torch.addmm(matrix[:, :5], matrix.to_sparse_csr(), dense)
        for reduce in ("amax", "amin") if device == "cpu" else ():
            yield from sparse_extreme_and_gradients(matrix.real.to_sparse_csr(), dense.real, reduce)

    with short_of_memory("pieces"):
        found = list(results())
    for result, expected in zip(found, results(), strict=True):
        assert_same_bytes(result, expected)


def sparse_products(matrix, dense):
    """Each form that would hold a second result, or a second list of values."""
    start = make_data((matrix.size(0), dense.size(1)), dense.dtype).to(dense.device)
    for sparse in (matrix.to_sparse_csr(), matrix.to_sparse()):
        yield torch.addmm(start, sparse, dense, beta=0.3, alpha=1.7)
        yield torch.addmm(start[0], sparse, dense, beta=-2)
        yield torch.addmm(start, sparse, dense, beta=3, out=start.new_empty(0))
        yield start.clone().addmm_(sparse, dense, beta=0.5)
        yield dense.T @ sparse.t()
    square = start[:, :1].repeat(1, len(dense))[: len(dense)].cumsum(1)
    yield torch.mm(matrix[: len(dense)].to_sparse_csr(), square, out=square)
    yield torch.sparse.sampled_addmm(
        matrix.to_sparse_csr(), start, dense.T, beta=2, alpha=3
    ).values()


@pytest.mark.parametrize("route", ROUTES)
def test_scaled_sparse_products_keep_their_bits_and_strides(device, route):
    def results():
        torch.manual_seed(1)
        matrix = make_data((40, 30), torch.float32).relu()
        matrix[::7] = 0
        return list(sparse_products(matrix.to(device), torch.randn(30, 9).to(device)))

    with short_of_memory(route):
        found = results()
    for result, expected in zip(found, results(), strict=True):
        assert_same_bytes(result, expected)
        assert result.stride() == expected.stride()


def test_a_reduction_writes_straight_to_out(device):
    x = torch.randn(2, 64, 1024, device=device)
    values, indices = torch.empty_like(x[0]), torch.empty_like(x[0], dtype=torch.int64)
    one = (torch.sum, torch.mean, torch.nansum, torch.var, torch.std, torch.logsumexp)
    calls = [(call, values) for call in (*one, torch.linalg.vector_norm)]
    calls += [(call, (values, indices)) for call in (torch.max, torch.median)]
    for call, out in calls:
        assert peak_bytes(functools.partial(call, x, dim=0, out=out), device) < values.nbytes, call
        expected = call(x, dim=0)
        for pair in (
            zip(out, expected, strict=True) if isinstance(out, tuple) else [(out, expected)]
        ):
            assert_same_bytes(*pair)


@pytest.mark.parametrize(("dim", "keepdim"), [(0, False), (-1, False), (1, True)])
def test_argmax_needs_no_room_for_all_the_maxima(device, dim, keepdim):
    x = torch.randint(3, (11, 3, 90), device=device).float().permute(2, 1, 0)
    expected = x.argmax(dim, keepdim)
    with short_of_memory("pieces"):
        assert_same_bytes(x.argmax(dim, keepdim), expected)
        out = torch.empty_like(expected)
        assert peak_bytes(lambda: torch.argmax(x, dim, keepdim, out=out), device) <= 512
    assert_same_bytes(out, expected)


def test_a_sparse_extreme_stores_no_terms():
    matrix, dense = torch.rand(64, 1024).to_sparse_csr(), torch.randn(1024, 64)
    terms = 4 * matrix.values().numel() * 64
    assert (
        peak_bytes(lambda: sparse_extreme_and_gradients(matrix, dense, "amax"), "cpu") < terms / 6
    )


def calls_on_a_large_source(device, elements):
    """None of these needs much memory in PyTorch."""
    source = torch.rand(elements, device=device)
    rows, cloud = source.view(-1, 256), source.view(64, 16, -1)
    index = torch.randint(100, (len(rows),), device=device)
    per_sample = torch.randint(100, (64, 1, cloud.size(2)), device=device).expand_as(cloud)
    everywhere = index[:1].expand(elements)
    halves = torch.full((64, 2), elements // 128, device=device)
    yield lambda: torch.segment_reduce(source.view(64, -1), "sum", lengths=halves, axis=1)
    yield lambda: source.histc(100, 0, 1)
    yield lambda: rows[:, 1:].histc(100, 0, 1)
    yield lambda: source.view(torch.uint8)[:elements].bincount()
    yield lambda: source.view(torch.uint8)[:elements].bincount(source)
    yield lambda: rows.new_zeros(100, 256).index_add_(0, index, rows, alpha=2)
    yield lambda: torchops.index_add(rows.new_zeros(100, 256), 0, index, rows, alpha=2)
    yield lambda: rows.new_zeros(100).index_add_(0, everywhere, source, alpha=2)
    yield lambda: rows.new_zeros(64, 16, 100).scatter_add_(2, per_sample, cloud)
    yield lambda: rows.new_zeros(256, 100).index_add_(1, index, source.view(256, -1))
    yield lambda: rows.new_zeros(256, 100).index_add_(1, index, source.view(256, -1), alpha=2)


@pytest.mark.cuda
@pytest.mark.slow
def test_no_operator_copies_a_large_source():
    peaks = [peak_bytes(call, "cuda") // MB for call in calls_on_a_large_source("cuda", 128 * MB)]
    assert max(peaks) < 96, peaks


def calls_with_large_scratch():
    """Each needs hundreds of megabytes of scratch, where PyTorch needs none."""
    updates, side = 40_000_000, 2000
    src = torch.rand(updates, device="cuda") + 0.5
    index = torch.randint(side * side, (updates,), device="cuda")
    rows, columns = index // side, index % side
    flat = lambda x: x.view(-1)[: side * side]  # noqa: E731
    yield lambda x: flat(x).scatter_add_(0, index, src)
    yield lambda x: flat(x).index_add_(0, index, src, alpha=3)
    yield lambda x: flat(x).scatter_(0, index, src)
    yield lambda x: flat(x).scatter_reduce_(0, index, src, "amax")
    yield lambda x: flat(x).scatter_reduce_(0, index[: updates // 4], src, "prod")
    yield lambda x: x[1:, 1:].index_put_((rows, columns), src)
    yield lambda x: x[1:, 1:].put_(index, src, accumulate=True)


@pytest.mark.cuda
@pytest.mark.slow
def test_a_call_that_fits_pytorch_fits_with_96_mb_to_spare():
    start = torch.randn(2001, 2001, device="cuda")
    for call in calls_with_large_scratch():
        expected, target = start.clone(), start.clone()
        call(expected)
        with gpu_with_room_for(96 * MB):
            call(target)
        assert_same_bytes(target, expected)


def calls_with_large_operands():
    """Yields a call, and the megabytes of the results that it allocates."""
    rows, entries = 1 << 20, 1 << 25
    offsets = torch.arange(0, entries + 1, entries // rows, device="cuda")
    columns = torch.arange(entries, device="cuda") % 4096
    matrix = torch.sparse_csr_tensor(offsets, columns, torch.randn(entries, device="cuda"))
    dense, start = torch.randn(4096, 48, device="cuda"), torch.randn(rows, 48, device="cuda")
    yield lambda: torch.addmm(start, matrix, dense, beta=2), 192
    yield lambda: torch.addmm(start[:, :2], matrix, dense[:, :2], alpha=3), 8
    yield lambda: start.clone().addmm_(matrix, dense), 192
    yield lambda: torch.sparse.sampled_addmm(matrix, start, dense.T, beta=2).values(), 392
    yield lambda: start.clone().view(-1).cumsum_(0), 192
    yield lambda: F.embedding_bag(columns, dense[:, :2], offsets[:-1], padding_idx=0), 272


@pytest.mark.cuda
@pytest.mark.slow
def test_products_scans_and_bags_need_no_more_than_96_mb_beside_their_results():
    for call, results in calls_with_large_operands():
        expected = call()
        with gpu_with_room_for((results + 96) * MB):
            result = call()
        assert torch.equal(result, expected)


@pytest.mark.cuda
@pytest.mark.slow
def test_without_room_for_a_pass_the_target_is_unchanged():
    target = torch.zeros(4_000_000, device="cuda")
    index = torch.randint(len(target), (40_000_000,), device="cuda")
    src = torch.ones(len(index), device="cuda")
    with gpu_with_room_for(0):
        filling = []  # for the gaps in what the allocator holds already
        with contextlib.suppress(torch.OutOfMemoryError):
            while True:
                filling.append(torch.empty(2 * MB, dtype=torch.uint8, device="cuda"))
        with pytest.raises(torch.OutOfMemoryError):
            target.scatter_add_(0, index, src)
    assert not target.any()
