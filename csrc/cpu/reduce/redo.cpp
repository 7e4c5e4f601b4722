#include "cpu/reduce/redo.h"

#include <algorithm>
#include <span>
#include <vector>

#include "cpu/common/banded_sums.h"
#include "cpu/common/exact_batch.h"
#include "cpu/reduce/thresholds.h"

namespace torchops::cpu {
namespace {

// Terms at a time: few enough for the cache lines of one column to still be there for the next.
constexpr int64_t kRedoBatch = 256;
static_assert(kRedoBatch <= BandedSums::kMaxRun && kRedoBatch <= kExactBatch);

// Ascending numbers of outputs within their tile.
using Members = std::span<const int64_t>;

// The terms of a tile, cast to the result's type and widened to Term.
template <typename Term>
class TileTerms {
 public:
  TileTerms(const Tiling& tiling, const Tile& tile)
      : tiling_(tiling), first_(tile.offsets.in), width_(tile.width) {}

  // Calls visit(count, terms_of) for batches of `terms`. terms_of(output) points to the batch's
  // terms of that output, until it is called again.
  template <typename Visit>
  void for_each_batch(Range terms, Visit visit) {
    const int64_t stride = tiling_.problem.reduced[0].stride;
    tiling_.for_each_run(terms, [&](int64_t offset, int64_t, int64_t count) {
      for (int64_t start = 0; start < count; start += kRedoBatch) {
        const int64_t length = lesser(kRedoBatch, count - start);
        visit(length, [&](int64_t output) {
          const int64_t first = offset + start * stride + output * across();
          if (stride == 1)
            prefetch_row(address(first + (output + 1 < width_ ? across() : length)),
                         length * tiling_.cast.bytes);
          return read(first, stride, length);
        });
      }
    });
  }

  // Calls visit(row) for each of `terms`, with that term of each of at most kRedoBatch outputs.
  template <typename Visit>
  void for_each_row(Range terms, Range outputs, Visit visit) {
    constexpr int64_t kRowsAhead = 4;
    const int64_t stride = tiling_.problem.reduced[0].stride;
    tiling_.for_each_run(terms, [&](int64_t offset, int64_t, int64_t count) {
      offset += outputs.begin * across();
      for (int64_t term = 0; term < count; ++term, offset += stride) {
        if (across() == 1 && term + kRowsAhead < count) {
          prefetch_row(address(offset + kRowsAhead * stride), outputs.size() * tiling_.cast.bytes);
        }
        visit(read(offset, across(), outputs.size()));
      }
    });
  }

 private:
  int64_t across() const { return tiling_.problem.kept[0].stride; }

  const void* address(int64_t offset) const {
    return static_cast<const char*>(tiling_.problem.in) + (first_ + offset) * tiling_.cast.bytes;
  }

  const Term* read(int64_t offset, int64_t stride, int64_t count) {
    const TermCast& cast = tiling_.cast;
    if (stride == 1 && cast.from == cast.to && cast.bytes == sizeof(Term) && !cast.alters_terms()) {
      return static_cast<const Term*>(address(offset));
    }
    cast_terms(cast, address(offset), stride, count, buffer_);
    return buffer_;
  }

  const Tiling& tiling_;
  int64_t first_, width_;
  alignas(64) Term buffer_[kRedoBatch];
};

// Whether vectors across all outputs between the first and last member beat vectors along each.
bool redoes_across(const ReduceProblem& problem, Members members) {
  constexpr int64_t kMinRun = thresholds::kCpuRedoRowsMinTerms;
  const int64_t width = members.back() - members.front() + 1;
  const int64_t run = problem.reduced[0].size;
  if (run >= kMinRun && (problem.is_along_rows() || width < thresholds::kCpuRowsMinTerms))
    return false;
  return std::ssize(members) * greater<int64_t>(kMinRun / run, 2) >= width;
}

// The members lie within BandedSums::kCapacity outputs. Returns whether all are proved.
template <typename T>
bool redo_in_bands(const Tiling& tiling, const Tile& tile, Members members, int64_t divisor,
                   BitsOf<T>* results) {
  static_assert(BandedSums::kCapacity <= kRedoBatch);
  const Range outputs{members.front(), members.back() + 1};
  const bool across = redoes_across(tiling.problem, members);
  BandedSums total;
  total.set_to_sum_of(static_cast<int>(tiling.plan.splits), [&](BandedSums& sums, int split) {
    TileTerms<float> reader(tiling, tile);
    const Range terms = share_of(tiling.problem.terms, tiling.plan.splits, split);
    sums.clear(across ? outputs.size() : std::ssize(members));
    if (across) {
      return reader.for_each_row(terms, outputs, [&](const float* row) { sums.add_row(row); });
    }
    reader.for_each_batch(terms, [&](int64_t count, const auto& terms_of) {
      sums.add_runs(count, [&](int64_t i) { return terms_of(members[i]); });
    });
  });
  BitsOf<T> rounded[BandedSums::kCapacity];
  const bool all_proved = total.round<T>(divisor, rounded);
  for (int64_t i = 0; i < std::ssize(members); ++i) {
    results[members[i]] = rounded[across ? members[i] - outputs.begin : i];
  }
  return all_proved;
}

template <typename T>
void add_exactly(const Tiling& tiling, const Tile& tile, Members members, Range terms,
                 std::span<ExactSum<T>> sums) {
  TileTerms<std::conditional_t<sizeof(T) == 8, double, float>> reader(tiling, tile);
  ExactAdder<T> adder(sums);
  reader.for_each_batch(terms, [&](int64_t count, const auto& terms_of) {
    for (int32_t i = 0; i < std::ssize(members); ++i) {
      int32_t which[kRedoBatch];
      std::fill_n(which, count, i);
      const auto* batch = terms_of(members[i]);
      if constexpr (std::is_floating_point_v<T>) {
        adder.add(which, batch, count);
      } else {
        T rounded[kRedoBatch];
        std::transform(batch, batch + count, rounded, [](float term) { return round_to<T>(term); });
        adder.add(which, rounded, count);
      }
    }
  });
}

template <typename T>
void redo_in_fixed_point(const Tiling& tiling, const Tile& tile, Members members, int64_t divisor,
                         BitsOf<T>* results) {
  const auto splits = static_cast<int>(tiling.plan.splits);
  std::vector<std::vector<ExactSum<T>>> sums(splits);
  run_workers(splits, [&](int split) {
    sums[split].resize(members.size());
    add_exactly<T>(tiling, tile, members, share_of(tiling.problem.terms, splits, split),
                   sums[split]);
  });
  for (size_t m = 0; m < members.size(); ++m) {
    for (int split = 1; split < splits; ++split) sums[0][m].merge(sums[split][m]);
    results[members[m]] = to_bits(sums[0][m].round(divisor));
  }
}

}  // namespace

template <typename T>
void redo_unproved(const Tiling& tiling, const Tile& tile, int64_t divisor, BitsOf<T>* results) {
  for (int64_t first = 0; first < tile.width; first += BandedSums::kCapacity) {
    int64_t numbers[BandedSums::kCapacity + 1];
    const auto unproved = [&] {
      size_t count = 0;
      for (int64_t i = first; i < lesser(first + BandedSums::kCapacity, tile.width); ++i) {
        numbers[count] = i;
        count += results[i] == kUnproved<T> ? 1 : 0;
      }
      return Members(numbers, count);
    };
    Members members = unproved();
    if constexpr (sizeof(T) < sizeof(double)) {
      // An interval proves every narrow sum that has a term that is not finite.
      if (members.empty() || redo_in_bands<T>(tiling, tile, members, divisor, results)) continue;
      members = unproved();
    }
    if (!members.empty()) redo_in_fixed_point<T>(tiling, tile, members, divisor, results);
  }
}

template void redo_unproved<Half>(const Tiling&, const Tile&, int64_t, uint16_t*);
template void redo_unproved<BFloat16>(const Tiling&, const Tile&, int64_t, uint16_t*);
template void redo_unproved<float>(const Tiling&, const Tile&, int64_t, uint32_t*);
template void redo_unproved<double>(const Tiling&, const Tile&, int64_t, uint64_t*);

}  // namespace torchops::cpu
