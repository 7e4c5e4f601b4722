// From an element's number in an N-d shape to its offset under some strides.
#pragma once

#include "core/numeric/divisor.h"

namespace torchops {

// offset(n) = n × stride + Σ (n / period) × jump, with a term for each dim whose stride does not
// continue the dim inside it. Dims that could be merged thus cost nothing. Numbers are below 2^31.
class StridedMap {
 public:
  class Builder;

  TORCHOPS_INLINE int64_t operator()(uint32_t number) const {
    int64_t offset = number * stride_;
    if (count_ > 0) offset += jumps_[0](number);
    if (count_ > 1) offset += jumps_[1](number) + jumps_[2](number);
    return offset;
  }

  // Calls visit(number, offset) for [begin, end), which is not empty. Divides only at a jump.
  template <typename Visitor>
  TORCHOPS_INLINE void for_each(int64_t begin, int64_t end, Visitor&& visit) const {
    const int64_t run = count_ > 0 ? first_period_ : end;
    const int64_t stride = stride_;
    for (int64_t jump = begin - begin % run + run; begin < end; jump += run) {
      int64_t offset = (*this)(static_cast<uint32_t>(begin));
      for (const int64_t stop = lesser(jump, end); begin < stop; ++begin, offset += stride) {
        visit(begin, offset);
      }
    }
  }

  // The `count` numbers fall into runs of this length whose offsets are `stride` apart.
  int64_t run_length(int64_t stride, int64_t count) const {
    if (stride_ != stride) return 1;
    return count_ > 0 ? first_period_ : count;
  }

 private:
  static constexpr int kMaxJumps = 3;

  struct Jump {
    Divisor period;
    int64_t distance = 0;

    TORCHOPS_INLINE int64_t operator()(uint32_t number) const {
      return period.divide_narrow(number) * distance;
    }
  };

  int64_t stride_ = 0;
  int count_ = 0;
  uint32_t first_period_ = 0;
  Jump jumps_[kMaxJumps];
};

// Fills an empty map with dims, from the innermost outward.
class StridedMap::Builder {
 public:
  explicit Builder(StridedMap& map) : map_(&map) {}

  // False if the map has no room for this dim.
  [[nodiscard]] bool add(int64_t size, int64_t stride) {
    if (size == 1) return true;
    if (elements_ == 1) {
      map_->stride_ = stride;
    } else if (stride != continuation_) {
      if (map_->count_ == kMaxJumps) return false;
      if (map_->count_ == 0) map_->first_period_ = static_cast<uint32_t>(elements_);
      map_->jumps_[map_->count_++] = {Divisor(elements_), stride - continuation_};
    }
    elements_ *= size;
    continuation_ = size * stride;
    return true;
  }

 private:
  StridedMap* map_;
  int64_t elements_ = 1, continuation_ = 0;
};

}  // namespace torchops
