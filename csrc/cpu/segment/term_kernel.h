// Computes the terms of a TermSource into a buffer, from which the shared loops add them. Include
// it only to instantiate TermKernel.
#pragma once

#include "cpu/segment/terms.h"

namespace torchops::cpu {

// `size` terms of one update, from `column` on, within one span.
template <bool kIsDense, typename Source>
TORCHOPS_INLINE void compute_terms(const Source& source, const typename Source::Update& located,
                                   int64_t column, int64_t size, typename Source::Term* terms) {
  using Element = typename Source::Element;
  constexpr int kMatrices = kMatrixCount<Source>;
  const Element* rows[kMatrices];
  for (int m = 0; m < kMatrices; ++m) {
    rows[m] = source.matrices[m].template at<Element>(located.rows[m], column);
  }
  TORCHOPS_INDEPENDENT
  for (int64_t i = 0; i < size; ++i) {
    // Loaded and stored as bits, since a loop that copies structs does not vectorize.
    Element elements[kMatrices];
#pragma GCC unroll 8
    for (int m = 0; m < kMatrices; ++m) {
      const int64_t offset = kIsDense ? i : i * source.matrices[m].column_stride;
      elements[m] = from_bits<Element>(to_bits(rows[m][offset]));
    }
    const auto bits = to_bits(source.term(located, elements, column + i));
    memcpy(terms + i, &bits, sizeof(bits));
  }
}

// Takes copies, so that no store to `terms` can change them.
template <typename Source>
TORCHOPS_LANE_KERNEL void compute_block(const Source source, const TermBlock block,
                                        typename Source::Term* terms) {
  using Element = typename Source::Element;
  bool is_dense = true;
  for (const Rows& matrix : source.matrices) is_dense &= matrix.column_stride == 1;
  const auto [first_column, end_column] = block.columns;
  const int64_t first_span_end = (first_column / source.span + 1) * source.span;
  for (int64_t place = block.places.begin; place < block.places.end; ++place) {
    if (is_dense && place + kPrefetchRows < block.group_end) {
      const auto ahead =
          source.locate(block.key, block.update(place + kPrefetchRows), first_column);
      for (int m = 0; m < kMatrixCount<Source>; ++m) {
        prefetch_row(source.matrices[m].template at<Element>(ahead.rows[m], first_column),
                     block.columns.size() * int64_t{sizeof(Element)});
      }
    }
    for (int64_t column = first_column, end = first_span_end; column < end_column;
         column = end, end += source.span) {
      const auto located = source.locate(block.key, block.update(place), column);
      const int64_t size = lesser(end, end_column) - column;
      if (is_dense) {
        compute_terms<true>(source, located, column, size, terms);
      } else {
        compute_terms<false>(source, located, column, size, terms);
      }
      terms += size;
    }
  }
}

template <TermSource Source>
void TermKernel<Source>::stage(const void* source, const TermBlock& block, void* terms) {
  compute_block(*static_cast<const Source*>(source), block,
                static_cast<typename Source::Term*>(terms));
}

}  // namespace torchops::cpu
