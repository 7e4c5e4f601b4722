// Groups a small graph's edges by both their ends in one launch, where two sorts take over twenty.
// The edges of a group come in any order. It neither allocates nor waits on the stream.
#pragma once

#include "cuda/common/context.h"

namespace torchops::cuda {

// Up to here one block takes less time than the host needs to launch the sorts (H100).
inline constexpr int64_t kMaxSmallGraphEdges = 1 << 15;
inline constexpr int64_t kMaxSmallGraphNodes = 1 << 15;

// The node at one end of each edge, and the arrays of a GroupedIndex to fill from it.
struct EdgeEnds {
  const int64_t* nodes;
  int64_t stride;
  int32_t size;
  int32_t *offsets, *keys, *order;
};

struct SmallGraph {
  const char* op;
  int32_t edges;
  EdgeEnds ends[2];
  // Set to whether a node is out of range. That goes to context.fault, and every key is then -1.
  int32_t* flag;
};

void group_small_graph(const SmallGraph& graph, const Context& context);

}  // namespace torchops::cuda
