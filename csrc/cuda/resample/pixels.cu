// One launch fills the tables of the axes. In a second, a thread sums the terms of one input pixel
// in registers, for several channels, and so needs no zero fill. A pixel with many terms is shared
// by some lanes of a warp, or by a block.
#include "core/numeric/divisor.h"
#include "cuda/common/grid_stride.cuh"
#include "cuda/common/shuffle.cuh"
#include "cuda/resample/resample.h"

namespace torchops::cuda {
namespace {

using resample::Job;
using resample::Pixel;
using resample::Readers;

constexpr int kThreads = 1 << PixelsPlan::kThreadBits;

template <typename W>
__global__ void __launch_bounds__(kStrideThreads) fill_tables(const __grid_constant__ Job job) {
  const resample::Axis& axis = job.axes[blockIdx.y];
  for (int64_t i = first_thread(); i < greater(axis.inputs, axis.outputs); i += all_threads()) {
    job.tables[blockIdx.y].fill<W>(axis, static_cast<int>(i));
  }
}

// Numbers the items, each a thread's rows and channels of one column, in the order of the
// gradient's memory.
class ItemOrder {
 public:
  ItemOrder(const Job& job, const PixelsPlan& plan) : count_(job.images) {
    const int64_t runs = ceil_div(job.channels, plan.channels_per_thread);
    const bool last = job.channels_last();
    const int64_t sizes[kDigits] = {last ? runs : 1, job.axes[2].inputs,
                                    ceil_div(job.axes[1].inputs, plan.rows_per_thread),
                                    job.axes[0].inputs, last ? 1 : runs};
    for (int d = 0; d < kDigits; ++d) {
      sizes_[d] = sizes[d];
      divisors_[d] = Divisor(sizes[d]);
      count_ *= sizes[d];
    }
  }

  int64_t count() const { return count_; }

  // Its channel and row count threads, not elements. Threads past the end repeat the last item, so
  // that whole warps stay together.
  __device__ Pixel pixel(int64_t item) const {
    item = lesser(item, count_ - 1);
    return count_ <= INT32_MAX ? split(static_cast<uint32_t>(item)) : split(item);
  }

 private:
  static constexpr int kDigits = 5;

  template <typename Index>
  __device__ Pixel split(Index item) const {
    Index digits[kDigits];
#pragma unroll
    for (int d = 0; d < kDigits; ++d) {
      const Index rest =
          sizeof(Index) == 4 ? divisors_[d].divide_narrow(item) : divisors_[d].divide(item);
      digits[d] = item - rest * static_cast<Index>(sizes_[d]);
      item = rest;
    }
    return {
        item,
        digits[0] + digits[4],
        {static_cast<int>(digits[3]), static_cast<int>(digits[2]), static_cast<int>(digits[1])}};
  }

  int64_t count_;
  int64_t sizes_[kDigits];
  Divisor divisors_[kDigits];
};

// With 64-bit offsets, addresses would be half of a term's instructions.
template <int kChannels>
using OffsetOf = std::conditional_t<kChannels == 1, int64_t, int>;

template <int kCount>
constexpr bool kIsVector = kCount > PixelsPlan::kFewChannels;

template <typename T, int kCount>
struct alignas(kIsVector<kCount> ? 16 : sizeof(T)) Channels {
  T at[kCount];
};

template <int kCount, typename T>
__device__ __forceinline__ Channels<T, kCount> load(const T* first, OffsetOf<kCount> stride,
                                                    bool is_vector) {
  if (kIsVector<kCount> && is_vector) return *reinterpret_cast<const Channels<T, kCount>*>(first);
  Channels<T, kCount> values;
#pragma unroll
  for (int c = 0; c < kCount; ++c, first += stride) values.at[c] = *first;
  return values;
}

// This lane's share of the pixel's terms.
template <bool kLoadsVectors, typename T, int kChannels>
__device__ __forceinline__ void add_terms(const Job& job, const PixelsPlan& plan,
                                          const Pixel& pixel, int lane,
                                          FastSum<T> (&sums)[kChannels]) {
  using W = MathType<T>;
  using Offset = OffsetOf<kChannels>;
  const auto stride = [&](int axis) { return static_cast<Offset>(job.grad.strides[axis]); };
  const auto [z, y, x] = pixel.at;
  const Readers slices = job.tables[0].readers[z];
  const Readers rows = job.tables[1].readers[y];
  const Readers columns = job.tables[2].readers[x];
  const int column_lanes = 1 << plan.column_bits;
  const int row_lanes = 1 << (plan.lane_bits - plan.column_bits);
  const T* const grad = job.grad.plane<T>(pixel);

#pragma unroll 1
  for (int i = 0; i < slices.count; ++i) {
    const int slice = slices[i];
    const W slice_weight = job.tables[0].weight<W, Offset>(slice, z);
#pragma unroll 1
    for (int j = lane >> plan.column_bits; j < rows.count; j += row_lanes) {
      const int row = rows[j];
      const W row_weight = slice_weight * job.tables[1].weight<W, Offset>(row, y);
      const Offset row_offset = slice * stride(0) + row * stride(1);
#pragma unroll 1
      for (int k = lane & (column_lanes - 1); k < columns.count; k += column_lanes) {
        const int column = columns[k];
        const W column_weight = job.tables[2].weight<W, Offset>(column, x);
        const auto grads = load<kChannels>(grad + (row_offset + column * stride(2)),
                                           job.grad.channel_stride, kLoadsVectors);
        const W weight = tap_weight(job.terms, row_weight, column_weight);
#pragma unroll
        for (int c = 0; c < kChannels; ++c) {
          sums[c].add_real(weight * widened(grads.at[c]));
        }
      }
    }
  }
}

// For a whole warp, in which each `lanes` threads have one pixel.
template <typename T>
__device__ __forceinline__ void redo(const Job& job, const Pixel& pixel, int lanes) {
  const int lane = static_cast<int>(threadIdx.x) & (lanes - 1);
  ExactSum<MathType<T>> sum{};
  add_terms_exactly<T>(job, pixel, lane, lanes, sum);
  sum.carry();
  for (int distance = 1; distance < lanes; distance *= 2) {
#pragma unroll 1
    for (int64_t& limb : sum.limbs) limb += shuffle_xor(limb, distance);
    sum.specials |= shuffle_xor(sum.specials, distance);
  }
  if (lane == 0) *job.result.at<T>(pixel) = resample::round_terms<T>(sum);
}

// Adds the sums of the other warps to those of the first.
template <typename T, int kChannels>
__device__ __forceinline__ void merge_warps(FastSum<T> (&sums)[kChannels]) {
  __shared__ FastSum<T> of_warp[kThreads / kWarp][kChannels];
  if (threadIdx.x % kWarp == 0) {
#pragma unroll
    for (int c = 0; c < kChannels; ++c) of_warp[threadIdx.x / kWarp][c] = sums[c];
  }
  __syncthreads();
  if (threadIdx.x >= kWarp) return;
#pragma unroll 1
  for (int warp = 1; warp < kThreads / kWarp; ++warp) {
#pragma unroll
    for (int c = 0; c < kChannels; ++c) sums[c].merge(of_warp[warp][c]);
  }
}

// Returns a bit for each channel whose result is not proved. Both are valid in lane 0 alone.
template <typename T, int kChannels>
__device__ __forceinline__ unsigned sum_pixel(const Job& job, const PixelsPlan& plan,
                                              const Pixel& pixel, int lane,
                                              Channels<T, kChannels>& results) {
  FastSum<T> sums[kChannels] = {};
  if (kIsVector<kChannels> && plan.loads_vectors) {
    add_terms<true, T>(job, plan, pixel, lane, sums);
  } else {
    add_terms<false, T>(job, plan, pixel, lane, sums);
  }
#pragma unroll 1
  for (int distance = 1; distance < lesser(1 << plan.lane_bits, kWarp); distance *= 2) {
#pragma unroll
    for (FastSum<T>& sum : sums) sum.merge(shuffle_xor(sum, distance));
  }
  if (plan.lane_bits == PixelsPlan::kThreadBits) merge_warps<T>(sums);
  unsigned unproved = 0;
#pragma unroll
  for (int c = 0; c < kChannels; ++c) {
    if (!sums[c].try_round(results.at[c])) unproved |= 1U << c;
  }
  return lane == 0 ? unproved : 0;
}

template <typename T, int kChannels>
__device__ __forceinline__ void store(const Channels<T, kChannels>& values, T* first,
                                      OffsetOf<kChannels> stride, bool is_vector) {
  if (kIsVector<kChannels> && is_vector) {
    *reinterpret_cast<Channels<T, kChannels>*>(first) = values;
    return;
  }
#pragma unroll
  for (int c = 0; c < kChannels; ++c, first += stride) *first = values.at[c];
}

// The last channels and rows move back, so that every thread has its full share. Threads that
// then share an element each end by writing the same bits.
__device__ __forceinline__ Pixel first_pixel(const Job& job, const PixelsPlan& plan,
                                             const ItemOrder& order) {
  Pixel pixel = order.pixel((int64_t{blockIdx.x} * kThreads + threadIdx.x) >> plan.lane_bits);
  pixel.channel =
      lesser(pixel.channel * plan.channels_per_thread, job.channels - plan.channels_per_thread);
  pixel.at[1] =
      lesser(pixel.at[1] * plan.rows_per_thread, job.axes[1].inputs - plan.rows_per_thread);
  return pixel;
}

// For a whole warp. `unproved` has a bit for each channel of each of the thread's rows.
template <typename T>
__device__ __noinline__ void redo_unproved(const Job& job, const PixelsPlan& plan,
                                           const ItemOrder& order, uint64_t unproved) {
  for (int bit = 0; __any_sync(kAllLanes, unproved != 0); ++bit, unproved >>= 1) {
    if (!__any_sync(kAllLanes, unproved & 1U)) continue;
    Pixel pixel = first_pixel(job, plan, order);
    pixel.channel += bit % plan.channels_per_thread;
    pixel.at[1] += bit / plan.channels_per_thread;
    redo<T>(job, pixel, lesser(1 << plan.lane_bits, kWarp));
  }
}

// The loop over rows needs registers that a full vector of sums cannot spare, hence kHasOneRow.
template <typename T, int kChannels, bool kHasOneRow = false>
__global__ void __launch_bounds__(kThreads, kIsVector<kChannels> ? 3 : 4)
    sum_pixels(const __grid_constant__ Job job, const __grid_constant__ PixelsPlan plan,
               const __grid_constant__ ItemOrder order) {
  static_assert(kChannels * PixelsPlan::kMaxRows <= 64);
  Pixel pixel = first_pixel(job, plan, order);
  const int lane = static_cast<int>(threadIdx.x) & ((1 << plan.lane_bits) - 1);
  T* out = job.result.at<T>(pixel);
  const int rows = kHasOneRow ? 1 : plan.rows_per_thread;
  uint64_t unproved = 0;
#pragma unroll 1
  for (int row = 0; row < rows;) {
    Channels<T, kChannels> results;
    const uint64_t failures = sum_pixel(job, plan, pixel, lane, results);
#pragma unroll 1
    do {
      if (lane == 0) store(results, out, job.result.channel_stride, plan.stores_vectors);
      unproved |= failures << (row * kChannels);
      out += job.result.strides[1];
    } while (++row < rows && job.tables[1].repeats_terms(++pixel.at[1]));
  }
  if (__any_sync(kAllLanes, unproved != 0)) redo_unproved<T>(job, plan, order, unproved);
}

}  // namespace

void run_pixels(const resample::Problem& problem, const PixelsPlan& plan, void* scratch,
                const Context& context) {
  const Job job = place_tables(problem, scratch);
  int longest = 0;
  for (const resample::Axis& axis : job.axes) {
    longest = greater(longest, greater(axis.inputs, axis.outputs));
  }
  Grid table_grid = grid_for(longest);
  table_grid.blocks.y = resample::kAxes;
  const ItemOrder order(job, plan);
  const Grid grid{static_cast<unsigned>(ceil_div(order.count(), kThreads >> plan.lane_bits)),
                  kThreads};
  visit_float(job.dtype, [&]<typename T>(T) {
    constexpr int kFull = PixelsPlan::full_channels(sizeof(T));
    launch<fill_tables<MathType<T>>>(context, table_grid, job);
    if (plan.channels_per_thread == 1) {
      launch<sum_pixels<T, 1>>(context, grid, job, plan, order);
    } else if (plan.channels_per_thread == PixelsPlan::kFewChannels) {
      launch<sum_pixels<T, PixelsPlan::kFewChannels>>(context, grid, job, plan, order);
    } else if (plan.rows_per_thread == 1) {
      launch<sum_pixels<T, kFull, true>>(context, grid, job, plan, order);
    } else {
      launch<sum_pixels<T, kFull>>(context, grid, job, plan, order);
    }
  });
}

}  // namespace torchops::cuda
