// The radix sort of sorted.cu, for a take.
#pragma once

#include "cuda/group/sorted_plan.h"
#include "cuda/scatter/job.cuh"

namespace torchops::cuda {

template <typename Word>
struct SortedPairs {
  Word *keys, *payloads;
  Word* spare[3];  // two or three arrays as long, which are free for other uses
};

// The keys and numbers of the updates, in the order of the keys' `leading_bits`. A bad index sets
// *flag, which the caller has cleared.
SortedPairs<uint32_t> sort_roughly(const ScatterIndex& index, int leading_bits,
                                   const SortLayout& layout, Scratch scratch, int32_t* flag,
                                   const Context& context);

}  // namespace torchops::cuda
