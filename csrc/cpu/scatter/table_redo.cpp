// Redoes the sums that a table could not prove, in another pass over the updates with a pool of
// ExactSums. Where each worker's pool would be large, a range of keys is redone at a time.
#include <algorithm>
#include <utility>

#include "cpu/common/exact_batch.h"
#include "cpu/scatter/finish.h"
#include "cpu/scatter/key_reader.h"
#include "cpu/scatter/strategies.h"
#include "cpu/scatter/table.h"

namespace torchops::cpu {
namespace {

// A pool of exact accumulators this large fits the second-level cache.
constexpr int64_t kCpuExactPoolBytes = 1 << 19;

template <typename T>
class PoolRedo {
 public:
  // The problem's target starts at the element `first`, in the numbering of `elements`.
  PoolRedo(const ScatterProblem& problem, std::span<const int64_t> elements, int64_t first)
      : problem_(problem),
        elements_(elements),
        first_(first),
        sum_of_element_(problem.index.keys() * problem.width, -1),
        is_redone_(problem.index.keys()) {
    for (int32_t i = 0; i < std::ssize(elements); ++i) {
      sum_of_element_[elements[i] - first] = i;
      is_redone_[(elements[i] - first) / problem.width] = 1;
    }
  }

  void run(const int64_t* counts, int workers) const {
    const int64_t count = std::ssize(elements_);
    const int64_t sums_each = count + 1;  // One spare keeps workers out of each other's lines.
    const Buffer<ExactSum<T>> pool(workers * sums_each);
    run_workers(workers, [&](int worker) {
      fill({&pool[worker * sums_each], elements_.size()},
           share_of(problem_.index.updates(), workers, worker));
    });
    const SumRule rule{problem_.include_self, problem_.reduce == ScatterReduce::Mean};
    run_workers(workers, [&](int worker) {
      const Range share = share_of(count, workers, worker);
      for (int64_t i = share.begin; i < share.end; ++i) {
        for (int other = 1; other < workers; ++other) pool[i].merge(pool[other * sums_each + i]);
        const int64_t key = (elements_[i] - first_) / problem_.width;
        finish_exactly(problem_, rule, key, elements_[i] - first_ - key * problem_.width,
                       counts != nullptr ? counts[key] : 1, pool[i]);
      }
    });
  }

 private:
  // Picks the updates of a block, and then their terms, without a branch that depends on the index.
  void fill(std::span<ExactSum<T>> sums, Range updates) const {
    static_assert(kKeyBlock <= kExactBatch);
    std::ranges::fill(sums, ExactSum<T>{});
    ExactAdder<T> adder(sums);
    for_key_blocks(
        problem_.index, updates,
        [&adder, src = problem_.src, width = problem_.width, sum_of = sum_of_element_.data(),
         is_redone = is_redone_.data()](const int64_t* keys, Range block) {
          int64_t picked_elements[kKeyBlock];
          int64_t picked_offsets[kKeyBlock];
          int64_t picked = 0;
          for (int64_t i = 0; i < block.size(); ++i) {
            picked_elements[picked] = keys[i] * width;
            picked_offsets[picked] = (block.begin + i) * src.row_stride;
            picked += is_redone[keys[i]];
          }
          for (int64_t column = 0; picked > 0 && column < width; ++column) {
            const T* values = src.at<T>(0, column);
            int32_t which[kKeyBlock];
            T terms[kKeyBlock];
            int64_t filled = 0;
            for (int64_t i = 0; i < picked; ++i) {
              const int32_t sum = sum_of[picked_elements[i] + column];
              which[filled] = sum;
              terms[filled] = values[picked_offsets[i]];
              filled += sum >= 0 ? 1 : 0;
            }
            adder.add(which, terms, filled);
          }
        });
  }

  const ScatterProblem& problem_;
  std::span<const int64_t> elements_;
  int64_t first_;
  std::vector<int32_t> sum_of_element_;
  std::vector<uint8_t> is_redone_;  // by key
};

}  // namespace

void redo_in_pools(const ScatterProblem& problem, std::span<const int64_t> elements,
                   const int64_t* counts, int workers) {
  visit_float(problem.dtype, [&]<typename T>(T) {
    constexpr int64_t kCachedSums = kCpuExactPoolBytes / int64_t{sizeof(ExactSum<T>)};
    const int64_t pools_bytes = workers * std::ssize(elements) * int64_t{sizeof(ExactSum<T>)};
    const int64_t copy_bytes = problem.index.updates() * range_record_bytes(problem);
    // Far beyond the cache, a miss at every term costs more than copying the updates does.
    const int64_t most_bytes = lesser(copy_bytes / 2, 8 * kCpuExactPoolBytes * workers);
    if (pools_bytes <= greater(most_bytes, kCpuExactPoolBytes)) {
      return PoolRedo<T>(problem, elements, 0).run(counts, workers);
    }
    const int shift = lesser(bit_width(kCachedSums / problem.width / 2),
                             Partition::shift_for(problem.index.keys(), 8 * int64_t{workers}));
    for_key_ranges(problem, shift, workers, [&](const ScatterProblem& part, int64_t key, int) {
      const int64_t first = key * problem.width;
      const std::span<const int64_t> own(
          std::ranges::lower_bound(elements, first),
          std::ranges::lower_bound(elements, first + part.index.slots * problem.width));
      if (own.empty()) return;
      PoolRedo<T>(part, own, first).run(counts != nullptr ? counts + key : nullptr, 1);
    });
  });
}

}  // namespace torchops::cpu
