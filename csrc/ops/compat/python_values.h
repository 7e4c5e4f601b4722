// Tensors and storages from Python objects. PyTorch's public casters for pybind11 come with headers
// that take long to compile.
#pragma once

#include <torch/csrc/DynamicTypes.h>
#include <torch/csrc/autograd/python_variable.h>

#include "ops/compat/torch.h"

namespace torchops::ops::python {

// None for anything but a tensor or an integer.
inline c10::IValue tensor_or_integer(pybind11::handle object) {
  if (THPVariable_Check(object.ptr())) return THPVariable_Unpack(object.ptr());
  return PyLong_CheckExact(object.ptr()) ? c10::IValue(object.cast<int64_t>()) : c10::IValue();
}

inline at::Storage storage(pybind11::handle object) { return torch::createStorage(object.ptr()); }

}  // namespace torchops::ops::python
