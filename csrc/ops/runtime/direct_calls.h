// Operators as plain Python functions of torchops._C. torch.ops parses and boxes its arguments for
// longer than a small kernel runs; these enter the dispatcher unboxed, as PyTorch's own do.
//
// Each takes all its arguments by position, and returns NotImplemented for any call that needs
// torch.ops: one with an unusual argument, or under a __torch_function__ mode.
#pragma once

#include "ops/compat/autograd.h"
#include "ops/compat/python_call.h"
#include "ops/runtime/bindings.h"

namespace torchops::ops {

// A string literal as a template argument.
template <size_t kSize>
struct OperatorName {
  // NOLINTNEXTLINE(google-explicit-constructor)
  constexpr OperatorName(const char (&name)[kSize]) { std::copy_n(name, kSize, text); }
  char text[kSize];
};

// For a Bindings: defines _C.<kName> as detops::<kName>, whose kernels take `Parameters` and return
// a `Result`.
template <OperatorName kName, typename Result, typename... Parameters>
void define_direct_call(pybind11::module_& module) {
  static const auto op =
      find_operator<Result(Parameters...)>(c10::str("detops::", kName.text).c_str());
  const auto call =
      +[](PyObject* /*module*/, PyObject* const* arguments, Py_ssize_t count) -> PyObject* {
    return python::call_unpacked<Parameters...>([](auto&... value) { return op.call(value...); },
                                                arguments, count);
  };
  static PyMethodDef table[] = {
      {kName.text, reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(call)), METH_FASTCALL,
       nullptr},
      {}};
  if (PyModule_AddFunctions(module.ptr(), table) != 0) throw pybind11::error_already_set();
}

}  // namespace torchops::ops
