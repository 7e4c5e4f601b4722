// Products of grouped updates, each in the one order of core/numeric/product_tree.h.
#include "core/numeric/product_tree.h"
#include "cpu/scatter/rows.h"
#include "cpu/scatter/strategies.h"

namespace torchops::cpu {
namespace {

// Neighbouring columns share a pass, so that each cache line of a row is read once.
constexpr int64_t kTreesPerPass = 16;

template <typename T>
void multiply_group(const ScatterProblem& problem, const GroupList& list, int64_t group) {
  const int64_t key = list.key(group);
  const Range places = list.places(group);
  if (places.size() == 0) {
    keep_rows(problem, {key, key + 1});
    return;
  }
  for (int64_t column = 0; column < problem.width; column += kTreesPerPass) {
    const int64_t count = lesser(kTreesPerPass, problem.width - column);
    ProductTree<T> trees[kTreesPerPass];
    const auto push_row = [&](const Rows& rows, int64_t row) {
      for (int64_t i = 0; i < count; ++i) {
        trees[i].push(Product<T>::widen(rows.data != nullptr ? *rows.at<T>(row, column + i) : T{}));
      }
    };
    if (problem.include_self) push_row(problem.self, key);
    for (int64_t place = places.begin; place < places.end; ++place) {
      const int64_t update = list.update(place);
      push_row(problem.src, problem.source_rows ? problem.source_rows[update] : update);
    }
    for (int64_t i = 0; i < count; ++i) {
      *problem.out.at<T>(key, column + i) = Product<T>::round(trees[i].root());
    }
  }
}

auto product_kernel(DType type) {
  const auto kernel_for = []<typename T>(T) { return &multiply_group<T>; };
  switch (type) {
    case DType::Complex32:
      return kernel_for(Complex<Half>{});
    case DType::Complex64:
      return kernel_for(Complex<float>{});
    case DType::Complex128:
      return kernel_for(Complex<double>{});
    default:
      return is_floating(type) ? visit_float(type, kernel_for) : visit_bits(type, kernel_for);
  }
}

}  // namespace

void multiply_groups(const ScatterProblem& problem, const GroupList& list, int workers) {
  const auto multiply = product_kernel(problem.dtype);
  for_group_ranges(list, workers, [&](Range groups) {
    for (int64_t group = groups.begin; group < groups.end; ++group) multiply(problem, list, group);
  });
}

}  // namespace torchops::cpu
