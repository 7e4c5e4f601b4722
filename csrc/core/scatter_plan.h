// Picks a CUDA strategy for a scatter and sizes its launches and scratch.
#pragma once

#include <variant>

#include "core/plan.h"
#include "core/scatter_problem.h"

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

struct PartitionPlan {
  int tiles, tile_cells, blocks, shared_bytes;
  int chunks, chunk_blocks;
  int heavy_elements, part_elements, max_parts;
  int64_t loads_at, arrivals_at, pool_at, cleared_bytes;
  int64_t flags_at, segments_at, values_at, cells_at;
};

struct SlabPlan {
  PartitionPlan slab;  // also runs a last slab of fewer rows
  int64_t rows;
  int64_t flag_at;
};

struct GatherPlan {
  bool sparse;     // the groups are those that occur, not one per key
  int64_t groups;  // some may be empty
  bool narrow;     // places, keys and strides in bytes fit 31 bits
  int vector;      // elements per load
  int tile_lanes;  // threads side by side on a row of a long group
  int64_t tiles;
  int64_t short_rows, chunk_rows;
  int long_blocks;
  int64_t short_blocks;
  bool redoes;  // a further launch shares out the unproved sums of very long groups
  int64_t arrivals_at, cleared_bytes, tasks_at, partials_at;
};

struct CountedPlan {
  GatherPlan gather;
  int blocks;
  int hash_entries;
  int64_t prefetched_bytes;  // of src
  int64_t hash_at, keys_at, begin_at, end_at, ranks_at, order_at;
};

struct SortLayout {
  bool wide;
  int64_t array_bytes;  // each of four arrays: keys and payloads, twice
  int64_t arrays_at, work_at, work_bytes;
};

struct SortedPlan {
  GatherPlan gather;
  SortLayout sort;
  bool carries_values;  // the payload is the element itself, not the update's number
  int64_t bounds_at;
};

struct ScatterPlan {
  PlanSummary summary;
  // A bare GatherPlan runs a problem that brings its groups.
  std::variant<TablePlan, OwnedPlan, PartitionPlan, SlabPlan, CountedPlan, SortedPlan, GatherPlan>
      strategy;
};

// Reads only its arguments, and no memory through their pointers, so every route can be tested
// without a GPU. `forced` names a strategy to use if it can run the problem.
ScatterPlan plan_scatter(const ScatterProblem& problem, DeviceLimits limits,
                         std::string_view forced);

inline bool needs_wide_groups(const ScatterIndex& index) {
  return greater(index.updates(), index.keys()) >= INT32_MAX;
}

// For group_updates: the layout of its scratch, and the size.
SortLayout plan_grouping(const ScatterIndex& index);
int64_t grouping_scratch_bytes(const ScatterIndex& index);

}  // namespace torchops
