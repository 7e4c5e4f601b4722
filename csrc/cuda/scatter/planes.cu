// Sums and means of float32 and narrower in one launch, with integer atomics on a fixed-point table
// in global memory (planes.cuh). A sample of the terms says which bits the table needs. Adding them
// all shows whether it was right; if not, the kernel starts again with a range that holds them all.
//
// Chosen for narrow rows whose table stays in L2, unless the call is very large, and for a full
// index with long rows.
// Needs scratch for a few words of each output, and all its blocks resident at once.
#include "cuda/common/staged_launch.cuh"
#include "cuda/scatter/planes.cuh"
#include "cuda/scatter/planes_plan.h"
#include "cuda/scatter/sum_cache.cuh"

namespace torchops::cuda {
namespace {

using geometry::kPlanesThreads;
using Cache = SumCache<uint64_t, kPlanesThreads>;

static_assert(sizeof(BitRange) == geometry::kBitRangeBytes);

constexpr int kTermsInFlight = 4, kResultsInFlight = 3;
// How far the terms may reach beyond the sample. Each bit above doubles the share of the terms that
// need two atomics; those below cost nothing until they need another plane.
constexpr int kBitsAboveSample = 7, kBitsBelowSample = 16;
// Blocks take neighbouring chunks, so they work on a few rows of a full index, and of its table, at
// a time.
constexpr int64_t kMaxChunkElements = 1 << 15;

struct PlanesTable : PlanesPlan {
  uint64_t* data;
  BitRange* misfits;  // terms that the guess did not hold, from all blocks
  Divisor by_width;
  uint32_t block_rows;  // that a block's threads take side by side
  int64_t chunk;        // the updates that a block adds before it empties its cache
};

// The keys that the table holds in one pass.
struct KeyRange {
  uint32_t first, count;
};

// For a whole block. `total` is in shared memory.
__device__ __forceinline__ void widen_in_block(BitRange& total, BitRange range) {
  for (int distance = 1; distance < kWarp; distance *= 2) {
    range.top = greater(range.top, __shfl_xor_sync(kAllLanes, range.top, distance));
    range.depth = greater(range.depth, __shfl_xor_sync(kAllLanes, range.depth, distance));
  }
  if (threadIdx.x % kWarp == 0 || range.has_specials != 0) total.widen_atomically(range);
  __syncthreads();
}

// Every block reads the same sample, and so makes the same guess.
template <typename T>
__device__ __forceinline__ T load_sample(const ScatterJob& job, uint32_t column) {
  return *job.src.at<T>(__umul64hi(threadIdx.x * kGolden64, job.index.updates()), column);
}

__device__ __forceinline__ BitRange guess_from(BitRange sample) {
  if (sample.is_empty()) sample.add(1.0F);
  sample.top = lesser(sample.top + kBitsAboveSample, BitRange::kAllBits);
  sample.depth = lesser(sample.depth + kBitsBelowSample, BitRange::kAllBits);
  return sample;
}

// The scratch is aligned, so an odd count of words may be rounded up.
__device__ __forceinline__ void clear_words(const PlanesTable& table, uint32_t begin,
                                            uint32_t end) {
  for (uint32_t pair = begin / 2 + blockIdx.x * kPlanesThreads + threadIdx.x; 2 * pair < end;
       pair += gridDim.x * kPlanesThreads) {
    reinterpret_cast<uint4*>(table.data)[pair] = {};
  }
}

// Adds a chunk of the updates, and returns the range of its thread's terms outside the first plane.
// A thread takes one column of a batch of rows.
template <typename T, typename Reader>
__device__ __forceinline__ BitRange add_terms(const ScatterJob& job, const PlanesTable& table,
                                              const DigitPlanes& planes, KeyRange keys,
                                              Cache& cache, const Reader& reader, Batch batch,
                                              uint32_t column) {
  const uint32_t stride = keys.count * table.pitch;
  BitRange misfits{};
#pragma unroll 1
  for (; batch.has(0);
       batch.first += kTermsInFlight * batch.step, batch.count -= kTermsInFlight * batch.step) {
    T terms[kTermsInFlight];
    uint32_t rows[kTermsInFlight];
    job.load(batch, column, terms);
    if (!reader.read(batch, rows)) misfits.has_bad_index = 1;
#pragma unroll
    for (int i = 0; i < kTermsInFlight; ++i) {
      const float term = to_float(terms[i]);
      const bool in_pass = batch.has(i) && rows[i] < keys.count;
      const uint32_t word = rows[i] * table.pitch + column;
      DigitPlanes::Parts parts{};
      if (!planes.fits_first(term, parts.first) && term != 0) {
        misfits.add(term);
        parts = planes.split(term);
      }
      // One instruction for the even planes and one for the odd, so that the atomics of a row still
      // travel together if its terms begin in neighbouring planes.
#pragma unroll
      for (int parity = 0; parity < 2; ++parity) {
        const int step = (parts.plane ^ parity) & 1;
        const int64_t part = step == 0 ? parts.first : parts.second;
        if (in_pass && part != 0 && parts.plane + step < planes.for_terms()) {
          cache.add(table.data, word + (parts.plane + step) * stride, part);
        }
      }
      if (job.counts && in_pass && column == 0) {
        cache.add(table.data, word + planes.for_terms() * stride, 1);
      }
    }
  }
  return misfits;
}

template <typename T>
__device__ __forceinline__ void write_results(const ScatterJob& job, const PlanesTable& table,
                                              const DigitPlanes& planes, KeyRange keys) {
  const auto width = static_cast<uint32_t>(job.width);
  const uint32_t outputs = keys.count * width;
  const uint32_t stride = keys.count * table.pitch;
  const uint32_t step = gridDim.x * kPlanesThreads;
  const auto* words = reinterpret_cast<const int64_t*>(table.data);
  for (uint32_t first = blockIdx.x * kPlanesThreads + threadIdx.x; first < outputs;
       first += kResultsInFlight * step) {
    uint32_t rows[kResultsInFlight], columns[kResultsInFlight];
    int64_t leading[kResultsInFlight][DigitPlanes::kMinDigits];
    T old[kResultsInFlight];
#pragma unroll
    for (int i = 0; i < kResultsInFlight; ++i) {
      const uint32_t output = first + i * step < outputs ? first + i * step : first;
      rows[i] = table.by_width.divide_narrow(output);
      columns[i] = output - rows[i] * width;
      old[i] = job.old_value<T>(keys.first + rows[i], columns[i]);
#pragma unroll
      for (int plane = 0; plane < DigitPlanes::kMinDigits; ++plane) {
        leading[i][plane] = words[plane * stride + rows[i] * table.pitch + columns[i]];
      }
    }
#pragma unroll
    for (int i = 0; i < kResultsInFlight; ++i) {
      if (first + i * step >= outputs) break;
      *job.out.at<T>(keys.first + rows[i], columns[i]) = planes.result(
          leading[i], words + rows[i] * table.pitch + columns[i], stride, columns[i], old[i]);
    }
  }
}

template <typename T>
__global__ __launch_bounds__(kPlanesThreads) void scatter_planes(
    const __grid_constant__ ScatterJob job, const __grid_constant__ PlanesTable table) {
  if (job.failed_earlier()) return abandon(job, blockIdx.x, gridDim.x);
  __shared__ Cache cache;
  __shared__ BitRange sample, block_misfits;
  const uint32_t lane_row = table.by_width.divide_narrow(threadIdx.x);
  const uint32_t column = threadIdx.x - lane_row * static_cast<uint32_t>(job.width);
  const auto all_keys = static_cast<uint32_t>(job.index.keys());

  // While the sample is on its way, clear what any guess will need.
  const T sampled = load_sample<T>(job, column);
  uint32_t cleared = DigitPlanes::kMinDigits * all_keys * table.pitch;
  clear_words(table, 0, cleared);
  for (int entry = threadIdx.x; entry < cache.kEntries; entry += kPlanesThreads) cache.clear(entry);
  if (threadIdx.x == 0) {
    sample = block_misfits = {};
    if (blockIdx.x == 0) *table.misfits = {};
  }
  __syncthreads();
  BitRange range{};
  range.add(to_float(sampled));
  widen_in_block(sample, range);
  range = guess_from(sample);

#pragma unroll 1
  for (uint32_t done = 0;; cleared = 0) {
    const DigitPlanes planes(range, table.digit_bits, job.rule);
    const uint32_t row_words = planes.count() * table.pitch;
    const KeyRange keys{done, lesser(all_keys - done, table.words / row_words)};
    clear_words(table, cleared, keys.count * row_words);
    wait_for_grid();

#pragma unroll 1
    for (int64_t begin = blockIdx.x * table.chunk; begin < job.index.updates();
         begin += gridDim.x * table.chunk) {
      const int64_t end = lesser(begin + table.chunk, job.index.updates());
      BitRange misfits{};
      if (lane_row < table.block_rows) {
        job.reader.visit(begin, end, keys.first, [&](const auto& reader) {
          misfits = add_terms<T>(job, table, planes, keys, cache, reader,
                                 Batch(begin + lane_row, table.block_rows, end), column);
        });
      }
      // Only what these planes cannot hold is worth atomics.
      if (misfits.has_bad_index != 0 || !planes.can_hold(misfits)) {
        block_misfits.widen_atomically(misfits);
      }
      cache.flush(table.data);
    }
    if (threadIdx.x == 0) table.misfits->widen_atomically(block_misfits);
    wait_for_grid();

    // Every pass sees all the updates, so only the first can fail, before anything is written.
    const BitRange misfits = *table.misfits;
    if (misfits.has_bad_index != 0) return abandon(job, blockIdx.x, gridDim.x);
    if (!planes.can_hold(misfits)) {
      range = planes.widened(misfits);
      continue;
    }
    write_results<T>(job, table, planes, keys);
    done += keys.count;
    if (done == all_keys) return;
    wait_for_grid();
  }
}

}  // namespace

void run(const ScatterJob& job, const PlanesPlan& plan, Scratch scratch, const Context& context) {
  const int64_t rounds = ceil_div(elements_of(job), plan.blocks * kMaxChunkElements);
  const PlanesTable table{plan,
                          scratch.at<uint64_t>(0),
                          scratch.at<BitRange>(plan.misfits_at),
                          Divisor(job.width),
                          static_cast<uint32_t>(kPlanesThreads / job.width),
                          ceil_div(job.index.updates(), plan.blocks * rounds)};
  visit_float(job.dtype, [&]<typename T>(T) {
    if constexpr (sizeof(T) < sizeof(double)) {
      launch_together<scatter_planes<T>>(context, {dim3(plan.blocks), kPlanesThreads}, job, table);
    }
  });
}

}  // namespace torchops::cuda
