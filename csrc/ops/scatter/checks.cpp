#include "ops/scatter/checks.h"

#include <array>
#include <mutex>
#include <set>

#include "ops/runtime/allocation.h"
#include "ops/runtime/dtype.h"

namespace torchops::ops {
namespace {

// In the order of ScatterReduce.
constexpr std::array<std::string_view, 6> kScatterReduceNames = {"sum",  "mean", "prod",
                                                                 "amax", "amin", "set"};

// The addresses of a tensor's first byte and of the byte after its last, unless it is empty.
std::pair<uintptr_t, uintptr_t> memory_span(const at::Tensor& tensor) {
  int64_t last = 0;
  for (int64_t d = 0; d < tensor.dim(); ++d) last += (tensor.size(d) - 1) * tensor.stride(d);
  const auto begin = reinterpret_cast<uintptr_t>(tensor.const_data_ptr());
  return {begin, begin + static_cast<uintptr_t>((last + 1) * tensor.element_size())};
}

}  // namespace

ScatterReduce parse_scatter_reduce(const char* op, std::string_view name) {
  const auto* found = std::ranges::find(kScatterReduceNames, name);
  TORCH_CHECK(found != kScatterReduceNames.end(), op,
              "(): reduce must be one of sum, mean, prod, amax, amin or set, but got \"", name,
              "\"");
  return static_cast<ScatterReduce>(found - kScatterReduceNames.begin());
}

const char* name_of(ScatterReduce reduce) {
  return kScatterReduceNames.at(static_cast<size_t>(reduce)).data();
}

const char* static_name(std::string_view name) {
  static std::mutex mutex;
  // Never destroyed: a fault that is reported at exit may still name one.
  static auto& names = *new std::set<std::string, std::less<>>();
  const std::scoped_lock lock(mutex);
  const auto found = names.find(name);
  return (found != names.end() ? found : names.emplace(name).first)->c_str();
}

int64_t wrap_scatter_dim(const char* op, int64_t dim, const at::Tensor& self) {
  const int64_t rank = scatter_rank(self);
  TORCH_CHECK_INDEX(dim >= -rank && dim < rank, op, "(): dim ", dim, " is out of range [", -rank,
                    ", ", rank, ")");
  return dim < 0 ? dim + rank : dim;
}

void check_index_dtype(const char* op, const at::Tensor& index) {
  TORCH_CHECK(index.scalar_type() == at::kLong || index.scalar_type() == at::kInt, op,
              "(): index must be int32 or int64, but got ", index.scalar_type());
}

void check_same_device(const char* op, const at::Tensor& self, const char* name,
                       const at::Tensor& other) {
  TORCH_CHECK(other.device() == self.device(), op, "(): ", name, " is on ", other.device(),
              " but self is on ", self.device(), "; all tensors must be on the same device");
}

void check_updates(const ScatterOptions& options, const at::Tensor& self, const char* name,
                   const at::Tensor& updates) {
  const char* op = options.op;
  TORCH_CHECK(updates.scalar_type() == self.scalar_type(), op, "(): ", name, " has dtype ",
              updates.scalar_type(), " but self has dtype ", self.scalar_type());
  check_same_device(op, self, name, updates);
  using enum ScatterReduce;
  const ScatterReduce reduce = options.reduce;
  const bool compares = reduce == Amax || reduce == Amin || reduce == ArgMax || reduce == ArgMin;
  TORCH_CHECK_NOT_IMPLEMENTED(!(is_complex(dtype_of(op, self.scalar_type())) && compares), op,
                              "(): complex numbers have no maximum or minimum, but self has dtype ",
                              self.scalar_type());
}

void check_index_fits(const char* op, const at::Tensor& index, const char* name,
                      const at::Tensor& tensor, std::optional<int64_t> free_dim) {
  TORCH_CHECK(scatter_rank(index) == scatter_rank(tensor), op, "(): index has ", index.dim(),
              " dims but ", name, " has ", tensor.dim());
  for (int64_t d = 0; d < scatter_rank(index); ++d) {
    if (d == free_dim) continue;
    TORCH_SYM_CHECK(scatter_size(index, d).sym_le(scatter_size(tensor, d)), op,
                    "(): index of shape ", index.sym_sizes(), " is larger than ", name,
                    " of shape ", tensor.sym_sizes(), " along dim ", d);
  }
}

int64_t check_scatter(const at::Tensor& self, int64_t dim, const at::Tensor& index,
                      const at::Tensor& src, const ScatterOptions& options) {
  const char* op = options.op;
  dim = wrap_scatter_dim(op, dim, self);
  check_updates(options, self, "src", src);
  check_same_device(op, self, "index", index);
  // PyTorch accepts an empty index of any shape and dtype.
  if (is_known_empty(index)) return dim;
  check_index_dtype(op, index);
  check_index_fits(op, index, "self", self, dim);
  check_index_fits(op, index, "src", src, std::nullopt);
  return dim;
}

bool may_overlap_itself(const at::Tensor& tensor) {
  if (tensor.layout() != at::kStrided ||
      at::has_internal_overlap(tensor) != at::MemOverlap::TooHard || tensor.numel() == 0) {
    return false;
  }
  c10::SmallVector<std::pair<int64_t, int64_t>, 8> dims;
  for (int64_t d = 0; d < tensor.dim(); ++d) {
    if (tensor.size(d) > 1) dims.emplace_back(tensor.stride(d), tensor.size(d));
  }
  std::ranges::sort(dims);
  int64_t last = 0;  // the furthest offset that the dims of smaller stride reach
  for (const auto& [stride, size] : dims) {
    if (stride <= last) return true;
    last += (size - 1) * stride;
  }
  return false;
}

at::Tensor output_for(const char* op, const at::Tensor& self, const at::Tensor& out,
                      std::initializer_list<std::reference_wrapper<const at::Tensor>> inputs) {
  if (!out.defined()) return allocate_tensor(self.sizes(), self.scalar_type(), self.device());
  if (!out.is_same(self)) {
    check_updates({.op = op}, self, "out", out);
    TORCH_CHECK(out.sizes() == self.sizes(), op, "(): out has shape ", out.sizes(),
                " but self has shape ", self.sizes());
    at::assert_no_partial_overlap(out, self);
  }
  at::assert_no_internal_overlap(out);
  TORCH_CHECK(!may_overlap_itself(out), op, "(): elements of the written-to tensor, with shape ",
              out.sizes(), " and strides ", out.strides(),
              ", may share a memory location; clone() it first");
  for (const at::Tensor& input : inputs) at::assert_no_overlap(out, input);
  return out;
}

at::Tensor stored_part(const at::Tensor& tensor) {
  at::DimVector stored(tensor.sizes());
  for (int64_t d = 0; d < tensor.dim(); ++d) {
    if (tensor.stride(d) == 0) stored[d] = 1;
  }
  return tensor.as_strided(stored, tensor.strides());
}

c10::MaybeOwned<at::Tensor> apart_from(const at::Tensor& out, const at::Tensor& input) {
  const auto [out_begin, out_end] = memory_span(out);
  const auto [begin, end] = memory_span(input);
  if (input.numel() == 0 || end <= out_begin || out_end <= begin) {
    return c10::MaybeOwned<at::Tensor>::borrowed(input);
  }
  return c10::MaybeOwned<at::Tensor>::owned(stored_part(input).clone().expand(input.sizes()));
}

}  // namespace torchops::ops
