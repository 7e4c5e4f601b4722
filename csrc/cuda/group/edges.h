// Groups a graph's edges by both their ends in one launch, where two sorts take over twenty. The
// edges of a group come in any order. It neither allocates nor waits on the stream.
#pragma once

#include "cuda/common/context.h"

namespace torchops::cuda {

// Of edges, and of nodes. Beyond this the host's time for the sorts' launches no longer counts, and
// theirs does not depend on how the edges are skewed.
inline constexpr int64_t kMaxCountedEdges = 1 << 22;

// The node at one end of each edge, and the arrays of a GroupedIndex to fill from it.
struct EdgeEnds {
  const int64_t* nodes;
  int64_t stride;
  int32_t size;
  int32_t *offsets, *keys, *order;
};

struct EdgesProblem {
  const char* op;
  int32_t edges;
  EdgeEnds ends[2];
  // Set to whether a node is out of range. That goes to context.fault, and every key is then -1.
  int32_t* flag;
};

// A total for each end and block.
inline int64_t edges_scratch_bytes(const Context& context) {
  return 2 * int64_t{sizeof(int32_t)} * context.limits.multiprocessors;
}

void group_edges(const EdgesProblem& problem, void* scratch, const Context& context);

}  // namespace torchops::cuda
