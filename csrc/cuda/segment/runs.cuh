// Runs of equal keys in a sorted array.
#pragma once

#include "cuda/segment/segments.cuh"

namespace torchops::cuda {

// The first place in [begin, end) whose key is not below `key`.
template <typename Word>
__device__ __forceinline__ Word lower_bound(const Word* keys, Word begin, Word end, Word key) {
  while (begin < end) {
    const Word middle = (begin + end) / 2;
    if (__ldg(keys + middle) < key) {
      begin = middle + 1;
    } else {
      end = middle;
    }
  }
  return begin;
}

template <typename Word>
__device__ __forceinline__ Word end_of_run(const Word* keys, Word updates, Word begin) {
  const Word key = keys[begin];
  int64_t reach = 1;
  while (begin + reach < updates && keys[begin + reach] == key) reach *= 2;
  return lower_bound<Word>(keys, begin + reach / 2 + 1, lesser<int64_t>(begin + reach, updates),
                           key + 1);
}

inline __device__ __noinline__ void list_run(const Segments& segments, uint32_t updates,
                                             uint32_t begin) {
  const Runs& runs = segments.runs;
  const uint32_t end = end_of_run(runs.sorted_keys, updates, begin);
  const uint32_t group = atomicAdd(&segments.header->claimed.groups, 1);
  runs.keys[group] = runs.sorted_keys[begin];
  runs.begin[group] = begin;
  runs.end[group] = end;
  segments.enlist_if_long(group, end - begin);
}

inline constexpr int kRunThreads = 256;
inline constexpr int kRunBatch = 4;

// Where most keys have only a few scalars, listing every run and reducing it would cost several
// times the reduction. So the thread at a run's start finishes it, with a Reducer of
// kernel.cuh, and lists only runs that are long or whose sum is not proved.
template <typename Reducer>
__global__ __launch_bounds__(kRunThreads) void reduce_short_runs(
    const __grid_constant__ ScatterJob job, const __grid_constant__ Segments segments,
    const Reducer reducer) {
  using Value = typename Reducer::Value;
  const uint32_t* sorted_keys = segments.runs.sorted_keys;
  const auto updates = static_cast<uint32_t>(job.index.updates());
  const Batch batch(int64_t{blockIdx.x} * kRunThreads * kRunBatch + threadIdx.x, kRunThreads,
                    updates);
  if (!batch.has(0)) return;
  const auto term_at = [&](uint32_t place) {
    return *job.src.at<Value>(segments.list.order ? segments.list.order[place] : place, 0);
  };

  uint32_t keys[kRunBatch];
  bool starts_run[kRunBatch];
  Value firsts[kRunBatch];
  Value olds[kRunBatch];
#pragma unroll
  for (int i = 0; i < kRunBatch; ++i) {
    const auto place = static_cast<uint32_t>(batch.first + batch.distance(i));
    keys[i] = sorted_keys[place];
    starts_run[i] =
        batch.has(i) & ((place == 0) | (sorted_keys[greater(place, 1U) - 1] != keys[i]));
    firsts[i] = term_at(place);
  }
  if (segments.header->fault != 0 || job.failed_earlier()) return;
#pragma unroll
  for (int i = 0; i < kRunBatch; ++i) olds[i] = job.old_value<Value>(keys[i], 0);

#pragma unroll
  for (int i = 0; i < kRunBatch; ++i) {
    if (!starts_run[i]) continue;
    const auto begin = static_cast<uint32_t>(batch.first + i * kRunThreads);
    const uint32_t limit = lesser<uint32_t>(begin + segments.short_rows, updates);
    typename Reducer::State state{};
    reducer.add(state, firsts[i], 0);
    uint32_t end = begin + 1;
#pragma unroll 1
    for (; end < limit && sorted_keys[end] == keys[i]; ++end) reducer.add(state, term_at(end), 0);
    Value result;
    if (end < limit && reducer.finish(job, state, olds[i], end - begin, keys[i], 0, result)) {
      *job.out.at<Value>(keys[i], 0) = result;
    } else {
      list_run(segments, updates, begin);
    }
  }
}

}  // namespace torchops::cuda
