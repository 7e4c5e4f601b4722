// Overrides of sum, nansum, mean, max, min, argmax and argmin, and of randperm.
#include "ops/reduce/reduce.h"
#include "ops/compat/structured_checks.h"
#include "ops/randperm/randperm.h"
#include "ops/reduce/shape.h"
#include "ops/runtime/allocation.h"
#include "ops/runtime/dtype.h"
#include "ops/runtime/memory_limits.h"

namespace torchops::ops::patch {
namespace {

// (self, dim?, keepdim, dtype?)
struct SumArguments {
  explicit SumArguments(const Call& call)
      : self(call.tensor(0)),
        dims(call[1].isNone() ? at::DimVector() : call[1].toDimVector()),
        keepdim(call[2].toBool()),
        dtype(call[3].toOptional<at::ScalarType>()) {}

  const at::Tensor& self;
  at::DimVector dims;
  bool keepdim;
  std::optional<at::ScalarType> dtype;
};

template <typename Meta, Reduction kReduction>
Results serve_sum(const Call& call) {
  const SumArguments given(call);
  const at::ScalarType dtype = check_as<Meta>(call, given.self, at::OptionalIntArrayRef(given.dims),
                                              given.keepdim, given.dtype);
  return {reduce_axis(given.self, given.dims, kReduction, given.keepdim, dtype, 1, call.out())};
}

Results serve_nansum(const Call& call) {
  SumArguments given(call);
  TORCH_CHECK(given.self.is_cuda() || !given.self.is_complex(),
              "nansum on CPU does not support complex inputs");
  if (!given.dtype && call.target() != nullptr) given.dtype = call.target()->scalar_type();
  return {reduce_axis(given.self, given.dims, Reduction::Nansum, given.keepdim, given.dtype, 1,
                      call.out())};
}

template <typename Meta, Reduction kReduction>
Results serve_extreme(const Call& call) {
  const int64_t dim = call[1].toInt();
  const bool keepdim = call[2].toBool();
  check_as<Meta>(call, call.tensor(0), dim, keepdim);
  auto [values, indices] =
      argreduce(call.tensor(0), dim, kReduction, keepdim, call.out(0), call.out(1));
  return {std::move(values), std::move(indices)};
}

bool has_large_values(const at::Tensor& self, int64_t dim) {
  return self.numel() * self.element_size() > max_piece_bytes() * self.size(dim);
}

// The kernels also write the extremes, for which PyTorch needs no room, so a large call is halved.
// `positions` is contiguous, and has `dim` as 1.
void find_positions(const at::Tensor& self, int64_t dim, Reduction reduction,
                    const at::Tensor& positions) {
  if (!has_large_values(self, dim)) {
    argreduce(self, dim, reduction, /*keepdim=*/true, {}, positions);
    return;
  }
  int64_t cut = 0;
  while (positions.size(cut) == 1) ++cut;
  const auto parts = self.chunk(2, cut);
  const auto results = positions.chunk(2, cut);
  for (size_t i = 0; i < parts.size(); ++i) find_positions(parts[i], dim, reduction, results[i]);
}

template <typename Meta, Reduction kReduction>
Results serve_position(const Call& call) {
  const at::Tensor& self = call.tensor(0);
  const std::optional<int64_t> dim = call[1].toOptional<int64_t>();
  const bool keepdim = call[2].toBool();
  check_as<Meta>(call, self, dim, keepdim);
  if (dim && self.dim() > 1 && has_large_values(self, *dim)) {
    at::Tensor positions =
        allocate_result(reduced_sizes(self.sizes(), reduced_dims(*dim, self.dim()), keepdim),
                        at::kLong, self, call.out());
    find_positions(self, *dim, kReduction, keepdim ? positions : positions.unsqueeze(*dim));
    return {std::move(positions)};
  }
  if (dim) return {std::get<1>(argreduce(self, *dim, kReduction, keepdim, {}, call.out()))};
  at::Tensor position = std::get<1>(argreduce(self.reshape(-1), 0, kReduction, false));
  return {keepdim ? position.resize_(at::DimVector(self.dim(), 1)) : position};
}

const char* objection_to_sum(const Call& call) {
  const at::ScalarType dtype = call[3].toOptional<at::ScalarType>().value_or(
      (call.target() != nullptr ? *call.target() : call.tensor(0)).scalar_type());
  return find_dtype(dtype) ? nullptr : c10::toString(dtype);
}

std::vector<Override> reduce_overrides() {
  using namespace at::meta;
  using enum Reduction;
  // Without a dim, sum and mean are composed from these; max and min have no order to depend on.
  return {
      {"sum",
       {"sum.dim_IntList", "sum.IntList_out"},
       serve_sum<structured_sum_dim_IntList, Sum>,
       objection_to_sum},
      {"mean", {"mean.dim", "mean.out"}, serve_sum<structured_mean_dim, Mean>, objection_to_sum},
      {"nansum", {"nansum", "nansum.out"}, serve_nansum, objection_to_sum},
      {"max", {"max.dim", "max.dim_max"}, serve_extreme<structured_max_dim, ArgMax>},
      {"min", {"min.dim", "min.dim_min"}, serve_extreme<structured_min_dim, ArgMin>},
      {"argmax", {"argmax", "argmax.out"}, serve_position<structured_argmax, ArgMax>},
      {"argmin", {"argmin", "argmin.out"}, serve_position<structured_argmin, ArgMin>},
  };
}

// Every other form is composed from this one: (n, generator?, out).
Override randperm_override() {
  return {.name = "randperm",
          .overloads = {"randperm.generator_out"},
          .serve = [](const Call& call) -> Results {
            at::Tensor out = call.out();
            return {randperm_out(call[0].toInt(), call[1].toOptional<at::Generator>(), out)};
          },
          .objection = [](const Call& call) -> const char* {
            const at::ScalarType dtype = call.target()->scalar_type();
            return randperm_supports(dtype) ? nullptr : c10::toString(dtype);
          },
          .needs_randperm_option = true};
}

const OverrideFamily kReduceFamily(WhenStrict::Raise, reduce_overrides());
const OverrideFamily kRandpermFamily(WhenStrict::Raise, {randperm_override()});

}  // namespace
}  // namespace torchops::ops::patch
