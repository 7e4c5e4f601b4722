// Terms that an operator computes, in place of the rows of a scatter's `src`.
//
// The operator writes its formula once, as a TermSource. The segment kernels of both devices and
// their exact redo all call it, so the terms are never stored.
#pragma once

#include <concepts>

#include "core/problem/scatter.h"

namespace torchops {

// A trivially copyable struct of pointers and sizes, whose functions are TORCHOPS_INLINE.
//
//   Element, Term, Result  floating-point types: of the matrices, of a term and of the output. Term
//                          is Result, or float for a 16-bit Result; the sum is rounded once.
//   matrices[n]            an update reads one row of each, at the columns of the output. The
//                          kernels load these, as vectors where they can.
//   span                   the columns are cut into runs of this many, such as the channels of one
//                          head, and locate() must give the same answer throughout a run.
//   locate(key, update, column)
//                          an Update: `rows[n]`, which are in range, and whatever else the terms of
//                          this update share, such as a weight.
//   term(located, elements, column)
//                          one term, from the element of each matrix in that column.
//
// Both functions may be called more than once for a term, and must give the same bits each time.
template <typename Source>
concept TermSource = std::is_trivially_copyable_v<Source> &&
                     requires(const Source source, const typename Source::Update located,
                              const typename Source::Element* elements, int64_t i) {
                       { source.matrices[0] } -> std::convertible_to<Rows>;
                       { source.span } -> std::convertible_to<int64_t>;
                       { source.locate(i, i, i) } -> std::same_as<typename Source::Update>;
                       { located.rows[0] } -> std::convertible_to<int64_t>;
                       { source.term(located, elements, i) } -> std::same_as<typename Source::Term>;
                       requires std::is_same_v<typename Source::Term, typename Source::Result> ||
                                    (std::is_same_v<typename Source::Term, float> &&
                                     sizeof(typename Source::Result) == 2);
                     };

template <typename Source>
inline constexpr int kMatrixCount = std::extent_v<decltype(Source::matrices)>;

namespace cpu {

struct TermBlock;

// Defined in cpu/segment/term_kernel.h. Instantiate it in one .cpp file.
template <TermSource Source>
struct TermKernel {
  static void stage(const void* source, const TermBlock& block, void* terms);
};

}  // namespace cpu

namespace cuda {

struct Context;
struct ScatterJob;
struct Segments;

// Defined in cuda/segment/term_kernel.cuh. Instantiate it in one .cu file.
template <TermSource Source>
struct TermKernel {
  static void sum(const ScatterJob& job, const Segments& segments, const Context& context);
};

}  // namespace cuda

// A TermSource with its kernels, for the code that does not know its type. In host memory.
struct ComputedTerms {
  const void* source = nullptr;
  bool has_wider_terms = false;  // Term is not Result
  // Whether the matrices and the span let a CUDA thread take a full vector of columns.
  bool has_aligned_vectors = false;
  void (*stage_on_cpu)(const void*, const cpu::TermBlock&, void*) = nullptr;
  void (*sum_on_cuda)(const cuda::ScatterJob&, const cuda::Segments&,
                      const cuda::Context&) = nullptr;
};

}  // namespace torchops
