// detops::_take, the transpose of scatter_add. ATen's gather would do, but a bad index in it kills
// the CUDA context, and its gradient is not an exact sum.
#include "ops/compat/autograd.h"
#include "ops/compat/vmap.h"
#include "ops/scatter/checks.h"
#include "ops/scatter/from_tensors.h"

namespace torchops::ops {
namespace {

const auto& take_operator() {
  static const auto op =
      find_operator<at::Tensor(const at::Tensor&, int64_t, const at::Tensor&, std::string_view)>(
          "detops::_take");
  return op;
}

int64_t check_take(const char* op, const at::Tensor& table, int64_t dim, const at::Tensor& index) {
  dim = wrap_scatter_dim(op, dim, table);
  check_same_device(op, table, "index", index);
  if (is_known_empty(index)) return dim;
  check_index_dtype(op, index);
  check_index_fits(op, index, "the input", table, dim);
  return dim;
}

at::Tensor take_kernel(const at::Tensor& table, int64_t dim, const at::Tensor& index,
                       std::string_view name) {
  const char* op = static_name(name);
  return take_from(op, table, check_take(op, table, dim, index), index);
}

at::Tensor take_meta(const at::Tensor& table, int64_t dim, const at::Tensor& index,
                     std::string_view name) {
  check_take(static_name(name), table, dim, index);
  return at::empty_symint(index.sym_sizes(), table.options());
}

std::vector<at::Tensor> take_backward(const at::Tensor& grad, const Saved& saved) {
  const at::Tensor zeros = at::zeros({}, grad.options()).expand_symint(saved.sizes(1));
  return {scatter(zeros, saved.constant(0), saved.tensors[0], grad, {.op = "gather_backward"})};
}

at::Tensor take_autograd(c10::DispatchKeySet keys, const at::Tensor& table, int64_t dim,
                         const at::Tensor& index, std::string_view name) {
  History history("DetGatherBackward", take_backward, table);
  at::Tensor result = below_autograd(take_operator(), keys, table, dim, index, name);
  if (history) {
    history.attach(result);
    history.save(index);
    history.save_numbers({dim});
    history.save_numbers(table.sym_sizes());
  }
  if (has_tangent(table))
    set_tangent(result, take_operator().call(tangent(table), dim, index, name));
  return result;
}

at::Tensor take_batched(const at::Tensor& table, int64_t dim, const at::Tensor& index,
                        std::string_view name) {
  const VmapLevel level;
  if (!level.any_batched(table, index)) return take_operator().call(table, dim, index, name);
  const at::Tensor taken =
      take_operator().call(level.unwrap_with_a_dim(table), at::maybe_wrap_dim(dim, table.dim()) + 1,
                           level.unwrap_with_a_dim(index), name);
  return level.wrap(index.dim() == 0 ? taken.squeeze(1) : taken);
}

}  // namespace

at::Tensor take(const char* op, const at::Tensor& table, int64_t dim, const at::Tensor& index) {
  return take_operator().call(table, dim, index, op);
}

TORCH_LIBRARY_FRAGMENT(detops, m) {
  m.def("_take(Tensor table, int dim, Tensor index, str op) -> Tensor",
        {at::Tag::pt2_compliant_tag});
  m.impl("_take", c10::DispatchKey::CPU, TORCH_FN(take_kernel));
  m.impl("_take", c10::DispatchKey::CUDA, TORCH_FN(take_kernel));
  m.impl("_take", c10::DispatchKey::Meta, TORCH_FN(take_meta));
  m.impl("_take", c10::DispatchKey::Autograd, TORCH_FN(take_autograd));
  m.impl("_take", c10::DispatchKey::FuncTorchBatched, TORCH_FN(take_batched));
}

}  // namespace torchops::ops
