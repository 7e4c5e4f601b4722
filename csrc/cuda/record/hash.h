#pragma once

#include "core/problem/word_hash.h"
#include "cuda/common/context.h"

namespace torchops::cuda {

// Adds the hash of arrays[i] to sums[i]. Only the context's stream is used.
void add_hashes(const WordArray* arrays, int count, uint64_t* sums, const Context& context);

}  // namespace torchops::cuda
