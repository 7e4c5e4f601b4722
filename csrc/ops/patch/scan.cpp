// The override of cumsum.
#include "ops/compat/structured_checks.h"
#include "ops/runtime/dtype.h"
#include "ops/scan/cumsum.h"

namespace torchops::ops::patch {
namespace {

// (self, dim, dtype?)
Results serve_cumsum(const Call& call) {
  const at::Tensor& self = call.tensor(0);
  const int64_t dim = call[1].toInt();
  const at::ScalarType dtype =
      check_as<at::meta::structured_cumsum>(call, self, dim, call[2].toOptional<at::ScalarType>());
  return {running_sums(self, dim, dtype, call.out())};
}

const char* objection_to_cumsum(const Call& call) {
  const auto dtype = call[2].toOptional<at::ScalarType>();
  if (!dtype && call.target() == nullptr) return nullptr;
  const at::ScalarType type = dtype ? *dtype : call.target()->scalar_type();
  return find_dtype(type) && type != at::kBool ? nullptr : c10::toString(type);
}

const OverrideFamily kScanFamily(
    WhenStrict::PassOn,
    {{"cumsum", {"cumsum", "cumsum_", "cumsum.out"}, serve_cumsum, objection_to_cumsum}});

}  // namespace
}  // namespace torchops::ops::patch
