#include "cuda/scatter/chunks.cuh"

#include "cuda/common/staged_launch.cuh"

namespace torchops::cuda {
namespace {

using geometry::kChunkThreads;

struct ChunkSort : Chunks {
  // ceil(2^32 / tiles), which divides exactly since lines × tiles < 2^32.
  uint32_t tile_reciprocal;
  uint4* cleared;
  int64_t cleared_lines;
};

template <typename Bits>
struct alignas(16) StagedChunk {
  static constexpr int kCapacity = geometry::chunk_capacity(sizeof(Bits));
  Bits values[kCapacity];
  uint16_t cells[kCapacity];
  uint32_t cursors[geometry::kMaxTiles];
};

template <typename T>
__device__ __forceinline__ void copy_lines(T* target, const T* source, int count) {
  for (int line = threadIdx.x; line * sizeof(uint4) < count * sizeof(T); line += kChunkThreads) {
    reinterpret_cast<uint4*>(target)[line] = reinterpret_cast<const uint4*>(source)[line];
  }
}

template <typename Bits, bool kHoldsNumbers>
__global__ __launch_bounds__(kChunkThreads,
                             2) void sort_each_chunk(const __grid_constant__ ScatterJob job,
                                                     ChunkSort chunks) {
  constexpr int kCapacity = StagedChunk<Bits>::kCapacity;
  constexpr int kItems = kCapacity / kChunkThreads;
  using Scan = cub::BlockScan<uint32_t, kChunkThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ typename Scan::TempStorage scan_storage;
  extern __shared__ uint4 chunk_memory[];
  auto& staged = *reinterpret_cast<StagedChunk<Bits>*>(chunk_memory);
  let_next_kernel_start();

  const int width = chunks.width;
  const int step = kChunkThreads / width;
  const int column = threadIdx.x % width;
  const int64_t updates = threadIdx.x < step * width ? job.index.updates() : 0;
  uint32_t* const my_cursors = staged.cursors + 2 * threadIdx.x;
  uint32_t loads[2] = {};
  bool bad = false;

  for (int chunk = blockIdx.x; chunk < chunks.count; chunk += gridDim.x) {
    my_cursors[0] = my_cursors[1] = 0;
    __syncthreads();
    uint32_t places[kItems] = {};  // first the keys, then tile << 16 | cell
    Batch batch(int64_t{chunk} * kItems * step + threadIdx.x / width, step, updates);
    asm("" : "+r"(batch.step));  // or its multiples are hoisted, and take a register each
    if (batch.has(0)) bad |= !job.reader.read(batch, places);
    if (bad) batch.count = 0;

#pragma unroll
    for (int i = 0; i < kItems; ++i) {
      const uint32_t output = places[i] * width + column;
      const uint32_t turn = __umulhi(output / kWarp, chunks.tile_reciprocal);
      const uint32_t tile = output / kWarp - turn * chunks.tiles;
      places[i] = tile << 16 | (turn * kWarp + output % kWarp);
      if (batch.has(i)) atomicAdd(&staged.cursors[tile], 1);
    }
    Bits values[kItems] = {};
    if constexpr (kHoldsNumbers) {
#pragma unroll
      for (int i = 0; i < kItems; ++i) values[i] = i * kChunkThreads + threadIdx.x;
    } else if (batch.has(0)) {
      job.load(batch, column, values);
    }
    __syncthreads();

    uint32_t counts[2] = {my_cursors[0], my_cursors[1]};
    uint32_t begins[2];
    uint32_t total;
    Scan(scan_storage).ExclusiveSum(counts, begins, total);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      my_cursors[i] = begins[i];
      loads[i] += counts[i];
      const int tile = 2 * threadIdx.x + i;
      if (tile < chunks.tiles) {
        chunks.spans[int64_t{chunk} * chunks.tiles + tile] =
            bit_cast<uint32_t>(Slice{uint16_t(begins[i]), uint16_t(counts[i])});
      }
    }
    const bool has_one_tile = __syncthreads_or(greater(counts[0], counts[1]) == kCapacity);

#pragma unroll
    for (int i = 0; i < kItems; ++i) {
      const uint32_t at = has_one_tile ? i * kChunkThreads + threadIdx.x
                                       : take_place(staged.cursors, places[i] >> 16, batch.has(i));
      if (!batch.has(i)) continue;
      staged.values[at] = values[i];
      staged.cells[at] = static_cast<uint16_t>(places[i]);
    }
    __syncthreads();
    copy_lines(static_cast<Bits*>(chunks.values) + int64_t{chunk} * kCapacity, staged.values,
               total);
    copy_lines(chunks.cells + int64_t{chunk} * kCapacity, staged.cells, total);
  }

  // If a tile is heavy, some block has seen more than heavy_elements / blocks of it.
  const bool may_be_heavy =
      __syncthreads_or(greater(loads[0], loads[1]) > chunks.heavy_elements / gridDim.x);
  bad = __syncthreads_or(bad);
  if (threadIdx.x == 0) {
    if (blockIdx.x == 0) chunks.flags[gridDim.x] = 0;
    chunks.flags[blockIdx.x] = (bad ? kBadIndex : 0) | (may_be_heavy ? kMayBeHeavy : 0);
  }
  for (int i = 0; i < 2; ++i) {
    const int tile = 2 * threadIdx.x + i;
    if (tile < chunks.loads_stride)
      chunks.loads[blockIdx.x * chunks.loads_stride + tile] = loads[i];
  }
  for (int64_t line = blockIdx.x * kChunkThreads + threadIdx.x; line < chunks.cleared_lines;
       line += gridDim.x * kChunkThreads) {
    chunks.cleared[line] = {};
  }
}

}  // namespace

void sort_chunks(const ScatterJob& job, const Chunks& chunks, Scratch scratch,
                 int64_t cleared_bytes, const Context& context) {
  const ChunkSort sort{chunks, static_cast<uint32_t>(ceil_div(int64_t{1} << 32, chunks.tiles)),
                       scratch.at<uint4>(0), cleared_bytes / int64_t{sizeof(uint4)}};
  const auto run_with = [&]<typename Bits, bool kHoldsNumbers>(Bits,
                                                               std::bool_constant<kHoldsNumbers>) {
    launch<sort_each_chunk<Bits, kHoldsNumbers>>(
        context, {dim3(chunks.blocks), kChunkThreads, sizeof(StagedChunk<Bits>)}, job, sort);
  };
  if (chunks.holds_numbers) return run_with(uint16_t{}, std::true_type{});
  visit_bits(job.dtype, [&](auto bits) { run_with(bits, std::false_type{}); });
}

}  // namespace torchops::cuda
