// What the planners of the CUDA scatter strategies share. A planner reads only its arguments, and
// no memory through their pointers, so every route can be tested without a GPU.
#pragma once

#include <optional>

#include "core/problem/plan.h"
#include "core/problem/strategy.h"
#include "cuda/scatter/geometry.h"

namespace torchops {

namespace cuda {
struct Context;
struct ScatterJob;
class Scratch;
}  // namespace cuda

// In a plan, fields named *_at are byte offsets into the scratch, whose first `cleared_bytes` start
// as zeros.
template <typename Plan>
struct Planned {
  Plan plan;
  int launches = 0;  // kernels, fills and copies
  int64_t scratch_bytes = 0;
  std::optional<int> shared_bytes = std::nullopt;  // of a block, if that depends on the problem
};

// Empty if the strategy cannot run the problem, or does not expect to be When::Fastest.
template <typename Plan>
using MaybePlanned = std::optional<Planned<Plan>>;

inline constexpr int64_t kInt32Bytes = sizeof(int32_t);

// Hands out aligned pieces of one scratch allocation.
class ScratchLayout {
 public:
  static constexpr int64_t kAlignment = 256;

  // Returns the offset of the piece.
  int64_t add(int64_t bytes) {
    const int64_t offset = bytes_;
    bytes_ += round_up(bytes, kAlignment);
    return offset;
  }

  int64_t bytes() const { return bytes_; }

 private:
  int64_t bytes_ = 0;
};

// Whether the row stride of src, in bytes, fits the 32 bits of ScatterJob::load.
inline bool has_near_rows(const ScatterProblem& problem) {
  return problem.src.row_stride <= INT32_MAX / size_of(problem.dtype);
}

inline int64_t elements_of(const ScatterProblem& problem) {
  return problem.index.updates() * problem.width;
}

inline int64_t outputs_of(const ScatterProblem& problem) {
  return problem.index.keys() * problem.width;
}

// Of copy_target.
inline int copy_launches(const ScatterProblem& problem) {
  return problem.self.data == problem.out.data ? 0 : 1;
}

}  // namespace torchops
