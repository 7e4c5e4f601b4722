#include "cpu/reduce/cast.h"

#include "cpu/common/runtime.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace torchops::cpu {
namespace {

#ifdef __x86_64__
// Compilers do not vectorize to this instruction. Returns how many terms it has done.
__attribute__((target("avx,f16c"))) int64_t widen_with_f16c(const Half* source, int64_t count,
                                                            float* terms) {
  constexpr int64_t kStep = 8;
  int64_t done = 0;
  for (; done + kStep <= count; done += kStep) {
    const __m128i halves = _mm_loadu_si128(reinterpret_cast<const __m128i*>(source + done));
    _mm256_storeu_ps(terms + done, _mm256_cvtph_ps(halves));
  }
  return done;
}
#endif

template <typename Term, typename Source>
TORCHOPS_INLINE Term widened(Source value) {
  if constexpr (std::is_same_v<Term, float>) {
    return to_float(value);
  } else {
    return to_double(value);
  }
}

// For a cast that changes no value.
template <typename Source, typename Term>
TORCHOPS_VECTORIZED void widen(const Source* source, int64_t stride, int64_t count, TermCast cast,
                               Term* __restrict terms) {
  int64_t done = 0;
#ifdef __x86_64__
  if constexpr (std::is_same_v<Source, Half> && std::is_same_v<Term, float>) {
    // Every processor with AVX2 has F16C, which not every compiler can ask about.
    if (stride == 1 && __builtin_cpu_supports("avx2")) done = widen_with_f16c(source, count, terms);
  }
#endif
  if (stride == 1) {
    for (int64_t i = done; i < count; ++i) terms[i] = widened<Term>(source[i]);
  } else {
    for (int64_t i = 0; i < count; ++i) terms[i] = widened<Term>(source[i * stride]);
  }
  if (cast.drop_sign) {
    for (int64_t i = 0; i < count; ++i) terms[i] = std::fabs(terms[i]);
  }
  if (!cast.skip_nan) return;
  for (int64_t i = 0; i < count; ++i) terms[i] = std::isnan(terms[i]) ? 0 : terms[i];
}

uint64_t term_bits(TermCast cast, const void* source, int64_t offset) {
  return load_bits(static_cast<const char*>(source) + offset * cast.bytes, cast.bytes);
}

template <typename Term>
void cast_real_terms(TermCast cast, const void* source, int64_t stride, int64_t count,
                     Term* terms) {
  if (is_floating(cast.from) && (cast.from == cast.to || cast.bytes < size_of(cast.to))) {
    return visit_float(cast.from, [&]<typename Source>(Source) {
      if constexpr (sizeof(Source) <= sizeof(Term)) {
        widen(static_cast<const Source*>(source), stride, count, cast, terms);
      }
    });
  }
  for (int64_t i = 0; i < count; ++i) {
    terms[i] = static_cast<Term>(cast.to_real(term_bits(cast, source, i * stride)));
  }
}

}  // namespace

void cast_terms(TermCast cast, const void* source, int64_t stride, int64_t count, float* terms) {
  cast_real_terms(cast, source, stride, count, terms);
}

void cast_terms(TermCast cast, const void* source, int64_t stride, int64_t count, double* terms) {
  cast_real_terms(cast, source, stride, count, terms);
}

void cast_terms(TermCast cast, const void* source, int64_t stride, int64_t count, uint64_t* terms) {
  for (int64_t i = 0; i < count; ++i)
    terms[i] = cast.to_integer(term_bits(cast, source, i * stride));
}

}  // namespace torchops::cpu
