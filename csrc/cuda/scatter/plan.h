// Picks a CUDA strategy for a scatter and sizes its launches and scratch.
#pragma once

#include <optional>
#include <variant>

#include "core/problem/plan.h"
#include "core/problem/scatter.h"

namespace torchops {

// Fields named *_at are byte offsets into the scratch, whose first `cleared_bytes` start as zeros.
// Each strategy's file in csrc/cuda explains its terms.

struct TablePlan {
  int blocks;
  int replicas;
  int key_words;    // from one key's cells to the next's
  int plane_words;  // from one word of a cell to its next
  int shared_bytes;
  int64_t totals_at, cleared_bytes;
};

struct OwnedPlan {
  int tile_keys, tile_columns;
  int64_t key_tiles, column_tiles;
  int plane_words, shared_bytes;
  bool scans_all;  // every block reads the whole index, so nothing has to check it beforehand
};

struct ChunkPlan {
  int width;           // cells for each key
  bool holds_numbers;  // of the updates within their chunk, in place of their elements
  int tiles, tile_cells;
  int count, blocks;
  int loads_stride;    // the tiles, rounded up to a vector of four
  int heavy_elements;  // a tile with more is taken first
  int split_elements;  // and with more than this, in parts of at least part_elements
  int part_elements;
  int64_t loads_at, flags_at, spans_at, values_at, cells_at;
};

struct PartitionPlan {
  ChunkPlan chunks;
  int blocks, shared_bytes;
  int64_t mergings_at, pool_at, cleared_bytes;
};

struct SlabPlan {
  PartitionPlan slab;  // also runs a last slab of fewer rows
  int64_t rows;
  int64_t flag_at;
};

struct AtomicPlan {
  int blocks;
  int strip_width, block_rows;
  uint32_t strips, batches;
  bool by_columns;
};

struct SegmentPlan {
  bool sparse;        // the groups are those that occur, not one per key
  int64_t groups;     // some may be empty
  bool fits_32_bits;  // places, keys and strides in bytes fit 31 bits
  int vector;         // columns for each thread
  bool spaced;        // they are not adjacent
  int64_t vectors;    // in a row
  int tile_lanes;     // threads side by side on a row of a long group
  int64_t tiles;
  int64_t short_rows, chunk_rows;
  int long_blocks;
  int64_t short_blocks, first_short_block;  // which may also be a long one
  bool redoes;  // a further launch shares out the unproved sums of very long groups
  int64_t arrivals_at, cleared_bytes, tasks_at, partials_at;
};

struct CountedPlan {
  SegmentPlan segments;
  int blocks, threads, shared_bytes;
  int block_entries;  // if positive, one block does it all, with so many counters
  bool counts_locally;
  int hash_entries;
  int64_t hash_at, keys_at, begin_at, end_at, ranks_at, order_at;
};

struct BinnedPlan {
  SegmentPlan segments;
  ChunkPlan chunks;
  int blocks, staged, shared_bytes;
  int64_t pool_at, keys_at, offsets_at, placed_at;
};

struct SortLayout {
  bool wide;
  int64_t array_bytes;  // each of four arrays: keys and payloads, twice
  int64_t arrays_at, work_at, work_bytes;
};

struct SortedPlan {
  SegmentPlan segments;
  SortLayout sort;
  bool carries_values;  // the payload is the element itself, not the update's number
  bool reduces_runs;    // most results are written without being listed as groups
  int64_t bounds_at;
};

struct ScatterPlan {
  PlanSummary summary;
  // A bare SegmentPlan runs a problem that brings its groups.
  std::variant<TablePlan, OwnedPlan, PartitionPlan, SlabPlan, AtomicPlan, CountedPlan, BinnedPlan,
               SortedPlan, SegmentPlan>
      strategy;
};

// Reads only its arguments, and no memory through their pointers, so every route can be tested
// without a GPU. `forced` names a strategy to use if it can run the problem.
ScatterPlan plan_scatter(const ScatterProblem& problem, DeviceLimits limits,
                         std::string_view forced);

struct TakePlan {
  PlanSummary summary;
  std::optional<SortLayout> sort;  // if the rows are visited roughly in the order of their keys
};

TakePlan plan_take(const TakeProblem& problem, std::string_view forced);

inline bool needs_wide_groups(const ScatterIndex& index) {
  return greater(index.updates(), index.keys()) >= INT32_MAX;
}

// For group_updates: the layout of its scratch, and the size.
SortLayout plan_grouping(const ScatterIndex& index);
int64_t grouping_scratch_bytes(const ScatterIndex& index);

}  // namespace torchops
