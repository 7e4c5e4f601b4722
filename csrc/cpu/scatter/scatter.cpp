// Runs a planned CPU scatter, with the strategies that group the updates by key.
#include "cpu/scatter/scatter.h"

#include <algorithm>

#include "core/problem/scatter_needs.h"
#include "core/problem/thresholds.h"
#include "cpu/scatter/reducers.h"
#include "cpu/scatter/rows.h"
#include "cpu/scatter/strategies.h"

namespace torchops::cpu {
namespace {

void finish_groups(const ScatterProblem& problem, const ScatterPlan& plan, const GroupList& list) {
  if (needs_product_tree(problem)) {
    multiply_groups(problem, list, plan.threads);
  } else {
    reduce_groups(problem, list, plan.threads, plan.always_exact);
  }
}

}  // namespace

bool scatter_grouped(const ScatterProblem& problem, const ScatterPlan& plan) {
  const ScatterIndex& index = problem.index;
  if (problem.groups.offsets) {
    finish_groups(problem, plan, {problem.groups, index.keys()});
    return true;
  }
  const bool wide = needs_wide_groups(index);
  const Buffer<char> offsets((index.keys() + 1) * (wide ? 8 : 4));
  const Buffer<char> order(index.updates() * (wide ? 8 : 4));
  if (!group_by_counting(index, plan.grouping_threads, offsets.data(), order.data())) return false;
  finish_groups(problem, plan, {{{offsets.data(), wide}, {order.data(), wide}}, index.keys()});
  return true;
}

bool scatter_sorted(const ScatterProblem& problem, const ScatterPlan& plan) {
  const int64_t updates = problem.index.updates();
  const Buffer<int64_t> arrays(3 * updates + 1);
  int64_t* order = arrays.data();
  int64_t* keys = order + updates;
  int64_t* offsets = keys + updates;
  GroupList list{{{offsets, true}, {order, true}}, 0, keys};
  if (!group_by_sorting(problem.index, plan.grouping_threads, offsets, order, keys, list.count)) {
    return false;
  }
  keep_all_rows(problem);
  finish_groups(problem, plan, list);
  return true;
}

void keep_rows(const ScatterProblem& problem, Range keys) {
  const int64_t width = problem.width;
  if (problem.positions != nullptr) {
    std::fill_n(problem.positions + keys.begin * width, keys.size() * width, problem.index.length);
  }
  if (problem.self.data == problem.out.data) return;
  visit_storage(problem.dtype, [&]<typename T>(T) {
    if (!is_one_run(problem.self, width) || !is_one_run(problem.out, width)) {
      for (int64_t key = keys.begin; key < keys.end; ++key) {
        copy_row<T>(problem.self, key, problem.out, key, width);
      }
    } else if (problem.self.data == nullptr) {
      std::fill_n(problem.out.at<T>(keys.begin, 0), keys.size() * width, T{});
    } else {
      std::copy_n(problem.self.at<T>(keys.begin, 0), keys.size() * width,
                  problem.out.at<T>(keys.begin, 0));
    }
  });
}

void keep_all_rows(const ScatterProblem& problem) {
  if (problem.self.data == problem.out.data && problem.positions == nullptr) return;
  parallel_for(problem.index.keys(),
               ceil_div(thresholds::kCpuScatterElementsPerThread, problem.width),
               [&](int64_t begin, int64_t end) { keep_rows(problem, {begin, end}); });
}

std::optional<IndexFault> scatter(const ScatterProblem& problem, const ScatterPlan& plan) {
  if (!problem.in_place && is_one_run(problem.out, problem.width)) {
    prefer_huge_pages(problem.out.data,
                      problem.index.keys() * problem.width * size_of(problem.dtype));
  }
  return plan.run(problem, plan) ? std::nullopt : check_index(problem.op, problem.index, 0);
}

}  // namespace torchops::cpu
