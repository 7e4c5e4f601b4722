// Prod on the CPU, in the order of ProductTree. Batches and splits are aligned powers of two, so
// each is a subtree.
#include <bit>

#include "cpu/reduce/tiles.h"

namespace torchops::cpu {
namespace {

// Short enough for the cache lines of one column to still be there for the next.
constexpr int64_t kBatch = 256;

// Of at most kBatch terms of the output whose first term lies at `base`.
template <typename T>
T multiply_batch(const Tiling& tiling, [[maybe_unused]] Factors<T> factors, int64_t base,
                 Range terms) {
  const ReduceProblem& problem = tiling.problem;
  const int64_t stride = problem.reduced[0].stride;
  T products[kBatch];
  int64_t count = 0;
  tiling.for_each_run(terms, [&](int64_t offset, int64_t, int64_t length) {
    if constexpr (Factors<T>::kComplex) {
      for (int64_t i = 0; i < length; ++i) {
        products[count + i] = factors.widen(factors.load(problem.in, base + offset + i * stride));
      }
    } else {
      tiling.copy_terms(base + offset, stride, length, /*casts=*/true, products + count);
    }
    count += length;
  });
  for (; count > 1; count = (count + 1) / 2) {
    for (int64_t i = 0; i < count / 2; ++i) {
      products[i] = Product<T>::multiply(products[2 * i], products[2 * i + 1]);
    }
    if (count % 2 != 0) products[count / 2] = products[count - 1];
  }
  return products[0];
}

// Calls take(i, product) for the tile's outputs.
template <typename T, typename Take>
void multiply_tile(const Tiling& tiling, const Factors<T>& factors, const Tile& tile, Range terms,
                   Take take) {
  ProductTree<T> trees[kProductTileWidth];
  for (int64_t start = terms.begin; start < terms.end; start += kBatch) {
    for (int64_t i = 0; i < tile.width; ++i) {
      const int64_t base = tile.offsets.in + i * tiling.problem.kept[0].stride;
      trees[i].push(
          multiply_batch(tiling, factors, base, {start, lesser(start + kBatch, terms.end)}));
    }
  }
  for (int64_t i = 0; i < tile.width; ++i) take(i, trees[i].root());
}

template <typename T>
void multiply(const Tiling& tiling) {
  const ReduceProblem& problem = tiling.problem;
  const auto factors = Factors<T>::of(problem);
  if (tiling.plan.splits == 1) {
    return parallel_for(tiling.tiles(), tiling.grain(), [&](int64_t begin, int64_t end) {
      for (int64_t number = begin; number < end; ++number) {
        const Tile tile = tiling.tile(number);
        multiply_tile(tiling, factors, tile, {0, problem.terms}, [&](int64_t i, T product) {
          factors.store(problem.out, tile.offsets.out + i * problem.kept[0].out_stride, product);
        });
      }
    });
  }
  const auto chunk = static_cast<int64_t>(
      std::bit_ceil(static_cast<uint64_t>(ceil_div(problem.terms, tiling.plan.splits))));
  const int64_t chunks = ceil_div(problem.terms, chunk);
  const Buffer<T> partials(problem.outputs * chunks);
  parallel_for(tiling.tiles() * chunks, 1, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      const Tile tile = tiling.tile(task / chunks);
      const int64_t part = task % chunks;
      multiply_tile(
          tiling, factors, tile, {part * chunk, lesser((part + 1) * chunk, problem.terms)},
          [&](int64_t i, T product) { partials[(tile.first + i) * chunks + part] = product; });
    }
  });
  parallel_for(problem.outputs, thresholds::kElementwiseGrain, [&](int64_t begin, int64_t end) {
    for (int64_t output = begin; output < end; ++output) {
      ProductTree<T> tree;
      for (int64_t part = 0; part < chunks; ++part) tree.push(partials[output * chunks + part]);
      factors.store(problem.out, problem.kept.locate(output).out, tree.root());
    }
  });
}

}  // namespace

void reduce_product(const Tiling& tiling) {
  visit_product(tiling.problem.out_type, [&]<typename T>(T) { multiply<T>(tiling); });
}

}  // namespace torchops::cpu
