#include "core/problem/resample.h"

#include <algorithm>
#include <bit>

namespace torchops::resample {
namespace {

int64_t weight_slots(const Problem& problem, const Axis& axis) {
  const int64_t weights = problem.dtype == DType::Float64 ? weights_per_output<double>(axis)
                                                          : weights_per_output<float>(axis);
  return static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(weights)));
}

int64_t axis_table_bytes(const Problem& problem, const Axis& axis) {
  constexpr int64_t kReadersBytes = sizeof(Readers);
  const int64_t weight_bytes = std::max(size_of(problem.dtype), 4);
  return axis.inputs * kReadersBytes +
         round_up(axis.outputs * weight_slots(problem, axis) * weight_bytes, kReadersBytes);
}

}  // namespace

int64_t table_bytes(const Problem& problem) {
  int64_t bytes = 0;
  for (const Axis& axis : problem.axes) bytes += axis_table_bytes(problem, axis);
  return bytes;
}

Job place_tables(const Problem& problem, void* memory) {
  Job job{problem, {}};
  auto* next = static_cast<char*>(memory);
  for (int a = 0; a < kAxes; ++a) {
    const Axis& axis = problem.axes[a];
    auto* const readers = reinterpret_cast<Readers*>(next);
    job.tables[a] = {readers, readers + axis.inputs,
                     static_cast<int>(weight_slots(problem, axis) - 1)};
    next += axis_table_bytes(problem, axis);
  }
  return job;
}

int64_t typical_readers(const Axis& axis) {
  if (axis.rule == Rule::Reflect) return 1;
  const Window middle = window_of<double>(axis, axis.outputs / 2);
  return std::clamp<int64_t>((middle.last - middle.first + 1) * axis.outputs / axis.inputs, 1,
                             axis.outputs);
}

}  // namespace torchops::resample
