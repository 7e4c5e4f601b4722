// Picks the reducer of a job.
#pragma once

#include "cuda/common/reducer_extremes.cuh"
#include "cuda/common/reducer_sums.cuh"

namespace torchops::cuda {

// Calls visitor(reducer) for an extreme, or for a sum of integers that gives an integer.
template <typename Visitor>
void visit_bits_reducer(const ReduceJob& job, Visitor visitor) {
  visit_bits(job.problem.in_type, [&]<typename Bits>(Bits) {
    if (is_sum(job.problem.reduction)) return visitor(IntegerSum<Bits>(job));
    if (has_position(job.problem.reduction)) return visitor(ArgExtreme<Bits>(job));
    visitor(Extreme<Bits>(job.problem.reduction, job.problem.in_type));
  });
}

// The same for any problem that does not need a cast.
template <typename Visitor>
void visit_plain_reducer(const ReduceJob& job, Visitor visitor) {
  const ReduceProblem& problem = job.problem;
  if (is_sum(problem.reduction) && is_floating(problem.in_type)) {
    return visit_float(problem.in_type, [&]<typename T>(T) {
      if constexpr (sizeof(T) >= 4) {
        if (problem.out_type == DType::Float64) return visitor(FloatSum<T, double>(job));
      }
      if constexpr (sizeof(T) <= 4) visitor(FloatSum<T, float>(job));
    });
  }
  visit_bits_reducer(job, visitor);
}

template <typename Visitor>
void visit_casting_reducer(const ReduceJob& job, Visitor visitor) {
  if (job.problem.out_type == DType::Float64) return visitor(FloatSum<RawElement, double>(job));
  if (is_floating(job.problem.out_type)) return visitor(FloatSum<RawElement, float>(job));
  visitor(IntegerSum<RawElement>(job));
}

template <typename Visitor>
void visit_word_reducer(const ReduceJob& job, Visitor visitor) {
  if (job.cast.bytes == 1) return visitor(WordExtreme<uint8_t>(job));
  visitor(WordExtreme<uint16_t>(job));
}

}  // namespace torchops::cuda
