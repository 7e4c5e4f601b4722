// Overrides of bincount and histc: each finds every element's bin, then scatters.
#include <cmath>
#include <limits>

#include "ops/patch/patch.h"
#include "ops/scatter/scatter.h"

namespace torchops::ops::patch {
namespace {

at::Tensor ones_for(const at::Tensor& index, at::ScalarType dtype) {
  return at::ones({}, index.options().dtype(dtype)).expand(index.sizes());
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
  const at::Tensor index = self.scalar_type() == at::kLong ? self : self.to(at::kInt);
  const at::Tensor terms = !weights.defined()                    ? ones_for(index, at::kLong)
                           : weights.scalar_type() == at::kFloat ? weights
                                                                 : weights.to(at::kDouble);
  return {index_scatter_onto_zeros(std::max(last_bin + 1, minlength), index, terms, {"bincount"})};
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

// Whether there is one bin for each integer from min to max. With w = max - min, PyTorch puts
// min + k in the bin floor(k (w + 1) / w), which is k for k < w, and max in the last.
bool has_unit_bins(const Call& call) {
  constexpr int64_t kLargest = 1 << 29;  // so that nothing below overflows int32
  const at::ScalarType dtype = call.tensor(0).scalar_type();
  if ((dtype != at::kInt && dtype != at::kLong) || !call[2].isInt() || !call[3].isInt()) {
    return false;
  }
  const int64_t low = call[2].toInt();
  const int64_t high = call[3].toInt();
  return -kLargest < low && low < high && high < kLargest && call[1].toInt() == high - low + 1;
}

// Each element's bin, or `bins` if it has none. This takes two or three launches; the general way
// takes a dozen.
at::Tensor find_unit_bins(const at::Tensor& values, int64_t bins, int64_t low) {
  const at::Tensor index = values.clamp(low - 1, low + bins);
  return (low == 0 ? index : index.sub_(low)).remainder_(bins + 1);
}

// The same for any bins.
at::Tensor find_bins(const Call& call, int64_t bins) {
  const at::Tensor& self = call.tensor(0);
  const bool integral = !self.is_floating_point();
  const at::ScalarType type = integral ? at::kLong : self.scalar_type();
  const auto [low, high] = histogram_range(call, type);

  // PyTorch's formula, step by step, so that a value on an edge falls in the same bin. The width
  // is on the device because CUDA would multiply by the reciprocal of a CPU scalar.
  const at::Tensor values = self.reshape(-1).to(type);
  const at::Tensor width = at::full({}, (high - low).item(), values.options());
  const at::Tensor scaled = (values - low).mul_(at::scalar_tensor(bins, type));
  const at::Tensor outside = values.ge(low).logical_and_(values.le(high)).logical_not_();
  return (integral ? scaled.div_(width, "trunc") : scaled.div_(width))
      .to(bins < std::numeric_limits<int32_t>::max() ? at::kInt : at::kLong)
      .clamp_(0, bins - 1)
      .masked_fill_(outside, bins);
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
  const at::Tensor index = has_unit_bins(call)
                               ? find_unit_bins(self.reshape(-1), bins, call[2].toInt())
                               : find_bins(call, bins);
  const at::Tensor counts =
      index_scatter_onto_zeros(bins + 1, index, ones_for(index, dtype), {"histc"}).resize_({bins});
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
