// Overrides of bincount and histc: each finds every element's bin, then scatters.
#include <cmath>
#include <limits>

#include "core/problem/histogram.h"
#include "core/problem/thresholds.h"
#include "ops/patch/patch.h"
#include "ops/runtime/allocation.h"
#include "ops/runtime/dtype.h"
#include "ops/runtime/for_each.h"
#include "ops/runtime/memory_limits.h"
#include "ops/scatter/passes.h"
#include "ops/scatter/strided.h"

namespace torchops::ops::patch {
namespace {

at::Tensor ones_for(const at::Tensor& index, at::ScalarType dtype) {
  return at::ones({}, index.options().dtype(dtype)).expand(index.sizes());
}

// Their int32 bins take half of a piece, and leave the rest to the counts and the scatter.
int64_t elements_per_count() { return max_piece_bytes() / 8; }

// int64 counts of the bins that bins_of(first, count) gives for each run of the elements.
template <typename BinsOf>
at::Tensor count_in_pieces(const char* op, const at::Tensor& elements, int64_t bins,
                           const BinsOf& bins_of) {
  const at::Tensor counts = at::zeros({bins}, elements.options().dtype(at::kLong));
  const int64_t step = elements_per_count();
  for (int64_t first = 0; first < elements.numel(); first += step) {
    const at::Tensor index = bins_of(first, std::min(step, elements.numel() - first));
    index_add_out(op, counts, 0, index, ones_for(index, at::kLong), 1, counts);
  }
  return counts;
}

// For an index of 8 or 16 bits that is too long to widen at once.
at::Tensor bincount_narrow(const at::Tensor& index, const at::Tensor& weights, int64_t bins) {
  if (!weights.defined()) {
    return count_in_pieces("bincount", index, bins, [&](int64_t first, int64_t count) {
      return index.narrow(0, first, count).to(at::kInt);
    });
  }
  const at::Tensor sums = at::zeros({bins}, weights.options());
  // So few slots take a single pass.
  const at::Tensor reached = sums.narrow(0, 0, std::min<int64_t>(bins, UINT16_MAX + 1));
  const MaybeStrided scatter = strided_scatter(reached, reached, 0, index, weights, {"bincount"});
  TORCH_INTERNAL_ASSERT(scatter);
  scatter_in_passes(*scatter, index.device());
  return sums;
}

// (self, weights?, minlength)
Results serve_bincount(const Call& call) {
  const at::Tensor& self = call.tensor(0);
  const at::Tensor weights = call.optional_tensor(1);
  const int64_t minlength = call[2].toInt();
  TORCH_CHECK_NOT_IMPLEMENTED(at::isIntegralType(self.scalar_type(), /*includeBool=*/false),
                              "\"bincount\" not implemented for '", self.scalar_type(), "'");
  TORCH_CHECK(minlength >= 0, "minlength should be >= 0");
  if (self.dim() == 1 && self.numel() == 0) {
    return {at::zeros({minlength}, self.options().dtype(at::kLong))};
  }
  constexpr const char* kBadInput = "bincount only supports 1-d non-negative integral inputs.";
  TORCH_CHECK(self.dim() == 1, kBadInput);
  TORCH_CHECK(!weights.defined() || weights.sizes() == self.sizes(),
              "weights should be 1-d and have the same length as input");
  check_same_device("bincount", {self, weights});

  const auto [lowest, highest] = at::aminmax(self);
  TORCH_CHECK(lowest.item<int64_t>() >= 0, kBadInput);
  const auto last_bin = highest.item<int64_t>();
  TORCH_CHECK(last_bin < std::numeric_limits<int64_t>::max(),
              "maximum value of input overflowed, it should be < ", last_bin, " but got ",
              last_bin);
  const int64_t bins = std::max(last_bin + 1, minlength);
  const at::Tensor terms =
      !weights.defined() || weights.scalar_type() == at::kFloat ? weights : weights.to(at::kDouble);
  if (self.element_size() < 4 && self.numel() > elements_per_count()) {
    return {bincount_narrow(self, terms, bins)};
  }
  const at::Tensor index = self.scalar_type() == at::kLong ? self : self.to(at::kInt);
  return {index_scatter_onto_zeros(
      bins, index, terms.defined() ? terms : ones_for(index, at::kLong), {"bincount"})};
}

// The outer edges of the bins, as CPU scalars of the type that positions are computed in.
std::pair<at::Tensor, at::Tensor> histogram_range(const Call& call, at::ScalarType type) {
  const at::Tensor& self = call.tensor(0);
  at::Tensor low = at::scalar_tensor(call[2].toScalar(), type);
  at::Tensor high = at::scalar_tensor(call[3].toScalar(), type);
  if (low.equal(high) && self.numel() > 0) {
    const auto [lowest, highest] = at::aminmax(self);
    low = lowest.to(at::kCPU, type);
    high = highest.to(at::kCPU, type);
  }
  if (low.equal(high) && low.isfinite().item<bool>()) {
    const at::Tensor centre = low;
    low = centre - 1;
    high = centre + 1;
    if (centre.is_floating_point()) {  // A large centre would absorb the 1.
      const at::Tensor infinity = at::full_like(centre, INFINITY);
      low = low.minimum(centre.nextafter(-infinity));
      high = high.maximum(centre.nextafter(infinity));
    }
  }
  const auto from = low.item<double>();
  const auto to = high.item<double>();
  const char* prefix = self.is_cpu() ? "torch.histc: " : "";
  TORCH_CHECK(std::isfinite(from) && std::isfinite(to), prefix, "range of [", from, ", ", to,
              "] is not finite");
  TORCH_CHECK(low.lt(high).item<bool>(), prefix, "max must be larger than min");
  return {low, high};
}

// Everything but the elements and bins of one piece. It points into `values`.
FindBins describe_bins(const Call& call, const at::Tensor& values) {
  FindBins find;
  find.dtype = dtype_of("histc", values.scalar_type());
  find.values = values.const_data_ptr();
  find.strides = strides_of(values);
  find.bins = call[1].toInt();
  if (values.is_floating_point()) {
    const auto [low, high] = histogram_range(call, values.scalar_type());
    find.low = low.item<double>();
    find.high = high.item<double>();
  } else if (call[2].isInt() && call[3].isInt() && call[2].toInt() < call[3].toInt()) {
    // A mixture of experts makes this call in every layer, and the range needs no tensors.
    find.integer_low = call[2].toInt();
    find.integer_high = call[3].toInt();
  } else {
    const auto [low, high] = histogram_range(call, at::kLong);
    find.integer_low = low.item<int64_t>();
    find.integer_high = high.item<int64_t>();
  }
  return find;
}

// The same elements in an order that is quick to read, with few enough dims for a Strides.
at::Tensor in_any_order(const at::Tensor& tensor) {
  if (tensor.is_contiguous()) return tensor.dim() <= 1 ? tensor : tensor.view(-1);
  if (tensor.is_non_overlapping_and_dense()) return tensor.as_strided({tensor.numel()}, {1});
  return tensor.dim() < Strides::kMaxRank ? tensor : tensor.reshape(-1);
}

void write_counts(const at::Tensor& out, const at::Tensor& counts) {
  if (out.scalar_type() != at::kBFloat16) {  // Any count that float32 rounds overflows float16.
    out.copy_(counts);
    return;
  }
  for_each(RoundCounts{counts.const_data_ptr<int64_t>(), static_cast<BFloat16*>(out.data_ptr())},
           out.numel(), thresholds::kElementwiseGrain, out.device());
}

at::Tensor count_bins(const Call& call) {
  const at::Tensor values = in_any_order(call.tensor(0));
  const at::ScalarType dtype = values.scalar_type();
  FindBins find = describe_bins(call, values);
  const auto bins_of = [&](int64_t first, int64_t count) {
    at::Tensor index = allocate_tensor({count}, at::kInt, values.device());
    find.first_value = first;
    find.out = index.mutable_data_ptr<int32_t>();
    for_each(find, count, thresholds::kElementwiseGrain, values.device());
    return index;
  };
  // One more bin takes the values that have none.
  if (values.numel() <= elements_per_count() && find.bins < std::numeric_limits<int32_t>::max()) {
    find.bin_count = find.bins;
    const at::Tensor index = bins_of(0, values.numel());
    return index_scatter_onto_zeros(find.bins + 1, index, ones_for(index, dtype), {"histc"})
        .resize_({find.bins});
  }
  at::Tensor out = allocate_tensor({find.bins}, dtype, values.device());
  const int64_t most_bins = elements_per_count() / 4;
  for (; find.first_bin < find.bins; find.first_bin += most_bins) {
    find.bin_count = std::min(most_bins, find.bins - find.first_bin);
    const at::Tensor counts = count_in_pieces("histc", values, find.bin_count + 1, bins_of);
    write_counts(out.narrow(0, find.first_bin, find.bin_count),
                 counts.narrow(0, 0, find.bin_count));
  }
  return out;
}

// (self, bins, min, max)
Results serve_histc(const Call& call) {
  const at::Tensor& self = call.tensor(0);
  const int64_t bins = call[1].toInt();
  const at::ScalarType dtype = self.scalar_type();
  const bool integral = at::isIntegralType(dtype, /*includeBool=*/false);
  TORCH_CHECK(bins > 0, "bins must be > 0, but got ", bins);
  TORCH_CHECK_NOT_IMPLEMENTED(self.is_floating_point() || (integral && self.is_cuda()),
                              "\"histc\" not implemented for '", dtype, "'");
  const at::Tensor counts = count_bins(call);
  // PyTorch casts to the type of out= on CUDA alone.
  return {self.is_cuda() && call.target() != nullptr ? counts.to(call.target()->scalar_type())
                                                     : counts};
}

std::vector<Override> count_overrides() {
  return {{"bincount", {"bincount"}, serve_bincount},
          {"histc", {"histc", "histc.out"}, serve_histc}};
}

const OverrideFamily kCountFamily(WhenStrict::Raise, count_overrides());

}  // namespace
}  // namespace torchops::ops::patch
