"""Every overload of release 0.1.0's patch beside stock PyTorch, on the same seeded arguments.

Set TORCHOPS_DIFFERENTIAL_SEEDS to try more calls than CI does.
"""

import contextlib
import os
import re

import pytest
import torch
from memory_use import MB, peak_bytes
from random_calls import OVERLOADS, UNCHECKED_OVERLOADS, Draw

import torchops

pytestmark = pytest.mark.filterwarnings("ignore")

SEEDS = range(int(os.environ.get("TORCHOPS_DIFFERENTIAL_SEEDS", "40")))
DRAWS = {
    name: (draw, table is OVERLOADS)
    for table in (OVERLOADS, UNCHECKED_OVERLOADS)
    for names, draw in table.items()
    for name in names.split()
}
# Their other results serve the backward pass, which is compared instead.
FIRST_RESULT_ONLY = ("_embedding_bag", "_sparse_mm_reduce_impl")


def map_tensors(function, value):
    if isinstance(value, (list, tuple)):
        return [map_tensors(function, item) for item in value]
    return function(value) if isinstance(value, torch.Tensor) else value


class Call:
    def __init__(self, name, seed, device):
        self.name, self.seed, self.device = name, seed, device
        base, _, overload = name.partition(".")
        self.overload = getattr(getattr(torch.ops.aten, base), overload or "default")
        self.binding = getattr(torch, base, None) or getattr(torch.Tensor, base, None)

    def arguments(self):
        """The same new tensors each time."""
        draw, (make, may_spoil) = Draw(f"{self.name} {self.seed}"), DRAWS[self.name]
        values = make(draw)
        mistake = draw.choice(["value", "device", None, None]) if may_spoil else None
        if mistake == "value":
            draw.spoil(values)

        def place(tensor):
            if not may_spoil and tensor.dtype == torch.long:  # The public functions see to this.
                return tensor.to(self.device)
            strays = draw.random() < 0.4 and mistake == "device"
            return draw.restride(tensor, "cpu" if strays else self.device)

        values = map_tensors(place, values)
        positional, named = [], {}
        for parameter in self.overload._schema.arguments:
            if parameter.is_out:
                is_second = any(map(torch.is_tensor, named.values()))
                named[parameter.name] = self.make_out(draw, values, is_second)
            elif values[len(positional) + len(named) :]:
                value = values[len(positional) + len(named)]
                if parameter.kwarg_only:
                    named[parameter.name] = value
                else:
                    positional.append(value)
        return positional, named

    def make_out(self, draw, values, is_second):
        """Empty, or with the first argument's shape, which is right for a scatter."""
        shape = values[0].shape if draw.flag() or self.name.startswith("addm") else [0]
        if self.name == "mm.out":  # PyTorch does not resize these.
            shape = [len(values[0]), values[1].size(1)]
        dtype = torch.long if is_second or self.name.startswith("arg") else values[0].dtype
        return draw.restride(torch.zeros(shape, dtype=dtype), self.device)

    def run(self, boxed):
        """Returns the results and gradients, or the error."""
        positional, named = self.arguments()
        leaves = []
        if self.name in FIRST_RESULT_ONLY:
            leaves = [x for x in positional if torch.is_tensor(x) and x.is_floating_point()]
            leaves = [x.requires_grad_() for x in leaves]
        try:
            results = self.invoke(boxed, positional, named)
            results = list(results) if isinstance(results, tuple) else [results]
            if self.name.startswith(FIRST_RESULT_ONLY):
                results = results[:1]
            if leaves:
                results += torch.autograd.grad(results[0].sum(), leaves)
            torchops.raise_pending_errors()
        except (RuntimeError, IndexError, TypeError, ValueError) as error:
            return error
        return [result.detach() for result in results]

    def invoke(self, boxed, positional, named):
        takes_none = any(isinstance(x, list) and any(i is None for i in x) for x in positional)
        if boxed or self.binding is None or takes_none:
            return self.overload(*positional, **named)
        outs = [p.name for p in self.overload._schema.arguments if p.is_out]
        if outs:
            tensors = tuple(named.pop(name) for name in outs)
            named["out"] = tensors if len(tensors) > 1 else tensors[0]
        return self.binding(*positional, **named)

    def __str__(self):
        def describe(x):
            layout = x.stride() if x.layout == torch.strided else x.layout
            return f"<{x.dtype} {x.device} {tuple(x.shape)} {layout}>"

        positional, named = self.arguments()
        values = map_tensors(describe, [*positional, *named.values()])
        return f"seed {self.seed}: {self.name}{values}"


def strides_that_matter(x):
    if x.layout != torch.strided or x.numel() == 0:
        return x.layout
    return [stride for size, stride in zip(x.shape, x.stride(), strict=True) if size > 1]


def summary(outcome):
    return f"{outcome!r:.160}" if isinstance(outcome, Exception) else "a result"


def difference(stock, patched):
    if isinstance(stock, Exception) or isinstance(patched, Exception):
        is_caught_alike = isinstance(stock, Exception) and isinstance(patched, type(stock))
        return None if is_caught_alike else f"{summary(stock)} became {summary(patched)}"
    for theirs, ours in zip(stock, patched, strict=True):
        try:
            torch.testing.assert_close(ours, theirs, equal_nan=True)
        except AssertionError as error:
            return " ".join(str(error).split())
        if strides_that_matter(ours) != strides_that_matter(theirs):
            return f"strides {theirs.stride()} became {ours.stride()}"
    return None


# Patterns for the summaries of PyTorch's outcome and ours.
ALLOWED = [
    # PyTorch lacks the kernel, or fails through no fault of the caller's.
    ("^NotImplementedError|not implemented for|INTERNAL ASSERT FAILED", ""),
    ("both outputs to have same strides|CUDA error: invalid argument", "a result"),
    # Of two mistakes in one call, either may be named.
    ("^IndexError", "complex"),
    ("dtype must match", "Dimension out of range"),
    ("dimension with size 0", "cannot be broadcast"),
]


def is_allowed(call, stock, patched):
    names_an_index = re.search("at position|every index", summary(patched))
    if isinstance(patched, IndexError) and names_an_index and call.arguments()[0][0].numel() == 0:
        return True  # A bad index into empty slices, which we report.
    return any(
        re.search(theirs, summary(stock)) and re.search(ours, summary(patched))
        for theirs, ours in ALLOWED
    )


def has_bad_index(name, seed):
    """As the patch on the CPU tells. In PyTorch's kernel, it would end the CUDA context."""
    outcome = Call(name, seed, "cpu").run(boxed=True)
    return isinstance(outcome, Exception) and re.search(r"out of (range|bound)", str(outcome))


@pytest.mark.parametrize("name", DRAWS)
@pytest.mark.unsanitized(
    "initcheck",
    when=lambda name, **_: re.search("embedding|sampled_addmm", name),
    reason="PyTorch reads unwritten memory here",
)
def test_the_patch_does_what_pytorch_does(device, name):
    if name == "_sparse_mm_reduce_impl" and device == "cuda":
        pytest.skip("PyTorch has it for the CPU alone")
    calls = [Call(name, seed, device) for seed in SEEDS]
    if device == "cuda":
        with torchops.patch():
            calls = [call for call in calls if not has_bad_index(name, call.seed)]
    cases = [(call, boxed) for call in calls for boxed in (True, False)]
    stock = [call.run(boxed) for call, boxed in cases]
    with torchops.patch() as patch:
        patched = [call.run(boxed) for call, boxed in cases]
    assert sum(patch.served.values()) > len(cases) // 8

    found = {
        f"{call}: {message}"
        for (call, _), theirs, ours in zip(cases, stock, patched, strict=True)
        if (message := difference(theirs, ours)) and not is_allowed(call, theirs, ours)
    }
    if found:
        pytest.fail(f"{len(found)} differ:\n" + "\n".join(sorted(found)[:6]), pytrace=False)


def large_calls(layout):
    """One call of each family, on operands of 128 MB in the given layout."""
    x = layout(torch.rand(1 << 17, 256, device="cuda"))
    rows, width = x.shape
    index = torch.randint(1000, (rows,), device="cuda")
    spread, few = index[:, None].expand_as(x), index[:8].unique()
    lengths = torch.bincount(index)
    offsets = lengths.cumsum(0) - lengths
    table = layout(torch.rand(1000, 256, device="cuda"))
    matrix = torch.rand(100, rows, device="cuda").lt(0.1).float().to_sparse_csr()
    places = torch.arange(rows, device="cuda")
    return {
        "scatter": lambda: table.scatter_(0, spread, x),
        "scatter_add": lambda: table.scatter_add_(0, spread, x),
        "scatter_reduce": lambda: table.scatter_reduce_(0, spread, x, "amax"),
        "index_add": lambda: table.index_add_(0, index, x, alpha=2),
        "index_reduce": lambda: table.index_reduce_(0, index, x, "prod"),
        "index_copy": lambda: x.index_copy_(0, few, table[: len(few)]),
        "index_put": lambda: table.index_put_((index,), x),
        "index_put into few": lambda: x.index_put_((few, few % width), table[0, 0], True),
        "mask": lambda: x.index_put_((index == 0,), table[0]),
        "put": lambda: x.put_(few, table[0, : len(few)]),
        "sum": lambda: (x.sum(), x.sum(0), x.mean(1), x.nansum(0), x.sum(0, dtype=torch.float64)),
        "max": lambda: (x.max(0), x.min(1), x.argmax(0)),
        "histc": lambda: x.histc(100),
        "bincount": lambda: index.bincount(x[:, 0]),
        "segment_reduce": lambda: torch.segment_reduce(x, "sum", lengths=lengths),
        "embedding_bag": lambda: torch.embedding_bag(x, places, offsets),
        "embedding": lambda: torch.ops.aten.embedding_dense_backward(x, index, 1000, -1, False),
        "sparse": lambda: matrix @ x,
    }


@pytest.mark.cuda
@pytest.mark.slow
@pytest.mark.parametrize(
    "layout",
    [lambda x: x, lambda x: x.T.contiguous().T, lambda x: x[:, 1:]],
    ids=["dense", "transposed", "cropped"],
)
def test_the_patch_needs_little_more_memory_than_pytorch(layout):
    calls = large_calls(layout)
    peaks = []
    for context in (contextlib.nullcontext, torchops.patch):
        with context():
            peaks.append({name: peak_bytes(call, "cuda") for name, call in calls.items()})
    stock, patched = peaks
    assert {name: peak for name, peak in patched.items() if peak > stock[name] + 96 * MB} == {}
