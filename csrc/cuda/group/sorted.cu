// Groups the updates with CUB's stable radix sort, then reduces each group. It runs every
// reduction, keeps the order that products need, and takes the same time on any index. Scalar
// updates travel through the sort themselves, so that the segment reduction reads them in sequence.
//
// Chosen when nothing else fits. Needs scratch for two keys and two payloads for each update.
#include <cub/device/device_radix_sort.cuh>

#include "cuda/group/sorted.cuh"
#include "cuda/group/sorted.h"
#include "cuda/scatter/index_checks.h"
#include "cuda/segment/runs.cuh"
#include "cuda/segment/segments.cuh"

namespace torchops::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kBatch = 4;
constexpr int kSpacing = 32;

// The payload is the update's number, or with `values` its element, in the low bytes.
struct Payload {
  Rows values{};
  int element_bytes = 0;

  __device__ __forceinline__ uint64_t operator()(int64_t update) const {
    switch (element_bytes) {
      case 1:
        return *values.at<uint8_t>(update, 0);
      case 2:
        return *values.at<uint16_t>(update, 0);
      case 4:
        return *values.at<uint32_t>(update, 0);
      case 8:
        return *values.at<uint64_t>(update, 0);
      default:
        return update;
    }
  }
};

// A batch with a bad index gets the key 0, which keeps every later step in range. `payloads` may be
// null.
template <typename Word>
__global__ void make_pairs(const __grid_constant__ KeyReader reader, Payload payload, Word* keys,
                           Word* payloads, int32_t* flag) {
  const Batch batch(int64_t{blockIdx.x} * kThreads * kBatch + threadIdx.x, kThreads,
                    reader.index().updates());
  if (!batch.has(0)) return;
  Word my_payloads[kBatch];
  Word my_keys[kBatch];
#pragma unroll
  for (int i = 0; i < kBatch; ++i) my_payloads[i] = payload(batch.first + batch.distance(i));
  const bool good = reader.read(batch, my_keys);
  if (!good && flag != nullptr) atomicOr(flag, 1);
#pragma unroll
  for (int i = 0; i < kBatch; ++i) {
    if (!batch.has(i)) continue;
    keys[batch.first + i * kThreads] = good ? my_keys[i] : 0;
    if (payloads != nullptr) payloads[batch.first + i * kThreads] = my_payloads[i];
  }
}

// Finds the offsets of the keys 0, spacing, 2 × spacing, ... and of `last_key`.
template <typename Word>
__global__ void find_landmarks(const Word* keys, Word updates, Word last_key, Word spacing,
                               Word* offsets) {
  const int64_t wanted = (int64_t{blockIdx.x} * kThreads + threadIdx.x) * spacing;
  if (wanted >= int64_t(last_key) + spacing) return;
  const auto key = static_cast<Word>(lesser<int64_t>(wanted, last_key));
  offsets[key] = lower_bound<Word>(keys, 0, updates, key);
}

// Finds the other offsets, each between its two landmarks.
template <typename Word>
__global__ void find_offsets_between(const Word* keys, Word last_key, Word* offsets) {
  const int64_t key = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  const int64_t below = key / kSpacing * kSpacing;
  if (key >= last_key || key == below) return;
  offsets[key] = lower_bound<Word>(keys, offsets[below],
                                   offsets[lesser<int64_t>(below + kSpacing, last_key)], key);
}

// Every place is a group: a run of equal keys belongs to its first place, and the rest are empty.
template <typename Word>
__global__ void find_run_ends(const Word* keys, Word updates, Word* begins, Word* ends) {
  const int64_t place = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (place >= updates) return;
  begins[place] = place;
  const bool starts_run = place == 0 || keys[place - 1] != keys[place];
  ends[place] = starts_run ? end_of_run<Word>(keys, updates, place) : place;
}

Grid grid_of(int64_t threads) { return {dim3(ceil_div(threads, kThreads)), kThreads}; }

template <typename Word>
void find_offsets(const Word* keys, const ScatterIndex& index, Word* offsets,
                  const Context& context) {
  const auto last_key = static_cast<Word>(index.keys());
  const Word spacing = finds_offsets_in_two_steps(index, context.limits) ? kSpacing : 1;
  launch<find_landmarks<Word>>(context, grid_of(ceil_div(last_key, spacing) + 1), keys,
                               static_cast<Word>(index.updates()), last_key, spacing, offsets);
  if (spacing > 1)
    launch<find_offsets_between<Word>>(context, grid_of(last_key), keys, last_key, offsets);
}

template <typename Word>
void launch_make_pairs(const ScatterIndex& index, Payload payload, Word* keys, Word* payloads,
                       int32_t* flag, const Context& context) {
  launch<make_pairs<Word>>(context, grid_of(ceil_div(index.updates(), kBatch)), KeyReader(index),
                           payload, keys, payloads, flag);
}

template <typename Word>
Word* sort_array(const SortLayout& layout, Scratch scratch, int i) {
  return scratch.at<Word>(layout.arrays_at + i * layout.array_bytes);
}

template <typename Word>
SortedPairs<Word> sort_updates(const ScatterIndex& index, Payload payload, const SortLayout& layout,
                               Scratch scratch, int32_t* flag, const Context& context,
                               int leading_bits = 64) {
  const auto array = [&](int i) { return sort_array<Word>(layout, scratch, i); };
  cub::DoubleBuffer<Word> keys(array(0), array(1));
  cub::DoubleBuffer<Word> payloads(array(2), array(3));
  launch_make_pairs(index, payload, keys.Current(), payloads.Current(), flag, context);
  size_t work_bytes = layout.work_bytes;
  const int bits = bit_width(index.keys() - 1);
  check(cub::DeviceRadixSort::SortPairs(scratch.at<void>(layout.work_at), work_bytes, keys,
                                        payloads, static_cast<Word>(index.updates()),
                                        greater(bits - leading_bits, 0), bits, context.stream));
  return {keys.Current(), payloads.Current(), {keys.Alternate(), payloads.Alternate()}};
}

// The same for scalars that lie in src as words, which CUB can read from there. It then needs a
// fifth array for its result, and takes two of the others with its work space, which follows them.
template <typename Word>
SortedPairs<Word> sort_words(const ScatterJob& job, const SortLayout& layout, Word* payloads,
                             Scratch scratch, int32_t* flag, const Context& context) {
  const auto array = [&](int i) { return sort_array<Word>(layout, scratch, i); };
  launch_make_pairs<Word>(job.index, {}, array(0), nullptr, flag, context);
  size_t work_bytes = 2 * layout.array_bytes + layout.work_bytes;
  check(cub::DeviceRadixSort::SortPairs(
      array(2), work_bytes, array(0), array(1), static_cast<const Word*>(job.src.data), payloads,
      static_cast<Word>(job.index.updates()), 0, bit_width(job.index.keys() - 1), context.stream));
  return {array(1), payloads, {array(0), array(2), array(3)}};
}

template <typename Word>
void sort_and_reduce(ScatterJob job, const SortedPlan& plan, Scratch scratch,
                     const Context& context) {
  constexpr bool kWide = sizeof(Word) == 8;
  Segments segments(job, plan.segments, scratch);
  keep_unlisted_keys(job, segments, context);
  scratch.clear(segments.cleared_bytes, context);
  if (job.source_limit > 0) {
    flag_bad_index(
        {.values = job.source_rows, .length = job.index.updates(), .slots = job.source_limit},
        &segments.header->fault, context);
  }
  const Payload payload = plan.carries_values ? Payload{job.src, job.element_bytes} : Payload{};
  Word* bounds = scratch.at<Word>(plan.bounds_at);
  int32_t* flag = &segments.header->fault;
  const bool has_words = sorts_from_source(job, plan);
  const SortedPairs<Word> sorted =
      has_words ? sort_words(job, plan.sort, bounds, scratch, flag, context)
                : sort_updates<Word>(job.index, payload, plan.sort, scratch, flag, context);

  IntArray order{sorted.payloads, kWide};
  if (plan.carries_values) {
    order = {};
    job.src = {sorted.payloads, static_cast<int>(sizeof(Word)) / job.element_bytes, 1};
  }
  const auto updates = static_cast<Word>(job.index.updates());
  if constexpr (!kWide) {
    if (plan.reduces_runs) {
      const Runs runs{sorted.keys, sorted.spare[0], sorted.spare[1],
                      has_words ? sorted.spare[2] : bounds};
      segments.runs = runs;
      // Read the old values from the output, which is a copy by now: writing part of one of its
      // sectors fetches that sector anyway.
      if (job.self.data != nullptr) job.self = job.out;
      segments.list = {{runs.keys, false}, {runs.begin, false}, {runs.end, false}, order};
      segments.claims_groups = true;
      return reduce_segments(job, segments, context);
    }
  }
  if (segments.sparse) {
    launch<find_run_ends<Word>>(context, grid_of(updates), sorted.keys, updates, bounds,
                                bounds + updates);
    segments.list = {{sorted.keys, kWide}, {bounds, kWide}, {bounds + updates, kWide}, order};
  } else {
    find_offsets(sorted.keys, job.index, bounds, context);
    segments.list = GroupList::of_offsets({bounds, kWide}, order);
  }
  enlist_long_groups(job, segments, context);
  reduce_segments(job, segments, context);
}

template <typename Word>
void sort_into(const ScatterIndex& index, Word* offsets, Word* order, Scratch scratch,
               const Context& context) {
  const SortedPairs<Word> sorted =
      sort_updates<Word>(index, {}, plan_grouping(index), scratch, nullptr, context);
  find_offsets(sorted.keys, index, offsets, context);
  check(cudaMemcpyAsync(order, sorted.payloads, index.updates() * sizeof(Word),
                        cudaMemcpyDeviceToDevice, context.stream));
}

}  // namespace

void run(const ScatterJob& job, const SortedPlan& plan, Scratch scratch, const Context& context) {
  if (plan.sort.wide) {
    sort_and_reduce<uint64_t>(job, plan, scratch, context);
  } else {
    sort_and_reduce<uint32_t>(job, plan, scratch, context);
  }
}

SortedPairs<uint32_t> sort_roughly(const ScatterIndex& index, int leading_bits,
                                   const SortLayout& layout, Scratch scratch, int32_t* flag,
                                   const Context& context) {
  return sort_updates<uint32_t>(index, {}, layout, scratch, flag, context, leading_bits);
}

void group_updates(const char* op, const ScatterIndex& index, void* offsets, void* order,
                   int32_t* flag, void* scratch, const Context& context) {
  const bool wide = needs_wide_groups(index);
  check_index(op, index, 0, flag, context);
  if (index.updates() == 0 || index.keys() == 0) {
    const int word_bytes = wide ? 8 : 4;
    check(cudaMemsetAsync(offsets, 0, (index.keys() + 1) * word_bytes, context.stream));
    check(cudaMemsetAsync(order, 0, index.updates() * word_bytes, context.stream));
  } else if (wide) {
    sort_into(index, static_cast<uint64_t*>(offsets), static_cast<uint64_t*>(order),
              Scratch(scratch), context);
  } else {
    sort_into(index, static_cast<uint32_t*>(offsets), static_cast<uint32_t*>(order),
              Scratch(scratch), context);
  }
}

}  // namespace torchops::cuda
