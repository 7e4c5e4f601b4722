#include "cpu/common/exact_batch.h"

#include "cpu/common/lanes.h"

namespace torchops::cpu {
namespace {

// Without ExactSum::additions.
template <typename T>
TORCHOPS_WIDELY_VECTORIZED void add_digits(ExactSum<T>* sums, const int32_t* which, const T* terms,
                                           int64_t count) {
  int32_t limb_of[kExactBatch];
  uint32_t low[kExactBatch];
  typename Digits<T>::High high[kExactBatch];
  BitsOf<T> specials = 0;
  for (int64_t i = 0; i < count; ++i) {
    const BitsOf<T> special = is_finite(terms[i]) ? 0 : Format<T>::kSign | Format<T>::kMagnitude;
    const Digits<T> digits(from_bits<T>(to_bits(terms[i]) & ~special));
    limb_of[i] = digits.limb;
    low[i] = digits.low;
    high[i] = digits.high;
    specials |= special;
  }
  for (int64_t i = 0; i < count; ++i) {
    int64_t* limbs = sums[which[i]].limbs + limb_of[i];
    limbs[0] += low[i];
    // Joined into one vector, the additions would wait for each overlapping store before them.
    asm volatile("" ::: "memory");
    if constexpr (sizeof(T) == 8) {
      limbs[1] += static_cast<uint32_t>(high[i]);
      asm volatile("" ::: "memory");
      limbs[2] += high[i] >> kDigitBits;
    } else {
      limbs[1] += high[i];
    }
  }
  for (int64_t i = 0; specials != 0 && i < count; ++i) {
    if (!is_finite(terms[i])) sums[which[i]].specials |= special_flag(terms[i]);
  }
}

}  // namespace

template <typename T>
void ExactAdder<T>::add(const int32_t* which, const T* terms, int64_t count) {
  add_digits(sums_.data(), which, terms, count);
  additions_ += count;
  if (additions_ >= ExactSum<T>::kAdditionsPerCarry) record_additions();
}

// A limb holds four times kAdditionsPerCarry additions, and here has had hardly more than twice.
template <typename T>
void ExactAdder<T>::record_additions() {
  for (ExactSum<T>& sum : sums_) {
    sum.additions += additions_;
    if (sum.additions >= ExactSum<T>::kAdditionsPerCarry) sum.carry();
  }
  additions_ = 0;
}

template class ExactAdder<Half>;
template class ExactAdder<BFloat16>;
template class ExactAdder<float>;
template class ExactAdder<double>;

}  // namespace torchops::cpu
