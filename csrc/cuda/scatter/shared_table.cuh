// A block's table of cells: filling it, merging it into totals, and writing its results.
#pragma once

#include "cuda/scatter/cells.cuh"

namespace torchops::cuda {

// The output that a cell stands for; a negative key for none.
struct Output {
  int64_t key, column;
};

// How far the blocks that share some totals have come. Starts as zeros.
struct Merging {
  int32_t arrivals;
  uint32_t used;
};
static_assert(sizeof(Merging) == geometry::kMergingBytes);

// A block's table, at the start of its dynamic shared memory.
template <typename Cell>
class Table {
 public:
  using Value = typename Cell::Value;
  using Word = typename Cell::Word;

  __device__ __forceinline__ Table(const ScatterJob& job, const Cell& cell, int plane)
      : job_(job), cell_(cell), plane_(plane) {}

  // The shared memory that follows the table.
  __device__ __forceinline__ void* end() const { return words() + planes() * plane_; }

  __device__ __forceinline__ void clear() const {
    if (threadIdx.x == 0) used_by_block() = 0;
    for (auto* line = reinterpret_cast<uint4*>(words()) + threadIdx.x; line < end();
         line += geometry::kTableThreads) {
      *line = uint4{};
    }
  }

  __device__ __forceinline__ void deposit(int cell, Value term) {
    cell_.deposit(words() + cell, plane_, term, used_);
    if (job_.counts) {
      atomicAdd(reinterpret_cast<uint32_t*>(words() + Cell::kWords * plane_ + cell), 1U);
    }
  }

  // The barrier after the deposits. Returns whether any thread passed true.
  __device__ __forceinline__ bool close(bool flag) const {
    atomicOr(&used_by_block(), used_);
    return __syncthreads_or(flag);
  }

  // Adds the table to `cells` totals. Total c takes the cells first(c) + r × stride, r < replicas.
  template <typename First>
  __device__ __forceinline__ void merge_into(int64_t* totals, int totals_plane, int cells,
                                             int replicas, int stride, First first) const {
    // Each word starts at the thread after the last word's, so that few cells still fill the block.
    unsigned start = threadIdx.x;
#pragma unroll 1
    for (int word = 0; word < planes(); ++word, start -= cells) {
      if (Cell::is_unused(word, used_by_block())) continue;
      const Merge merge = Cell::merge_of(word);
#pragma unroll 1
      for (int c = start % geometry::kTableThreads; c < cells; c += geometry::kTableThreads) {
        const Word* copies = words() + word * plane_ + first(c);
        unsigned long long merged = 0;
        // Lanes start at different replicas, which lie in different banks.
        for (int step = 0, replica = threadIdx.x % replicas; step < replicas; ++step) {
          const auto value = static_cast<unsigned long long>(int64_t{copies[replica * stride]});
          merged = merge == Merge::Add  ? merged + value
                   : merge == Merge::Or ? merged | value
                                        : greater(merged, value);
          if (++replica == replicas) replica = 0;
        }
        if (merged == 0) continue;
        auto* total = reinterpret_cast<unsigned long long*>(totals + word * totals_plane + c);
        if (merge == Merge::Add) atomicAdd(total, merged);
        if (merge == Merge::Or) atomicOr(total, merged);
        if (merge == Merge::Max) atomicMax(total, merged);
      }
    }
  }

  __device__ __forceinline__ bool is_last_to_merge(Merging& merging, int blocks) const {
    if (threadIdx.x == 0) atomicOr(&merging.used, used_by_block());
    return is_last_to_arrive(&merging.arrivals, blocks);
  }

  // The old values of a thread's next cells.
  struct OldValues {
    static constexpr int kCount = sizeof(Value) == 8 ? 1 : 4;
    Value values[kCount];
  };

  // Cell c < cells stands for the Output locate(c). Called before the deposits, this spares the
  // results their wait for memory, and holds no register meanwhile.
  template <typename Locate>
  __device__ __forceinline__ void prefetch_old_values(int cells, Locate locate) const {
    if (job_.self.data == nullptr) return;
#pragma unroll
    for (int i = 0; i < OldValues::kCount; ++i) {
      const int c = threadIdx.x + i * geometry::kTableThreads;
      if (c >= cells) return;
      const Output output = locate(c);
      asm volatile("prefetch.global.L2 [%0];"
                   :
                   : "l"(job_.self.at<Value>(output.key, output.column)));
    }
  }

  template <typename Locate>
  __device__ __forceinline__ OldValues fetch_old_values(int cells, Locate locate) const {
    OldValues old;
#pragma unroll
    for (int i = 0; i < OldValues::kCount; ++i) {
      old.values[i] = old_value(threadIdx.x + i * geometry::kTableThreads, cells, locate);
    }
    return old;
  }

  template <typename Locate>
  __device__ __forceinline__ void write_results(int cells, Locate locate, OldValues old) const {
    write_results_of(words(), plane_, cells, locate, old, used_by_block());
  }

  template <typename Locate>
  __device__ __forceinline__ void write_totals(const int64_t* totals, int cells, Locate locate,
                                               uint32_t used) const {
    write_results_of(totals, cells, cells, locate, fetch_old_values(cells, locate), used);
  }

  // After close().
  __device__ __forceinline__ uint32_t used() const { return used_by_block(); }

  __device__ __forceinline__ int planes() const { return Cell::kWords + job_.counts; }

 private:
  template <typename Locate>
  __device__ __forceinline__ Value old_value(int c, int cells, Locate locate) const {
    if (c >= cells) return {};
    const Output output = locate(c);
    return output.key < 0 ? Value{} : job_.old_value<Value>(output.key, output.column);
  }

  template <typename Stored, typename Locate>
  __device__ __forceinline__ void write_results_of(const Stored* stored, int plane, int cells,
                                                   Locate locate, OldValues old,
                                                   uint32_t used) const {
    constexpr int kAhead = OldValues::kCount;
#pragma unroll 1
    for (int c = threadIdx.x; c < cells; c += geometry::kTableThreads) {
      const Value self = old.values[0];
#pragma unroll
      for (int i = 1; i < kAhead; ++i) old.values[i - 1] = old.values[i];
      old.values[kAhead - 1] = old_value(c + kAhead * geometry::kTableThreads, cells, locate);
      const Output output = locate(c);
      if (output.key < 0) continue;
      const int64_t count = job_.counts ? stored[Cell::kWords * plane + c] : 1;
      *job_.out.at<Value>(output.key, output.column) =
          cell_.result(stored + c, plane, self, count, job_.rule, used);
    }
  }

  __device__ __forceinline__ static Word* words() {
    extern __shared__ uint4 table_memory[];
    return reinterpret_cast<Word*>(table_memory);
  }

  __device__ __forceinline__ static uint32_t& used_by_block() {
    __shared__ uint32_t used;
    return used;
  }

  const ScatterJob& job_;
  const Cell cell_;
  const int plane_;
  uint32_t used_ = 0;
};

}  // namespace torchops::cuda
