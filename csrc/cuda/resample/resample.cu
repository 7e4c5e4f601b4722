// One launch fills the tables of the axes. In a second, a thread sums the terms of one input pixel
// in registers, for several channels. A pixel with many terms is shared by lanes or by a block.
//
// No atomics and no zero fill. Needs scratch for the tables. Never waits on the stream.
#include "core/numeric/divisor.h"
#include "cuda/common/grid_stride.cuh"
#include "cuda/common/shuffle.cuh"
#include "cuda/resample/resample.h"

namespace torchops::cuda {
namespace {

using resample::Job;
using resample::kAxes;
using resample::Pixel;
using resample::Readers;
using resample::WeightOf;

constexpr int kThreads = 1 << kResampleThreadBits;

template <typename W>
__global__ void __launch_bounds__(kStrideThreads) fill_tables(const __grid_constant__ Job job) {
  const resample::Axis& axis = job.axes[blockIdx.y];
  for (int64_t i = first_thread(); i < greater(axis.inputs, axis.outputs); i += all_threads()) {
    job.tables[blockIdx.y].fill<W>(axis, static_cast<int>(i));
  }
}

// Numbers the items, each a pixel of a run of channels, in the order of the gradient's memory.
class ItemOrder {
 public:
  ItemOrder(const Job& job, int channels_per_thread) : count_(job.images) {
    const int64_t runs = ceil_div(job.channels, channels_per_thread);
    const bool last = job.channels_last();
    const int64_t sizes[kDigits] = {last ? runs : 1, job.axes[2].inputs, job.axes[1].inputs,
                                    job.axes[0].inputs, last ? 1 : runs};
    for (int d = 0; d < kDigits; ++d) {
      sizes_[d] = sizes[d];
      divisors_[d] = Divisor(sizes[d]);
      count_ *= sizes[d];
    }
  }

  int64_t count() const { return count_; }

  // Its `channel` is the number of the run. Threads past the end repeat the last item, so that
  // whole warps stay together.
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

template <typename T, int kCount>
struct alignas(lesser<size_t>(sizeof(T) * kCount, 16)) Channels {
  T at[kCount];
};

template <int kCount, typename T>
__device__ __forceinline__ Channels<T, kCount> load(const T* first, int64_t stride,
                                                    bool is_vector) {
  if (kCount > 1 && is_vector) return *reinterpret_cast<const Channels<T, kCount>*>(first);
  Channels<T, kCount> values;
#pragma unroll
  for (int c = 0; c < kCount; ++c) values.at[c] = first[c * stride];
  return values;
}

// This lane's share of the pixel's terms.
template <typename T, bool kSelected, int kChannels>
__device__ __forceinline__ void add_terms(const Job& job, const ResamplePlan& plan,
                                          const Pixel& pixel, int lane,
                                          BoundedSum<T> (&sums)[kChannels]) {
  using W = WeightOf<T>;
  const auto [z, y, x] = pixel.at;
  const Readers slices = job.tables[0].readers[z];
  const Readers rows = job.tables[1].readers[y];
  const Readers columns = job.tables[2].readers[x];
  const int column_lanes = 1 << plan.column_bits;
  const int row_lanes = 1 << (plan.lane_bits - plan.column_bits);
  const T* const grad = job.grad.plane<T>(pixel);
  const int64_t* const indices = kSelected ? job.indices.plane<int64_t>(pixel) : nullptr;
  const int64_t position = job.position(pixel);

#pragma unroll 1
  for (int i = 0; i < slices.count; ++i) {
    const int slice = slices[i];
    const W slice_weight = job.tables[0].weight<W>(slice, z);
#pragma unroll 1
    for (int j = lane >> plan.column_bits; j < rows.count; j += row_lanes) {
      const int row = rows[j];
      const W row_weight = slice_weight * job.tables[1].weight<W>(row, y);
      const T* const grad_row = grad + job.grad.offset(slice, row, 0);
#pragma unroll 1
      for (int k = lane & (column_lanes - 1); k < columns.count; k += column_lanes) {
        const int column = columns[k];
        const W column_weight = job.tables[2].weight<W>(column, x);
        const auto grads = load<kChannels>(grad_row + job.grad.offset(0, 0, column),
                                           job.grad.channel_stride, plan.loads_vectors);
        if constexpr (kSelected) {
          const auto chosen = load<kChannels>(indices + job.indices.offset(slice, row, column),
                                              job.indices.channel_stride, false);
#pragma unroll
          for (int c = 0; c < kChannels; ++c) {
            sums[c].add_double(chosen.at[c] == position ? resample::widen(grads.at[c]) : W{0});
          }
        } else {
          const W weight = tap_weight(job.terms, row_weight, column_weight);
#pragma unroll
          for (int c = 0; c < kChannels; ++c) {
            sums[c].add_double(weight * resample::widen(grads.at[c]));
          }
        }
      }
    }
  }
}

// For a whole warp, in which each `lanes` threads have one pixel.
template <typename T>
__device__ __noinline__ void redo(const Job& job, Pixel pixel, int lanes) {
  const int lane = static_cast<int>(threadIdx.x) & (lanes - 1);
  ExactSum<WeightOf<T>> sum{};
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
__device__ __forceinline__ void merge_warps(BoundedSum<T> (&sums)[kChannels]) {
  __shared__ BoundedSum<T> of_warp[kThreads / kWarp][kChannels];
  if (threadIdx.x % kWarp == 0) {
#pragma unroll
    for (int c = 0; c < kChannels; ++c) of_warp[threadIdx.x / kWarp][c] = sums[c];
  }
  __syncthreads();
#pragma unroll 1
  for (int warp = 1; warp < kThreads / kWarp; ++warp) {
#pragma unroll
    for (int c = 0; c < kChannels; ++c) sums[c].merge(of_warp[warp][c]);
  }
}

template <typename T, bool kSelected, int kChannels>
__global__ void __launch_bounds__(kThreads, kChannels == 8 ? 3 : 4)
    sum_pixels(const __grid_constant__ Job job, const ResamplePlan plan, const ItemOrder order) {
  Pixel pixel = order.pixel((int64_t{blockIdx.x} * kThreads + threadIdx.x) >> plan.lane_bits);
  // The last run moves back to be whole. Threads that share an element end with the same bits.
  pixel.channel = lesser(pixel.channel * kChannels, job.channels - kChannels);
  const int lane = static_cast<int>(threadIdx.x) & ((1 << plan.lane_bits) - 1);
  const int lanes = lesser(1 << plan.lane_bits, kWarp);

  BoundedSum<T> sums[kChannels] = {};
  add_terms<T, kSelected>(job, plan, pixel, lane, sums);
#pragma unroll 1
  for (int distance = 1; distance < lanes; distance *= 2) {
#pragma unroll
    for (BoundedSum<T>& sum : sums) sum.merge(shuffle_xor(sum, distance));
  }
  if (plan.lane_bits == kResampleThreadBits) {
    merge_warps(sums);
    if (threadIdx.x >= kWarp) return;
  }

  unsigned unproved = 0;
  if (lane == 0) {
    Channels<T, kChannels> results;
#pragma unroll
    for (int c = 0; c < kChannels; ++c) {
      if (!sums[c].try_round(results.at[c])) unproved |= 1U << c;
    }
    T* const out = job.result.at<T>(pixel);
    if (kChannels > 1 && plan.stores_vectors) {
      *reinterpret_cast<Channels<T, kChannels>*>(out) = results;
    } else {
#pragma unroll
      for (int c = 0; c < kChannels; ++c) out[c * job.result.channel_stride] = results.at[c];
    }
  }
#pragma unroll 1
  for (; __any_sync(kAllLanes, unproved != 0); unproved >>= 1, ++pixel.channel) {
    if (__any_sync(kAllLanes, unproved & 1U)) redo<T>(job, pixel, lanes);
  }
}

template <typename T, int kChannels>
void launch_sums(const Job& job, const ResamplePlan& plan, const Context& context) {
  const ItemOrder order(job, kChannels);
  const Grid grid{static_cast<unsigned>(ceil_div(order.count(), kThreads >> plan.lane_bits)),
                  kThreads};
  if (job.terms == resample::Terms::Selected) {
    launch<sum_pixels<T, true, kChannels>>(context, grid, job, plan, order);
  } else {
    launch<sum_pixels<T, false, kChannels>>(context, grid, job, plan, order);
  }
}

}  // namespace

void run_resample(const resample::Problem& problem, const ResamplePlan& plan, void* scratch,
                  const Context& context) {
  const Job job = place_tables(problem, scratch);
  int longest = 0;
  for (const resample::Axis& axis : job.axes) {
    longest = greater(longest, greater(axis.inputs, axis.outputs));
  }
  Grid table_grid = grid_for(longest);
  table_grid.blocks.y = kAxes;
  visit_float(job.dtype, [&]<typename T>(T) {
    launch<fill_tables<WeightOf<T>>>(context, table_grid, job);
    if (plan.channels_per_thread == 1) {
      launch_sums<T, 1>(job, plan, context);
    } else {
      launch_sums<T, resample_channels(sizeof(T))>(job, plan, context);
    }
  });
}

}  // namespace torchops::cuda
