"""Seeded arguments for the overloads that the patch covers, in odd layouts and with mistakes.

Values are small integers, whose sums PyTorch gets exactly too, and no two updates of an assignment
name one slot. So PyTorch's result is the only right one, apart from the last bits of a quotient.
"""

import math
import random

import torch

FLOATS = [torch.float32, torch.float64]
REALS = [*FLOATS, torch.float16, torch.bfloat16, torch.int8, torch.int32, torch.int64, torch.bool]
DTYPES = [*REALS, torch.complex64]
REDUCES = ["sum", "mean", "prod", "amax", "amin"]


class Draw(random.Random):
    """Each method named after an operator returns its functional form's arguments, on the CPU."""

    def shape(self, least_rank=0):
        rank = max(self.choice([0, 1, 1, 2, 2, 3, 3, 4]), least_rank)
        return [self.choice([0, *[1, 2, 3, 4] * 5]) for _ in range(rank)]

    def ints(self, shape, low, high):
        numbers = [self.randrange(low, max(high, low + 1)) for _ in range(math.prod(shape))]
        return torch.tensor(numbers, dtype=torch.long).view(shape)

    def values(self, shape, dtype):
        real = self.ints(shape, -2, 3)
        return (real + 1j * self.ints(shape, -1, 2) if dtype.is_complex else real).to(dtype)

    def distinct(self, count, size):
        return torch.tensor(self.sample(range(size), min(count, size)), dtype=torch.long)

    def flag(self):
        return self.random() < 0.5

    def target(self):
        shape = self.shape()
        dim = self.randrange(-max(len(shape), 1), max(len(shape), 1))
        return self.values(shape, self.choice(DTYPES)), dim

    def scatter(self, *more, sets=False):
        target, dim = self.target()
        shape = [self.choice([size, size, max(size - 1, 0)]) for size in target.shape]
        if not shape:
            index = self.ints([], 0, 1)
        elif sets:
            slots = self.ints([*shape[:dim], 1, *shape[dim:][1:]], 0, 4)
            places = torch.arange(shape[dim]).view(-1, *[1] * len(shape[dim:][1:]))
            index = (slots + places) % max(target.size(dim), 1)
        else:
            shape[dim] = self.randrange(5) if target.size(dim) else 0
            index = self.ints(shape, 0, target.size(dim))
        src = self.values([size + self.choice([0, 0, 1]) for size in shape], target.dtype)
        return [target, dim, index, src, *more]

    def scatter_value(self, *more):
        return [*self.scatter()[:3], self.choice([0, 2, -1.0, True, 300, 1e10]), *more]

    def slices(self, *more, sets=False):
        target, dim = self.target()
        shape, slots = list(target.shape), target.size(dim) if target.dim() else 1
        count = self.randrange(5) if shape and slots else min(slots, 1)
        index = self.distinct(count, slots) if sets else self.ints([count], 0, slots)
        if shape:
            shape[dim] = len(index)
        return [target, dim, index, self.values(shape, target.dtype), *more]

    def index_put(self):
        target = self.values(self.shape(1), self.choice(DTYPES))
        accumulate, count = self.flag(), min(self.randrange(4), *target.shape)
        indices, has_mask = [], self.random() < 0.3
        for size in target.shape[: self.randint(1, target.dim())]:
            index = self.ints([count], -size, size) if accumulate else self.distinct(count, size)
            if has_mask:
                index = torch.zeros(size, dtype=torch.bool).index_fill(
                    0, self.distinct(count, size), 1
                )
                has_mask = self.flag()
            indices.append(index if self.random() < 0.7 else None)
        if all(index is None for index in indices):
            indices[-1] = index
        selected = target[tuple(slice(None) if i is None else i for i in indices)].shape
        shape = [self.choice([size, size, 1]) for size in selected][self.choice([0, 0, 1, 9]) :]
        return [target, indices, self.values(shape, target.dtype), accumulate]

    def put(self):
        target, accumulate = self.target()[0], self.flag()
        size = target.numel()
        index = self.ints([2, 2], -size, size) if accumulate and size else self.distinct(4, size)
        return [target, index, self.values([index.numel()], target.dtype), accumulate]

    def sum(self):
        x = self.target()[0]
        dims = self.sample(range(x.dim()), self.randint(0, x.dim()))
        return [x, self.choice([dims, dims, None]), self.flag(), self.choice([None, None, *FLOATS])]

    def extreme(self):
        return [*self.target(), self.flag()]

    def bincount(self):
        shape = [self.randrange(6)]
        index = self.ints(shape, 0, 5).to(self.choice([torch.uint8, torch.int32, torch.int64]))
        weights = self.values(shape, self.choice(REALS)) if self.flag() else None
        return [index, weights, self.randrange(7)]

    def histc(self):
        x = self.values(self.shape(), self.choice([*FLOATS, torch.int64]))
        return [x, self.randrange(1, 6), *self.choice([(0, 0), (-2, 2), (-1, 3), (1, 1), (2, 1)])]

    def segment_reduce(self):
        lengths = self.ints([self.randint(1, 4)], 0, 3)
        data = self.values([int(lengths.sum()), *self.shape()[:2]], self.choice(FLOATS))
        offsets = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])
        bounds = [lengths, None, None] if self.flag() else [None, None, offsets]
        reduce = self.choice(["sum", "mean", "prod", "max", "min"])
        return [data, reduce, *bounds, 0, False, self.choice([None, 0, 2])]

    def embedding_bag(self):
        weight = self.values([4, self.randint(1, 3)], self.choice(FLOATS))
        index, mode = self.ints([self.randint(2, 7)], 0, 4), self.randrange(3)
        offsets = torch.tensor([0, *sorted(self.randint(0, len(index)) for _ in range(2))])
        weights = self.values(index.shape, weight.dtype) if mode == 0 and self.flag() else None
        return [weight, index, offsets, False, mode, False, weights, False, self.choice([-1, 1])]

    def embedding_backward(self):
        index = self.ints(self.shape(), 0, 4)
        grad = self.values([*index.shape, 3], self.choice(FLOATS))
        return [grad, index, 4, self.choice([-1, 1]), self.flag()]

    def sparse(self, rows, columns, dtype, layouts=(torch.sparse_coo, torch.sparse_csr)):
        return self.values([rows, columns], dtype).to_sparse(layout=self.choice(layouts))

    def product(self):
        """Two factors, the first of them sparse, and a matrix of their product's shape."""
        (m, k, n), dtype = self.shape(3)[:3], self.choice([*FLOATS, torch.complex64])
        return self.sparse(m, k, dtype), self.values([k, n], dtype), self.values([m, n], dtype)

    def addmm(self):
        left, right, start = self.product()
        return [start, left, right, self.choice([0, 1, 2]), self.choice([1, -2])]

    def addmv(self):
        (m, k), dtype = self.shape(2)[:2], self.choice(FLOATS)
        matrix = self.sparse(m, k, dtype, [torch.sparse_csr])
        return [self.values([m], dtype), matrix, self.values([k], dtype), self.choice([0, 2]), 2]

    def sampled_addmm(self):
        (m, k, n), dtype = (self.randint(1, 4) for _ in range(3)), self.choice(FLOATS)
        pattern = self.sparse(m, n, dtype, [torch.sparse_csr])
        return [
            pattern,
            self.values([m, k], dtype),
            self.values([k, n], dtype),
            2,
            self.randint(1, 2),
        ]

    def sparse_mm_reduce(self):
        (m, k, n), dtype = (self.randint(1, 4) for _ in range(3)), self.choice(FLOATS)
        matrix = self.sparse(m, k, dtype, [torch.sparse_csr])
        return [matrix, self.values([k, n], dtype), self.choice(["sum", "mean", "amax", "amin"])]

    def coalesce(self):
        count, dense = self.randrange(6), self.shape()[:1]
        values = self.values([count, *dense], self.choice([*FLOATS, torch.int64]))
        return [torch.sparse_coo_tensor(self.ints([2, count], 0, 2), values, [2, 2, *dense])]

    def restride(self, tensor, device):
        """The same values on `device`, with the dims in any order in memory, and with gaps."""
        if tensor.layout != torch.strided or self.random() < 0.4:
            return tensor.to(device, copy=True)
        steps = [self.choice([1, 1, 2]) for _ in tensor.shape]
        pads = [self.choice([0, 0, 1]) for _ in tensor.shape]
        sizes = [n * step + pad for n, step, pad in zip(tensor.shape, steps, pads, strict=True)]
        order = self.sample(range(tensor.dim()), tensor.dim())
        memory = torch.empty_permuted(sizes, order, dtype=tensor.dtype, device=device).zero_()
        view = memory[tuple(slice(pad, None, step) for step, pad in zip(steps, pads, strict=True))]
        return view.copy_(tensor)

    def spoil(self, arguments):
        """Changes one argument in a way that may be a mistake."""
        holder = self.choice([arguments, *[a for a in arguments if isinstance(a, list) and a]])
        place = self.randrange(len(holder))
        value = holder[place]
        if isinstance(value, torch.Tensor):
            changes = [
                lambda: value.real.to(self.choice([torch.float64, torch.int32])),
                lambda: value[None],
                lambda: value.flatten()[:0],
                lambda: value.new_zeros(()),
                lambda: value[..., :-1] if value.dim() else value,
                lambda: value + 9 if value.dtype == torch.long else value,
            ]
            holder[place] = self.choice(changes)()
        elif isinstance(value, str):
            holder[place] = "median"
        elif type(value) is int:
            holder[place] = self.choice([-9, 9])


# The overloads of one operator: functional, in place and out=. Then how to draw its arguments.
OVERLOADS = {
    "scatter.src scatter_.src scatter.src_out": lambda d: d.scatter(sets=True),
    "scatter.value scatter_.value scatter.value_out": Draw.scatter_value,
    "scatter.reduce scatter_.reduce scatter.reduce_out": lambda d: d.scatter(
        d.choice(["add", "multiply"])
    ),
    "scatter.value_reduce scatter_.value_reduce scatter.value_reduce_out": lambda d: [
        *d.scatter()[:3],
        d.choice([2, -1]),
        d.choice(["add", "multiply"]),
    ],
    "scatter_add scatter_add_ scatter_add.out": Draw.scatter,
    "scatter_reduce.two scatter_reduce_.two scatter_reduce.two_out": lambda d: d.scatter(
        d.choice(REDUCES), d.flag()
    ),
    "index_add index_add_ index_add.out": lambda d: d.slices(d.choice([1, 2, -1, 2.0])),
    "index_reduce index_reduce_ index_reduce.out": lambda d: d.slices(
        d.choice(REDUCES[1:]), d.flag()
    ),
    "index_copy index_copy_ index_copy.out": lambda d: d.slices(sets=True),
    "index_put index_put_ _index_put_impl_": Draw.index_put,
    "put put_": Draw.put,
    "sum.dim_IntList sum.IntList_out mean.dim mean.out nansum nansum.out": Draw.sum,
    "max.dim max.dim_max min.dim min.dim_min argmax argmax.out argmin argmin.out": Draw.extreme,
    "bincount": Draw.bincount,
    "histc histc.out": Draw.histc,
}

# PyTorch reads out of bounds for some bad arguments of these, so they get only good ones.
UNCHECKED_OVERLOADS = {
    "segment_reduce": Draw.segment_reduce,
    "_embedding_bag _embedding_bag_forward_only": Draw.embedding_bag,
    "embedding_dense_backward": Draw.embedding_backward,
    "mm mm.out": lambda d: list(d.product()[:2]),
    "addmm addmm_ addmm.out": Draw.addmm,
    "addmv addmv.out": Draw.addmv,
    "sparse_sampled_addmm": Draw.sampled_addmm,
    "_sparse_mm_reduce_impl": Draw.sparse_mm_reduce,
    "_coalesce": Draw.coalesce,
}
