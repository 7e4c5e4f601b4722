#include "ops/scatter/copy_limits.h"

#include "ops/runtime/memory_limits.h"
#include "ops/runtime/rearrange_thresholds.h"
#include "ops/scatter/by_address.h"
#include "ops/scatter/passes.h"
#include "ops/scatter/rescale.h"
#include "ops/scatter/strided.h"

namespace torchops::ops {
namespace {

// The weights of narrower rows would be much of a copy of them.
constexpr int64_t kMinWeightedWidth = 8;
// A long vector cannot be cut into pieces, so it is scaled in passes. On an H100 each takes about
// as long as two whole scatters. With more slots, every strategy's scratch outweighs stored terms.
constexpr int64_t kMaxPassesForAlpha = 3;

int64_t term_bytes(const ScatterOperands& call) {
  return call.index.numel() * call.src.element_size();
}

// What times_alpha() holds at once: the terms, a contiguous copy of a strided source, and for a
// complex alpha two products and the two parts of their sum.
int64_t scaling_bytes(const ScatterOperands& call) {
  if (call.extras.alpha->toComplexDouble().imag() != 0) return 4 * term_bytes(call);
  return (call.src.is_contiguous() ? 1 : 2) * term_bytes(call);
}

MaybeStrided describe_operands(const ScatterOperands& call) {
  if (call.extras.positions != nullptr) return std::nullopt;
  MaybeStrided scatter =
      strided_scatter(call.out, call.self, call.dim, call.index, call.src, call.options,
                      call.extras.alpha != nullptr ? *call.extras.alpha : at::Scalar(1));
  if (scatter) scatter->prior_fault = call.extras.prior_fault;
  return scatter;
}

// The index may be smaller than the target along the other dims too.
void keep_unreached_part(const ScatterOperands& call) {
  for (int64_t d = 0; d < call.index.dim() && !call.in_place; ++d) {
    if (d == call.dim || call.index.size(d) == call.self.size(d)) continue;
    call.out.copy_(call.self);
    return;
  }
}

bool copies_huge_target(const ScatterOperands& call, const Folding& folding) {
  return call.in_place && folding.copied_bytes() > 0 &&
         !folding.rows(call.out, Folding::Side::Table) &&
         dwarfs_updates(folding.reached_elements(), call.index.numel());
}

// Slices along any dim but the scatter dim share no slot. Cutting along one that the index varies
// over groups no update twice, and an outer one leaves the longest runs in memory.
std::optional<int64_t> dim_to_cut(const ScatterOperands& call) {
  std::optional<int64_t> best;
  const auto merit = [&](int64_t d) {
    return std::pair(call.index.stride(d) != 0, call.src.stride(d));
  };
  for (int64_t d = 0; d < call.index.dim(); ++d) {
    if (d != call.dim && call.index.size(d) > 1 && (!best || merit(d) > merit(*best))) best = d;
  }
  return best;
}

void scatter_in_pieces(const ScatterOperands& call, const StridedScatter& whole, int64_t cut,
                       int64_t copied_bytes) {
  const int64_t size = call.index.size(cut);
  const int64_t most = std::max<int64_t>(max_piece_bytes() / ceil_div(copied_bytes, size), 1);
  const int64_t step = ceil_div(size, ceil_div(size, most));
  // One piece writes before the next reads its indices.
  const at::Tensor flag = check_strided_indices(whole, call.out.device());
  ScatterExtras extras = call.extras;
  extras.prior_fault = fault_address(flag);
  keep_unreached_part(call);
  write_in_parts(ceil_div(size, step), [&](int64_t piece) {
    const auto part = [&](const at::Tensor& tensor) {
      return tensor.narrow(cut, piece * step, std::min(step, size - piece * step));
    };
    scatter_into(part(call.out), part(call.self), call.dim, part(call.index), part(call.src),
                 call.options, extras);
  });
}

void scatter_stored_terms(const ScatterOperands& call) {
  ScatterExtras extras = call.extras;
  const at::Tensor terms =
      times_alpha(call.options.op, call.src, *std::exchange(extras.alpha, nullptr));
  scatter_into(call.out, call.self, call.dim, call.index, terms, call.options, extras);
}

}  // namespace

bool dwarfs_updates(int64_t target_elements, int64_t update_elements) {
  return target_elements > thresholds::kRearrangeMaxTablePerUpdate * update_elements;
}

bool scales_by_weights(const ScatterOperands& call, const Folding& folding) {
  return call.extras.alpha != nullptr && call.extras.alpha->toComplexDouble().imag() == 0 &&
         (call.src.is_floating_point() || call.src.is_complex()) &&
         term_bytes(call) > max_piece_bytes() && folding.width() >= kMinWeightedWidth &&
         !copies_huge_target(call, folding);
}

bool try_scatter_with_small_copies(const ScatterOperands& call, const Folding& folding) {
  const bool stores_terms = call.extras.alpha != nullptr && !scales_by_weights(call, folding);
  const int64_t copied_bytes = folding.copied_bytes() + (stores_terms ? scaling_bytes(call) : 0);
  const bool by_address = !stores_terms && copies_huge_target(call, folding);
  if (by_address || copied_bytes > max_piece_bytes()) {
    if (const MaybeStrided whole = describe_operands(call)) {
      if (by_address) {
        scatter_by_address(*whole, call.out.device());
        return true;
      }
      if (const std::optional<int64_t> cut = dim_to_cut(call)) {
        scatter_in_pieces(call, *whole, *cut, copied_bytes);
        return true;
      }
      if (count_passes(*whole) <= kMaxPassesForAlpha) return try_scatter_in_passes(call);
    }
  }
  if (copied_bytes > 0) expect_scratch(copied_bytes, call.out.device());
  if (stores_terms) scatter_stored_terms(call);
  return stores_terms;
}

bool try_scatter_in_passes(const ScatterOperands& call) {
  const MaybeStrided whole = describe_operands(call);
  if (!whole) return false;
  keep_unreached_part(call);
  scatter_in_passes(*whole, call.out.device());
  return true;
}

}  // namespace torchops::ops
