// The internal operators under torchops.ExactSum and torchops.distributed. An array of sums is a
// contiguous int64 tensor (planes, sums), with uint8 (3, sums) for its special terms. Terms
// and their index are (outer, length, inner).
#include "cpu/exact_sum/arrays.h"

#include <c10/util/safe_numerics.h>

#include "cuda/exact_sum/arrays.h"
#include "ops/runtime/cuda_call.h"
#include "ops/runtime/dtype.h"
#include "ops/runtime/index_error.h"
#include "ops/runtime/routing.h"

namespace torchops::ops {
namespace {

using OptionalPlanes = std::optional<at::Tensor>;

void check_planes(const at::Tensor& planes, at::ScalarType type, int64_t sums, at::Device device) {
  TORCH_CHECK(planes.dim() == 2 && planes.size(1) == sums && planes.is_contiguous() &&
                  planes.scalar_type() == type && planes.device() == device,
              "ExactSum: expected contiguous ", type, " planes of ", sums, " sums on ", device);
}

FixedPoint fixed_point_of(const at::Tensor& digits, int64_t low_bit, int64_t digit_bits,
                          int64_t sums, at::Device device) {
  check_planes(digits, at::kLong, sums, device);
  TORCH_CHECK(digit_bits >= kDigitBits && digit_bits < 64, "ExactSum: bad digit width");
  constexpr int64_t kBeyondAnySum = 1 << 16;
  TORCH_CHECK(low_bit >= 0 && low_bit < kBeyondAnySum && digits.size(0) < kBeyondAnySum,
              "ExactSum: no sum has ", digits.size(0), " planes from bit ", low_bit);
  return {digits.mutable_data_ptr<int64_t>(), sums, static_cast<int>(digits.size(0)),
          static_cast<int>(low_bit), static_cast<int>(digit_bits)};
}

SpecialPlanes special_planes_of(const OptionalPlanes& specials, int64_t sums, at::Device device) {
  if (!specials) return {nullptr, sums};
  check_planes(*specials, at::kByte, sums, device);
  TORCH_CHECK(specials->size(0) == SpecialPlanes::kPlanes, "ExactSum: bad special planes");
  return {specials->mutable_data_ptr<uint8_t>(), sums};
}

DepositTerms terms_of(const at::Tensor& src, const std::optional<at::Tensor>& index,
                      int64_t slots) {
  TORCH_CHECK(src.dim() == 3 &&
                  (!index || (index->sizes() == src.sizes() && index->device() == src.device())),
              "ExactSum: expected 3-D terms, and an index of their shape and device");
  TORCH_CHECK(src.is_floating_point(), "ExactSum: expected floating-point terms, got ",
              src.scalar_type());
  int64_t sums = 0;
  TORCH_CHECK((index ? slots >= 0 : slots == 1) &&
                  !c10::mul_overflows(src.size(0) * src.size(2), slots, &sums),
              "ExactSum: the terms cannot go to ", slots, " slots");
  ScatterIndex folded{.values = {},
                      .outer = src.size(0),
                      .length = src.size(1),
                      .inner = src.size(2),
                      .slots = slots};
  if (index) {
    const bool wide = index->scalar_type() == at::kLong;
    TORCH_CHECK(wide || index->scalar_type() == at::kInt,
                "scatter_add(): index must be int64 or int32, got ", index->scalar_type());
    folded.values = {index->const_data_ptr(), wide};
    folded.outer_stride = index->stride(0);
    folded.length_stride = index->stride(1);
    folded.inner_stride = index->stride(2);
  }
  return {dtype_of("ExactSum", src.scalar_type()),
          src.const_data_ptr(),
          {src.stride(0), src.stride(1), src.stride(2)},
          folded};
}

TermSurvey run_survey(const DepositTerms& terms, at::Device device) {
  if (terms.index.updates() == 0) return {};
  if (device.is_cpu()) return cpu::survey(terms);
  const CudaCall call(device);
  const at::Tensor result =
      at::zeros({sizeof(TermSurvey)}, at::TensorOptions(device).dtype(at::kByte));
  if constexpr (kWithCuda) {
    cuda::survey(terms, static_cast<TermSurvey*>(result.mutable_data_ptr()), call.context());
  }
  return *static_cast<const TermSurvey*>(result.cpu().const_data_ptr());
}

// The finite terms are multiples of 2^low_bit below 2^high_bit, and touch limbs below end_limb;
// all three are 0 if every one is zero. Waits for the device, and raises a bad index.
std::tuple<int64_t, int64_t, int64_t, bool> survey_terms(const at::Tensor& src,
                                                         const std::optional<at::Tensor>& index,
                                                         int64_t slots) {
  const DepositTerms terms = terms_of(src, index, slots);
  const TermSurvey seen = run_survey(terms, src.device());
  if (seen.not_first_bad != 0) {
    const auto number = static_cast<int64_t>(~seen.not_first_bad);
    const auto [o, i, k] = terms.place_of(number);
    const int64_t value = index.value()[o][i][k].item<int64_t>();
    const int64_t position = terms.index.inner_stride == 0 ? number / terms.index.inner : number;
    raise_index_error({"scatter_add", FaultKind::Index, value, position, 0, slots});
  }
  const bool has_specials = seen.has_specials != 0;
  if (seen.greatest == 0) return {0, 0, 0, has_specials};
  return visit_float(terms.dtype, [&]<typename T>(T) {
    const int lowest = ScaledInteger::of(from_bits<T>(~seen.not_least)).position;
    const int highest = ScaledInteger::of(from_bits<T>(seen.greatest)).position;
    return std::tuple<int64_t, int64_t, int64_t, bool>(
        lowest, highest + Format<T>::kFractionBits + 1,
        highest / kDigitBits + DepositProblem::kTermLimbs<T>, has_specials);
  });
}

// The caller has made room for what _survey_terms found. A term without room is a bad index.
void deposit_terms(const at::Tensor& digits, const OptionalPlanes& specials, int64_t low_bit,
                   const at::Tensor& src, const std::optional<at::Tensor>& index, int64_t slots) {
  const DepositTerms terms = terms_of(src, index, slots);
  const int64_t sums = terms.index.keys();
  const DepositProblem problem{"_deposit_terms", terms,
                               fixed_point_of(digits, low_bit, kDigitBits, sums, src.device()),
                               special_planes_of(specials, sums, src.device())};
  TORCH_CHECK(low_bit % kDigitBits == 0, "ExactSum: limbs cannot start at bit ", low_bit);
  if (terms.index.updates() == 0) return;
  TORCH_CHECK_INDEX(slots > 0, "_deposit_terms(): no index is valid for a size of 0");
  if (src.is_cpu()) {
    const DepositPlan plan = plan_deposit(problem, INT64_MAX, forced_strategy());
    if (explain_only(plan.summary)) return;
    if (const auto fault = cpu::deposit(problem, plan)) raise_index_error(*fault);
    return;
  }
  const CudaCall call(src.device());
  const DepositPlan plan = plan_deposit(
      problem, cuda::max_deposit_table_bytes(call.context().limits), forced_strategy());
  if constexpr (kWithCuda) {
    if (!explain_only(plan.summary)) cuda::deposit(problem, plan, call.context());
  }
  call.finish();
}

template <typename Job>
void run_for_each_sum(const Job& job, const at::Tensor& digits) {
  if (digits.size(1) == 0) return;
  if (digits.is_cpu()) return cpu::for_each_sum(job);
  const CudaCall call(digits.device());
  if constexpr (kWithCuda) cuda::for_each_sum(job, call.context());
}

at::Tensor repack_sums(const at::Tensor& digits, int64_t low_bit, int64_t digit_bits,
                       int64_t new_planes, int64_t new_low_bit, int64_t new_digit_bits) {
  const int64_t sums = digits.size(-1);
  at::Tensor out = at::empty({new_planes, sums}, digits.options());
  run_for_each_sum(Repack{fixed_point_of(digits, low_bit, digit_bits, sums, digits.device()),
                          fixed_point_of(out, new_low_bit, new_digit_bits, sums, digits.device())},
                   digits);
  return out;
}

// The planes span what _survey_terms found, and `specials` is there, cleared, if it found any.
at::Tensor spread_terms(const at::Tensor& src, const OptionalPlanes& specials, int64_t planes,
                        int64_t low_bit, int64_t digit_bits) {
  const at::Tensor terms = src.contiguous();
  const int64_t sums = terms.numel();
  const auto [lowest, highest, end_limb, has_specials] =
      survey_terms(terms.view({1, sums, 1}), std::nullopt, 1);
  TORCH_CHECK(specials || !has_specials, "ExactSum: terms that are not finite need special planes");
  at::Tensor out = at::empty({planes, sums}, terms.options().dtype(at::kLong));
  const FixedPoint to = fixed_point_of(out, low_bit, digit_bits, sums, terms.device());
  TORCH_CHECK(highest == 0 || (low_bit <= lowest && highest <= to.position(to.planes)),
              "ExactSum: the terms have bits ", lowest, " to ", highest, ", but the planes hold ",
              low_bit, " to ", to.position(to.planes));
  run_for_each_sum(Spread{dtype_of("ExactSum", terms.scalar_type()), terms.const_data_ptr(), to,
                          special_planes_of(specials, sums, terms.device())},
                   out);
  return out;
}

at::Tensor round_sums(const at::Tensor& digits, const OptionalPlanes& specials, int64_t low_bit,
                      int64_t digit_bits, at::ScalarType type, int64_t divisor,
                      const std::optional<at::Tensor>& onto) {
  TORCH_CHECK(at::isFloatingType(type), "ExactSum: cannot round to ", type);
  TORCH_CHECK(divisor >= 0, "ExactSum: cannot divide by ", divisor);
  const int64_t sums = digits.size(-1);
  at::Tensor out = at::empty({sums}, digits.options().dtype(type));
  const at::Tensor self = onto ? onto->contiguous() : at::Tensor();
  TORCH_CHECK(!onto || (divisor == 1 && self.numel() == sums && self.scalar_type() == type &&
                        self.device() == out.device()),
              "ExactSum: the sums do not match the tensor that they are added to");
  run_for_each_sum(Round{dtype_of("ExactSum", type),
                         fixed_point_of(digits, low_bit, digit_bits, sums, digits.device()),
                         special_planes_of(specials, sums, digits.device()),
                         onto ? self.const_data_ptr() : nullptr, divisor, out.mutable_data_ptr()},
                   digits);
  return out;
}

void register_fixed_point(torch::Library& m) {
  m.impl("_survey_terms", TORCH_FN(survey_terms));
  m.impl("_deposit_terms", TORCH_FN(deposit_terms));
  m.impl("_repack_sums", TORCH_FN(repack_sums));
  m.impl("_spread_terms", TORCH_FN(spread_terms));
  m.impl("_round_sums", TORCH_FN(round_sums));
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(detops, m) {
  m.def("_survey_terms(Tensor src, Tensor? index, int slots) -> (int, int, int, bool)");
  m.def(
      "_deposit_terms(Tensor(a!) digits, Tensor(b!)? specials, int low_bit, Tensor src, "
      "Tensor? index, int slots) -> ()");
  m.def(
      "_repack_sums(Tensor digits, int low_bit, int digit_bits, int new_planes, int new_low_bit, "
      "int new_digit_bits) -> Tensor");
  m.def(
      "_spread_terms(Tensor src, Tensor(a!)? specials, int planes, int low_bit, int digit_bits) "
      "-> Tensor");
  m.def(
      "_round_sums(Tensor digits, Tensor? specials, int low_bit, int digit_bits, "
      "ScalarType dtype, int divisor, Tensor? onto) -> Tensor");
}

TORCH_LIBRARY_IMPL(detops, CPU, m) { register_fixed_point(m); }
TORCH_LIBRARY_IMPL(detops, CUDA, m) { register_fixed_point(m); }

}  // namespace torchops::ops
