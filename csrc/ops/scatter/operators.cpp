// Registers scatter_add, det_scatter and _scatter, each with an in-place twin. They differ only in
// the arguments that follow `src`, so one template serves them all.
#include "ops/compat/autograd.h"
#include "ops/compat/functionalize.h"
#include "ops/compat/vmap.h"
#include "ops/scatter/checks.h"
#include "ops/scatter/derivatives.h"

namespace torchops::ops {
namespace {

struct ScatterAddForm {
  static constexpr const char* kName = "scatter_add";
  static constexpr const char* kInPlaceName = "scatter_add_";
  static constexpr const char* kMoreArguments = "";

  static ScatterOptions options(const char* op) { return {.op = op}; }
};

struct DetScatterForm {
  static constexpr const char* kName = "det_scatter";
  static constexpr const char* kInPlaceName = "det_scatter_";
  static constexpr const char* kMoreArguments = ", str reduce=\"sum\", *, bool include_self=True";

  static ScatterOptions options(const char* op, std::string_view reduce, bool include_self) {
    return {op, parse_scatter_reduce(op, reduce), include_self};
  }
};

// det_scatter on behalf of another function, whose name its errors carry.
struct NamedScatterForm {
  static constexpr const char* kName = "_scatter";
  static constexpr const char* kInPlaceName = "_scatter_";
  static constexpr const char* kMoreArguments = ", str reduce, bool include_self, str op";

  static ScatterOptions options(const char* /*op*/, std::string_view reduce, bool include_self,
                                std::string_view caller) {
    return DetScatterForm::options(static_name(caller), reduce, include_self);
  }
};

template <typename Form, typename... More>
class ScatterOperator {
  using Tensor = at::Tensor;

 public:
  static void define(torch::Library& m) {
    using Key = c10::DispatchKey;
    const std::string arguments =
        c10::str("int dim, Tensor index, Tensor src", Form::kMoreArguments);
    m.def(c10::str(Form::kName, "(Tensor self, ", arguments, ") -> Tensor").c_str(),
          {at::Tag::pt2_compliant_tag});
    for (const Key key : {Key::CPU, Key::CUDA}) m.impl(Form::kName, key, TORCH_FN(kernel));
    m.impl(Form::kName, Key::Meta, TORCH_FN(meta));
    m.impl(Form::kName, Key::Autograd, TORCH_FN(autograd));
    m.impl(Form::kName, Key::FuncTorchBatched, TORCH_FN(batched));

    const char* name = Form::kInPlaceName;
    m.def(c10::str(name, "(Tensor(a!) self, ", arguments, ") -> Tensor(a!)").c_str(),
          {at::Tag::pt2_compliant_tag});
    for (const Key key : {Key::CPU, Key::CUDA}) m.impl(name, key, TORCH_FN(in_place_kernel));
    m.impl(name, Key::Meta, TORCH_FN(in_place_meta));
    m.impl(name, Key::Autograd, TORCH_FN(in_place_autograd));
    m.impl(name, Key::ADInplaceOrView, TORCH_FN(in_place_versioned));
    m.impl(name, Key::Functionalize, TORCH_FN(in_place_functionalized));
    m.impl(name, Key::FuncTorchBatched, TORCH_FN(in_place_batched));
  }

  static const auto& functional() {
    static const auto op =
        find_operator<decltype(kernel)>(c10::str("detops::", Form::kName).c_str());
    return op;
  }

 private:
  static const auto& in_place() {
    static const auto op =
        find_operator<decltype(in_place_kernel)>(c10::str("detops::", Form::kInPlaceName).c_str());
    return op;
  }

  static Tensor kernel(const Tensor& self, int64_t dim, const Tensor& index, const Tensor& src,
                       More... more) {
    return scatter_out(self, dim, index, src, Form::options(Form::kName, more...), {});
  }

  static Tensor& in_place_kernel(Tensor& self, int64_t dim, const Tensor& index, const Tensor& src,
                                 More... more) {
    scatter_out(self, dim, index, src, Form::options(Form::kInPlaceName, more...), self);
    return self;
  }

  static Tensor meta(const Tensor& self, int64_t dim, const Tensor& index, const Tensor& src,
                     More... more) {
    check_scatter(self, dim, index, src, Form::options(Form::kName, more...));
    return at::empty_symint(self.sym_sizes(), self.options());
  }

  static Tensor& in_place_meta(Tensor& self, int64_t dim, const Tensor& index, const Tensor& src,
                               More... more) {
    check_scatter(self, dim, index, src, Form::options(Form::kInPlaceName, more...));
    at::assert_no_internal_overlap(self);
    return self;
  }

  static Tensor autograd(c10::DispatchKeySet keys, const Tensor& self, int64_t dim,
                         const Tensor& index, const Tensor& src, More... more) {
    Tensor result = below_autograd(functional(), keys, self, dim, index, src, more...);
    if (is_differentiated(self, src)) {
      const ScatterOptions options = Form::options(Form::kName, more...);
      differentiate({self, at::maybe_wrap_dim(dim, self.dim()), index, src, options}, result);
    }
    return result;
  }

  static Tensor& in_place_autograd(c10::DispatchKeySet keys, Tensor& self, int64_t dim,
                                   const Tensor& index, const Tensor& src, More... more) {
    const auto run = [&] {
      const at::AutoDispatchBelowAutograd guard;
      in_place().redispatch(keys & c10::after_autograd_keyset, self, dim, index, src, more...);
    };
    if (is_differentiated(self, src)) {
      const ScatterOptions options = Form::options(Form::kInPlaceName, more...);
      differentiate_in_place({self, at::maybe_wrap_dim(dim, self.dim()), index, src, options}, run);
    } else {
      run();
    }
    return self;
  }

  static Tensor& in_place_versioned(c10::DispatchKeySet keys, Tensor& self, int64_t dim,
                                    const Tensor& index, const Tensor& src, More... more) {
    {
      const at::AutoDispatchBelowADInplaceOrView guard;
      in_place().redispatch(keys & c10::after_ADInplaceOrView_keyset, self, dim, index, src,
                            more...);
    }
    mark_modified(self);
    return self;
  }

  static Tensor& in_place_functionalized(Tensor& self, int64_t dim, const Tensor& index,
                                         const Tensor& src, More... more) {
    if (!is_functional(self)) {
      TORCH_CHECK(!is_functional(index) && !is_functional(src), Form::kInPlaceName,
                  "(): self must be an input of functionalize(), as index or src is");
      const at::AutoDispatchSkipFunctionalize guard;
      return in_place().call(self, dim, index, src, more...);
    }
    at::assert_no_internal_overlap(self);
    const Tensor plain_self = unwrap_functional(self);
    const Tensor plain_index = unwrap_functional(index);
    const Tensor plain_src = unwrap_functional(src);
    Tensor result;
    {
      const at::AutoDispatchSkipFunctionalize guard;
      result = functional().call(plain_self, dim, plain_index, plain_src, more...);
    }
    overwrite_functional(self, result);
    return self;
  }

  static Tensor batched(const Tensor& self, int64_t dim, const Tensor& index, const Tensor& src,
                        More... more) {
    const VmapLevel level;
    if (!level.any_batched(self, index, src)) {
      return functional().call(self, dim, index, src, more...);
    }
    const Tensor result =
        functional().call(level.unwrap_with_a_dim(self), at::maybe_wrap_dim(dim, self.dim()) + 1,
                          level.unwrap_with_a_dim(index), level.unwrap_with_a_dim(src), more...);
    return level.wrap(self.dim() == 0 ? result.squeeze(1) : result);
  }

  static Tensor& in_place_batched(Tensor& self, int64_t dim, const Tensor& index, const Tensor& src,
                                  More... more) {
    const VmapLevel level;
    if (!level.any_batched(self, index, src))
      return in_place().call(self, dim, index, src, more...);
    TORCH_CHECK(level.any_batched(self), Form::kInPlaceName,
                "(): under vmap, self must be batched if index or src is; use ", Form::kName);
    Tensor batch = level.unwrap_with_a_dim(self);
    in_place().call(batch, at::maybe_wrap_dim(dim, self.dim()) + 1, level.unwrap_with_a_dim(index),
                    level.unwrap_with_a_dim(src), more...);
    return self;
  }
};

using NamedScatter = ScatterOperator<NamedScatterForm, std::string_view, bool, std::string_view>;

}  // namespace

at::Tensor scatter(const at::Tensor& self, int64_t dim, const at::Tensor& index,
                   const at::Tensor& src, const ScatterOptions& options) {
  return NamedScatter::functional().call(self, dim, index, src, name_of(options.reduce),
                                         options.include_self, options.op);
}

TORCH_LIBRARY_FRAGMENT(detops, m) {
  ScatterOperator<ScatterAddForm>::define(m);
  ScatterOperator<DetScatterForm, std::string_view, bool>::define(m);
  NamedScatter::define(m);
}

}  // namespace torchops::ops
