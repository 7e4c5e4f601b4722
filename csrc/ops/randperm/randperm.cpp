// detops.randperm, and the internal operators behind torchops.Permutation.
#include "ops/randperm/randperm.h"

#include "cpu/permutation/permutation.h"
#include "cuda/permutation/permutation.h"
#include "ops/compat/generator_key.h"
#include "ops/runtime/allocation.h"
#include "ops/runtime/cuda_call.h"
#include "ops/runtime/dtype.h"
#include "ops/runtime/index_error.h"
#include "ops/runtime/routing.h"

namespace torchops::ops {
namespace {

// The largest n for which the type holds every integer below n.
int64_t largest_permutation_in(DType type) {
  if (is_floating(type)) {
    return visit_float(type,
                       []<typename T>(T) { return (int64_t{2} << Format<T>::kFractionBits) + 1; });
  }
  const int bits = 8 * size_of(type) - static_cast<int>(is_signed_integer(type));
  return bits > 62 ? kMaxPermutationSize : int64_t{1} << bits;
}

void check_permutation_device(const char* op, at::Device device) {
  TORCH_CHECK_NOT_IMPLEMENTED(device.is_cpu() || device.is_cuda() || device.is_meta(), op,
                              "(): not implemented for device ", device);
  apply_queued_seed(device);
}

void check_randperm(int64_t n, const std::optional<at::Generator>& generator, at::ScalarType type,
                    at::Device device) {
  TORCH_CHECK(n >= 0, "randperm(): n must be non-negative, got ", n);
  TORCH_CHECK_NOT_IMPLEMENTED(randperm_supports(type), "randperm(): not implemented for dtype ",
                              type);
  const int64_t largest = largest_permutation_in(dtype_of("randperm", type));
  TORCH_CHECK(n <= largest, "randperm(): n cannot be greater than ", largest, " for dtype ", type,
              ", got ", n);
  if (generator && generator->defined() && !device.is_meta()) {
    // As in PyTorch, a CUDA generator serves any CUDA device.
    TORCH_CHECK(generator->device().type() == device.type(), "randperm(): the generator is on ",
                generator->device(), " but the result is on ", device);
  }
  check_permutation_device("randperm", device);
}

void check_listed_positions(const PermutationProblem& problem) {
  for (int64_t i = 0; problem.positions != nullptr && i < problem.count; ++i) {
    if (problem.listed_position(i) < static_cast<uint64_t>(problem.size)) continue;
    raise_index_error(
        {"Permutation", FaultKind::Index, problem.positions[i], i, -problem.size, problem.size});
  }
}

// Fills the contiguous `out`. set_key(problem) runs only if the call is not just being explained.
template <typename SetKey>
void run_permutation(PermutationProblem problem, const at::Tensor& out, const SetKey& set_key) {
  if (out.is_meta()) return;
  const bool is_empty = out.numel() == 0;
  const PlanSummary plan =
      is_empty ? PlanSummary{"none", 0, 0}
               : PlanSummary{problem.is_shuffled() ? "fisher_yates" : "feistel", 1, 0};
  if (explain_only(plan)) return;
  problem.dtype = dtype_of("randperm", out.scalar_type());
  problem.out = out.mutable_data_ptr();
  if (out.is_cpu()) {
    check_listed_positions(problem);
    set_key(problem);
    if (!is_empty) cpu::permute(problem);
    return;
  }
  const CudaCall call(out.device());
  set_key(problem);
  if constexpr (kWithCuda) {
    if (!is_empty) cuda::permute(problem, call.context());
  }
  if (problem.positions != nullptr) call.finish();
}

void fill_randperm(const std::optional<at::Generator>& generator, const at::Tensor& out) {
  run_permutation({.size = out.numel()}, out,
                  [&](PermutationProblem& problem) { draw_key(generator, out.device(), problem); });
}

void fill_keyed(const PermutationProblem& problem, int64_t seed, int64_t stream,
                const at::Tensor& out) {
  TORCH_CHECK(problem.size >= 0 && problem.size <= kMaxPermutationSize,
              "Permutation(): n must be in [0, 2**62], got ", problem.size);
  check_permutation_device("Permutation", out.device());
  run_permutation(problem, out, [&](PermutationProblem& keyed) {
    keyed.key = {static_cast<uint64_t>(seed), static_cast<uint64_t>(stream)};
  });
}

// The quality tests weaken the network by asking for fewer rounds; 0 is the usual number.
int chosen_rounds(int64_t n, int64_t rounds) {
  TORCH_CHECK(rounds >= 0 && rounds <= kMaxFeistelRounds && rounds % 2 == 0,
              "Permutation(): rounds must be even and at most ", kMaxFeistelRounds);
  return rounds == 0 ? feistel_rounds(n) : static_cast<int>(rounds);
}

at::Tensor empty_values(at::IntArrayRef shape, at::Device device) {
  check_permutation_device("Permutation", device);
  return at::empty(shape, at::TensorOptions(device).dtype(at::kLong));
}

at::Tensor permutation_slice(int64_t n, int64_t seed, int64_t stream, bool inverse, int64_t start,
                             int64_t step, int64_t count, at::Device device) {
  const bool starts_inside = start >= 0 && start < n && step != 0;
  TORCH_CHECK_INDEX(
      count == 0 || (starts_inside && count - 1 <= (step > 0 ? n - 1 - start : -start) / step),
      "Permutation(): the slice leaves [0, ", n, ")");
  at::Tensor out = empty_values({count}, device);
  fill_keyed({.size = n, .inverse = inverse, .count = count, .start = start, .step = step}, seed,
             stream, out);
  return out;
}

at::Tensor permutation_at(const at::Tensor& positions, int64_t n, int64_t seed, int64_t stream,
                          bool inverse, int64_t rounds) {
  TORCH_CHECK_INDEX(positions.scalar_type() == at::kLong || positions.scalar_type() == at::kInt,
                    "Permutation(): positions must be int64 or int32, got ",
                    positions.scalar_type());
  const at::Tensor listed = positions.to(at::kLong).contiguous();
  at::Tensor out = empty_values(listed.sizes(), listed.device());
  fill_keyed({.size = n,
              .rounds = chosen_rounds(n, rounds),
              .inverse = inverse,
              .count = listed.numel(),
              .positions = listed.const_data_ptr<int64_t>()},
             seed, stream, out);
  return out;
}

// Whole permutations of consecutive streams, so that the quality tests can sample fast.
at::Tensor permutation_batch(int64_t n, int64_t seed, int64_t stream, int64_t batch, int64_t rounds,
                             at::Device device) {
  TORCH_CHECK(batch <= cuda::kMaxPermutationBatch, "_permutation_batch(): batch must be at most ",
              cuda::kMaxPermutationBatch);
  at::Tensor out = empty_values({batch, n}, device);
  fill_keyed({.size = n, .rounds = chosen_rounds(n, rounds), .batch = batch}, seed, stream, out);
  return out;
}

}  // namespace

bool randperm_supports(at::ScalarType type) {
  const std::optional<DType> found = find_dtype(type);
  return found && *found != DType::Bool && !is_complex(*found);
}

at::Tensor randperm(int64_t n, const std::optional<at::Generator>& generator,
                    std::optional<at::ScalarType> dtype, std::optional<at::Device> device) {
  const at::ScalarType type = dtype.value_or(at::kLong);
  const at::Device place = device.value_or(at::kCPU);
  check_randperm(n, generator, type, place);
  if (place.is_meta()) return at::empty({n}, at::TensorOptions(place).dtype(type));
  at::Tensor out = allocate_tensor({n}, type, place);
  fill_randperm(generator, out);
  return out;
}

at::Tensor& randperm_out(int64_t n, const std::optional<at::Generator>& generator,
                         at::Tensor& out) {
  check_randperm(n, generator, out.scalar_type(), out.device());
  out.resize_({n});
  if (!out.is_contiguous()) {
    at::assert_no_internal_overlap(out);
    return out.copy_(ops::randperm(n, generator, out.scalar_type(), out.device()));
  }
  fill_randperm(generator, out);
  return out;
}

TORCH_LIBRARY_FRAGMENT(detops, m) {
  m.def(
      "randperm(SymInt n, *, Generator? generator=None, ScalarType? dtype=None, "
      "Device? device=None) -> Tensor",
      {at::Tag::nondeterministic_seeded, at::Tag::pt2_compliant_tag});
  m.def(
      "_permutation_slice(SymInt n, int seed, int stream, bool inverse, SymInt start, "
      "SymInt step, SymInt count, Device device) -> Tensor");
  m.def(
      "_permutation_at(Tensor positions, SymInt n, int seed, int stream, bool inverse, int "
      "rounds=0) -> "
      "Tensor");
  m.def(
      "_permutation_batch(int n, int seed, int stream, int batch, int rounds, Device device) -> "
      "Tensor");
}

TORCH_LIBRARY_IMPL(detops, CompositeExplicitAutograd, m) {
  m.impl("randperm", TORCH_FN(ops::randperm));
  m.impl("_permutation_slice", TORCH_FN(permutation_slice));
  m.impl("_permutation_at", TORCH_FN(permutation_at));
  m.impl("_permutation_batch", TORCH_FN(permutation_batch));
}

}  // namespace torchops::ops
