// The direct calls of the scatters, the reductions, randperm and Inductor's generated code. They
// share a file because PyTorch's Python headers are slow to compile.
#include "ops/runtime/direct_calls.h"

#include "ops/scatter/scatter.h"

namespace torchops::ops {
namespace {

void define_direct_calls(pybind11::module_& module) {
  using Input = const at::Tensor&;
  using OptionalInput = const std::optional<at::Tensor>&;
  define_direct_call<"scatter_add", at::Tensor, Input, int64_t, Input, Input>(module);
  define_direct_call<"det_scatter", at::Tensor, Input, int64_t, Input, Input, std::string_view,
                     bool>(module);
  define_direct_call<"_index_add", at::Tensor, Input, int64_t, Input, Input, const at::Scalar&>(
      module);
  define_direct_call<"_index_reduce", at::Tensor, Input, int64_t, Input, Input, std::string_view,
                     bool>(module);
  define_direct_call<"_index_put", at::Tensor, Input, const OptionalIndices&, Input, bool>(module);
  define_direct_call<"reduce_axis", at::Tensor, Input, at::IntArrayRef, std::string_view, bool,
                     std::optional<at::ScalarType>, const at::Scalar&>(module);
  define_direct_call<"argreduce", python::TwoTensors, Input, int64_t, std::string_view, bool>(
      module);
  define_direct_call<"cumsum", at::Tensor, Input, int64_t, std::optional<at::ScalarType>>(module);
  define_direct_call<"randperm", at::Tensor, c10::SymInt, const std::optional<at::Generator>&,
                     std::optional<at::ScalarType>, std::optional<at::Device>>(module);
  define_direct_call<"_gather_add", at::Tensor, OptionalInput, c10::SymInt, Input, bool, Input,
                     Input, bool, OptionalInput>(module);
  define_direct_call<"_scatter_onto_zeros", at::Tensor, c10::SymInt, Input, Input, std::string_view,
                     std::string_view, bool>(module);
  define_direct_call<"_served_reduction", at::Tensor, Input, at::IntArrayRef, std::string_view,
                     bool, std::optional<at::ScalarType>>(module);
}

const Bindings kDirectCallBindings(define_direct_calls);

}  // namespace
}  // namespace torchops::ops
