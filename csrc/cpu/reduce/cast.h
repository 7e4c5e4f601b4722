// Casts a run of a reduction's terms into a buffer, so that few kernels serve every type.
#pragma once

#include "core/problem/reduce_term.h"

namespace torchops::cpu {

// Reads `count` terms that lie `stride` elements apart. The buffer's type holds every value of
// cast.to; for integers it holds their low bits.
void cast_terms(TermCast cast, const void* source, int64_t stride, int64_t count, float* terms);
void cast_terms(TermCast cast, const void* source, int64_t stride, int64_t count, double* terms);
void cast_terms(TermCast cast, const void* source, int64_t stride, int64_t count, uint64_t* terms);

}  // namespace torchops::cpu
