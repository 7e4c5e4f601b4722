// Prod, in the order of ProductTree. Batches, a team's rounds and chunks are all aligned powers of
// two, so each is a subtree. A pass with several chunks leaves their products to the next.
#include "cuda/reduce/job.cuh"

namespace torchops::cuda {
namespace {

template <typename T>
__device__ __noinline__ T widen(Factors<T> factors, typename Factors<T>::Raw raw) {
  return factors.widen(raw);
}

// Widens the `count` factors from `first` on, after loading them all.
template <typename T>
__device__ void load_batch(const ReduceProblem& problem, const Factors<T>& factors, int64_t base,
                           int64_t first, int count, T (&wide)[kProductBatch]) {
  const Axes& reduced = problem.reduced;
  typename Factors<T>::Raw raw[kProductBatch];
  int64_t offset = base + reduced.locate(first).in;
  int64_t position = reduced.count == 1 ? first : first % reduced[0].size;
#pragma unroll
  for (int i = 0; i < kProductBatch; ++i) {
    if (i >= count) continue;
    raw[i] = factors.load(problem.in, offset);
    offset += reduced[0].stride;
    if (++position < reduced[0].size || reduced.count == 1) continue;
    position = 0;
    offset = base + reduced.locate(first + i + 1).in;
  }
#pragma unroll
  for (int i = 0; i < kProductBatch; ++i) {
    if (i < count) wide[i] = widen(factors, raw[i]);
  }
}

// The product of the first `count` factors from `first` on; count is in [1, kProductBatch].
template <typename T>
__device__ T multiply_batch(const ReduceProblem& problem, const Factors<T>& factors, int64_t base,
                            int64_t first, int count) {
  const Axes& reduced = problem.reduced;
  T products[kProductBatch];
  const bool is_float32 = problem.in_type == DType::Float32 && factors.cast.to >= DType::Float32;
  if (kIsFloat<T> && is_float32 && reduced.count == 1) {  // The common case needs no cast.
    const float* in = static_cast<const float*>(problem.in) + base + first * reduced[0].stride;
    float terms[kProductBatch];
    for (int i = 0; i < kProductBatch; ++i) terms[i] = i < count ? in[i * reduced[0].stride] : 1;
    if constexpr (kIsFloat<T>) {
      for (int i = 0; i < kProductBatch; ++i) products[i] = terms[i];
    }
  } else {
    load_batch(problem, factors, base, first, count, products);
  }
#pragma unroll
  for (int step = 1; step < kProductBatch; step *= 2) {
#pragma unroll
    for (int i = 0; i < kProductBatch; i += 2 * step) {
      if (i + step < count) products[i] = Product<T>::multiply(products[i], products[i + step]);
    }
  }
  return products[0];
}

template <typename T>
__device__ T shuffle_down(T value, int step) {
  if constexpr (Factors<T>::kComplex) {
    return {shuffle_down(value.real, step), shuffle_down(value.imag, step)};
  } else {
    return __shfl_down_sync(kAllLanes, value, step);
  }
}

// `partials` is (outputs, chunks), or null in the last pass.
template <typename T>
__global__ __launch_bounds__(kReduceThreads, kReduceBlocksPerMultiprocessor) void product_kernel(
    const __grid_constant__ ReduceProblem problem, Factors<T> factors, Factors<T> results,
    ProductPass pass, T* partials) {
  const int lane = static_cast<int>(threadIdx.x) & (pass.lanes - 1);
  const int64_t team =
      (int64_t{blockIdx.x} * kReduceThreads + threadIdx.x) >> (__ffs(pass.lanes) - 1);
  const bool active = team < problem.outputs * pass.chunks;
  const int64_t chunk = pass.chunks == 1 ? 0 : team / problem.outputs;
  const int64_t output = team - chunk * problem.outputs;
  const Offsets offsets = problem.kept.locate(output);
  const int64_t end = active ? lesser((chunk + 1) * pass.chunk, problem.terms) : 0;

  ProductTree<T> tree;
  T product{};
  const int round_factors = pass.lanes * kProductBatch;
  const bool needs_tree = pass.chunk > round_factors;  // It lives in slow local memory.
  // The teams of a warp shuffle together, so they stay in the loop together.
  for (int64_t start = chunk * pass.chunk; __any_sync(kAllLanes, start < end);
       start += round_factors) {
    const int64_t first = start + lane * kProductBatch;
    if (first < end) {
      product = multiply_batch(problem, factors, offsets.in, first,
                               static_cast<int>(lesser<int64_t>(end - first, kProductBatch)));
    }
#pragma unroll 1
    for (int step = 1; step < pass.lanes; step *= 2) {
      const T other = shuffle_down(product, step);
      if (first + step * kProductBatch < end) product = Product<T>::multiply(product, other);
    }
    if (needs_tree && lane == 0 && start < end) tree.push(product);
  }
  if (!active || lane != 0) return;
  if (needs_tree) product = tree.root();
  if (partials != nullptr) {
    partials[output * pass.chunks + chunk] = product;
  } else {
    results.store(problem.out, offsets.out, product);
  }
}

// The problem of multiplying (outputs, chunks) partial products, without narrowing them.
ReduceProblem problem_of_partials(ReduceProblem problem, const void* partials, int64_t chunks) {
  const DType type = problem.out_type;
  problem.in_type = is_complex(type)    ? DType::Complex128
                    : is_floating(type) ? DType::Float64
                                        : DType::UInt64;
  problem.out_type = problem.in_type;
  problem.in = partials;
  problem.terms = chunks;
  problem.reduced = {1, {{chunks, 1, 0}}};
  int64_t stride = chunks;
  for (int i = 0; i < problem.kept.count; ++i) {
    problem.kept.axes[i].stride = stride;
    stride *= problem.kept[i].size;
  }
  return problem;
}

}  // namespace

void reduce_product(const ReduceProblem& problem, const ReducePlan& plan, void* scratch,
                    const Context& context) {
  visit_product(problem.out_type, [&]<typename T>(T) {
    ReduceProblem current = problem;
    for (int i = 0; i < plan.summary.launches; ++i) {
      const ProductPass& pass = plan.passes[i];
      T* partials = pass.chunks == 1
                        ? nullptr
                        : reinterpret_cast<T*>(static_cast<char*>(scratch) + pass.scratch_offset);
      const auto blocks = static_cast<unsigned>(
          ceil_div(problem.outputs * pass.chunks * pass.lanes, kReduceThreads));
      launch<product_kernel<T>>(context, {blocks, kReduceThreads}, current, Factors<T>::of(current),
                                Factors<T>::of(problem), pass, partials);
      current = problem_of_partials(problem, partials, pass.chunks);
    }
  });
}

}  // namespace torchops::cuda
