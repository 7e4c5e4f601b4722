// Calls a C++ function on Python objects. PyTorch's public casters for pybind11 take longer than a
// small kernel runs, so this reads the objects behind tensors, dtypes, devices and generators.
#pragma once

#include <ATen/PythonTorchFunctionTLS.h>
#include <torch/csrc/Device.h>
#include <torch/csrc/Dtype.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/Generator.h>
#include <torch/csrc/autograd/python_variable.h>

#include "ops/compat/torch.h"

namespace torchops::ops::python {

// Each unpack() returns false for an object that is not exactly of a type that it expects.

inline bool unpack(PyObject* object, int64_t& value) {
  if (!PyLong_CheckExact(object)) return false;
  int overflow = 0;
  value = PyLong_AsLongLongAndOverflow(object, &overflow);
  return overflow == 0;
}

inline bool unpack(PyObject* object, c10::SymInt& value) {
  int64_t plain = 0;
  if (!unpack(object, plain)) return false;
  value = plain;
  return true;
}

inline bool unpack(PyObject* object, bool& flag) {
  flag = object == Py_True;
  return PyBool_Check(object);
}

inline bool unpack(PyObject* object, at::Scalar& scalar) {
  int64_t integer = 0;
  const bool is_integer = unpack(object, integer);
  if (!is_integer && !PyFloat_CheckExact(object)) return false;
  scalar = is_integer ? at::Scalar(integer) : at::Scalar(PyFloat_AS_DOUBLE(object));
  return true;
}

// The text lasts as long as the object.
inline bool unpack(PyObject* object, std::string_view& text) {
  if (!PyUnicode_CheckExact(object) || !PyUnicode_IS_ASCII(object)) return false;
  text = PyUnicode_AsUTF8(object);
  return true;
}

// A subclass may have a __torch_function__.
inline bool unpack(PyObject* object, at::Tensor& tensor) {
  if (!THPVariable_CheckExact(object)) return false;
  tensor = THPVariable_Unpack(object);
  return true;
}

inline bool unpack(PyObject* object, std::optional<at::Tensor>& tensor) {
  return object == Py_None || unpack(object, tensor.emplace());
}

inline bool unpack(PyObject* object, c10::List<std::optional<at::Tensor>>& indices) {
  if (!PyTuple_CheckExact(object) && !PyList_CheckExact(object)) return false;
  for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(object); ++i) {
    PyObject* item = PySequence_Fast_GET_ITEM(object, i);
    at::Tensor index;
    if (item != Py_None && !unpack(item, index)) return false;
    indices.push_back(index.defined() ? std::optional(std::move(index)) : std::nullopt);
  }
  return true;
}

// One dim or several.
inline bool unpack(PyObject* object, at::DimVector& dims) {
  if (!PyTuple_CheckExact(object) && !PyList_CheckExact(object)) {
    return unpack(object, dims.emplace_back());
  }
  for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(object); ++i) {
    if (!unpack(PySequence_Fast_GET_ITEM(object, i), dims.emplace_back())) return false;
  }
  return true;
}

inline bool unpack(PyObject* object, std::optional<at::Generator>& generator) {
  if (reinterpret_cast<PyObject*>(Py_TYPE(object)) == THPGeneratorClass) {
    generator = reinterpret_cast<THPGenerator*>(object)->cdata;
  }
  return generator || object == Py_None;
}

inline bool unpack(PyObject* object, std::optional<at::ScalarType>& type) {
  if (THPDtype_Check(object)) type = reinterpret_cast<THPDtype*>(object)->scalar_type;
  return type || object == Py_None;
}

inline bool unpack(PyObject* object, std::optional<at::Device>& device) {
  if (THPDevice_Check(object)) {
    device = reinterpret_cast<THPDevice*>(object)->device;
  } else if (PyUnicode_CheckExact(object)) {
    device = at::Device(pybind11::cast<std::string>(object));
  }
  return device || object == Py_None;
}

// What holds an argument during the call.
template <typename Parameter>
using Unpacked = std::conditional_t<std::is_same_v<Parameter, at::IntArrayRef>, at::DimVector,
                                    std::decay_t<Parameter>>;

using TwoTensors = std::tuple<at::Tensor, at::Tensor>;

inline PyObject* wrap_result(at::Tensor result) { return THPVariable_Wrap(std::move(result)); }

inline PyObject* wrap_result(TwoTensors results) {
  auto& [first, second] = results;
  return Py_BuildValue("NN", wrap_result(std::move(first)), wrap_result(std::move(second)));
}

// Calls `function` without the GIL, and raises its errors as PyTorch's own bindings do. Returns
// NotImplemented if an argument does not unpack, or a __torch_function__ mode must see the call.
template <typename... Parameters, typename Function>
PyObject* call_unpacked(const Function& function, PyObject* const* arguments, Py_ssize_t count) {
  HANDLE_TH_ERRORS
  std::tuple<Unpacked<Parameters>...> values;
  const auto unpack_all = [&](auto&... value) { return (unpack(*arguments++, value) && ...); };
  if (count != sizeof...(Parameters) || at::impl::torch_function_mode_enabled() ||
      !std::apply(unpack_all, values)) {
    Py_RETURN_NOTIMPLEMENTED;
  }
  return wrap_result([&] {
    const pybind11::gil_scoped_release released;
    return std::apply(function, values);
  }());
  END_HANDLE_TH_ERRORS
}

}  // namespace torchops::ops::python
