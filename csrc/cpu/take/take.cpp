// The transpose of a scatter: every update copies the row of its key.
#include "core/problem/thresholds.h"
#include "cpu/scatter/key_reader.h"
#include "cpu/scatter/rows.h"
#include "cpu/scatter/scatter.h"

namespace torchops::cpu {
namespace {

template <typename T>
void take_block(const TakeProblem& problem, const int64_t* keys, Range block) {
  const Rows table = problem.table;
  const Rows out = problem.out;
  const int64_t width = problem.width;
  if (width == 1) {
    for (int64_t i = 0; i < block.size(); ++i) {
      *out.at<T>(block.begin + i, 0) = *table.at<T>(keys[i], 0);
    }
    return;
  }
  const int64_t row_bytes = table.column_stride == 1 ? width * int64_t{sizeof(T)} : 0;
  for (int64_t i = 0; i < block.size(); ++i) {
    prefetch_row(table.at<T>(keys[lesser(i + kPrefetchRows, block.size() - 1)], 0), row_bytes);
    copy_row<T>(table, keys[i], out, block.begin + i, width);
  }
}

}  // namespace

std::optional<IndexFault> take(const TakeProblem& problem) {
  const auto take_any = visit_bits(problem.dtype, []<typename T>(T) { return &take_block<T>; });
  std::atomic<bool> in_range{true};
  parallel_for(
      problem.index.updates(), ceil_div(thresholds::kCpuScatterElementsPerThread, problem.width),
      [&](int64_t begin, int64_t end) {
        const auto copy = [&](const int64_t* keys, Range block) { take_any(problem, keys, block); };
        if (!for_key_blocks(problem.index, {begin, end}, copy)) in_range = false;
      });
  return in_range ? std::nullopt : check_index(problem.op, problem.index, 0);
}

}  // namespace torchops::cpu
