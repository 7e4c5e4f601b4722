#include "ops/runtime/direct_calls.h"

#include <ATen/PythonTorchFunctionTLS.h>
#include <torch/csrc/Device.h>
#include <torch/csrc/Dtype.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/Generator.h>
#include <torch/csrc/autograd/python_variable.h>

#include "ops/runtime/autograd.h"
#include "ops/scatter/scatter.h"

namespace torchops::ops {
namespace {

// Each of these is false if the object is not one of the usual kinds.

bool unpack(PyObject* object, int64_t& value) {
  if (!PyLong_CheckExact(object)) return false;
  int overflow = 0;
  value = PyLong_AsLongLongAndOverflow(object, &overflow);
  return overflow == 0;
}

bool unpack(PyObject* object, c10::SymInt& value) {
  int64_t plain = 0;
  if (!unpack(object, plain)) return false;
  value = plain;
  return true;
}

bool unpack(PyObject* object, bool& flag) {
  flag = object == Py_True;
  return PyBool_Check(object);
}

bool unpack(PyObject* object, at::Scalar& scalar) {
  int64_t integer = 0;
  const bool is_integer = unpack(object, integer);
  if (!is_integer && !PyFloat_CheckExact(object)) return false;
  scalar = is_integer ? at::Scalar(integer) : at::Scalar(PyFloat_AS_DOUBLE(object));
  return true;
}

// The text lasts as long as the object.
bool unpack(PyObject* object, std::string_view& text) {
  if (!PyUnicode_CheckExact(object) || !PyUnicode_IS_ASCII(object)) return false;
  text = PyUnicode_AsUTF8(object);
  return true;
}

// A subclass may have a __torch_function__.
bool unpack(PyObject* object, at::Tensor& tensor) {
  if (!THPVariable_CheckExact(object)) return false;
  tensor = THPVariable_Unpack(object);
  return true;
}

bool unpack(PyObject* object, std::optional<at::Tensor>& tensor) {
  return object == Py_None || unpack(object, tensor.emplace());
}

bool unpack(PyObject* object, OptionalIndices& indices) {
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
bool unpack(PyObject* object, at::DimVector& dims) {
  if (!PyTuple_CheckExact(object) && !PyList_CheckExact(object)) {
    return unpack(object, dims.emplace_back());
  }
  for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(object); ++i) {
    if (!unpack(PySequence_Fast_GET_ITEM(object, i), dims.emplace_back())) return false;
  }
  return true;
}

bool unpack(PyObject* object, std::optional<at::Generator>& generator) {
  if (reinterpret_cast<PyObject*>(Py_TYPE(object)) == THPGeneratorClass) {
    generator = reinterpret_cast<THPGenerator*>(object)->cdata;
  }
  return generator || object == Py_None;
}

bool unpack(PyObject* object, std::optional<at::ScalarType>& type) {
  if (THPDtype_Check(object)) type = reinterpret_cast<THPDtype*>(object)->scalar_type;
  return type || object == Py_None;
}

bool unpack(PyObject* object, std::optional<at::Device>& device) {
  if (THPDevice_Check(object)) {
    device = reinterpret_cast<THPDevice*>(object)->device;
  } else if (PyUnicode_CheckExact(object)) {
    device = at::Device(py::cast<std::string>(object));
  }
  return device || object == Py_None;
}

// What holds an argument during the call.
template <typename Parameter>
using Unpacked = std::conditional_t<std::is_same_v<Parameter, at::IntArrayRef>, at::DimVector,
                                    std::decay_t<Parameter>>;

using TwoTensors = std::tuple<at::Tensor, at::Tensor>;

PyObject* wrap_result(at::Tensor result) { return THPVariable_Wrap(std::move(result)); }

PyObject* wrap_result(TwoTensors results) {
  auto& [first, second] = results;
  return Py_BuildValue("NN", wrap_result(std::move(first)), wrap_result(std::move(second)));
}

// A string literal as a template argument.
template <size_t kSize>
struct OperatorName {
  // NOLINTNEXTLINE(google-explicit-constructor)
  constexpr OperatorName(const char (&name)[kSize]) { std::copy_n(name, kSize, text); }
  char text[kSize];
};

// The entry for an operator whose kernels take `Parameters` and return a `Result`.
template <OperatorName kName, typename Result, typename... Parameters>
PyMethodDef direct_call_returning() {
  static const auto op =
      find_operator<Result(Parameters...)>(c10::str("detops::", kName.text).c_str());
  const auto call =
      +[](PyObject* /*module*/, PyObject* const* arguments, Py_ssize_t count) -> PyObject* {
    HANDLE_TH_ERRORS
    std::tuple<Unpacked<Parameters>...> values;
    const auto unpack_all = [&](auto&... value) { return (unpack(*arguments++, value) && ...); };
    if (count != sizeof...(Parameters) || at::impl::torch_function_mode_enabled() ||
        !std::apply(unpack_all, values)) {
      Py_RETURN_NOTIMPLEMENTED;
    }
    return wrap_result([&] {
      const py::gil_scoped_release released;
      return std::apply([](auto&... value) { return op.call(value...); }, values);
    }());
    END_HANDLE_TH_ERRORS
  };
  return {kName.text, reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(call)),
          METH_FASTCALL, nullptr};
}

template <OperatorName kName, typename... Parameters>
PyMethodDef direct_call() {
  return direct_call_returning<kName, at::Tensor, Parameters...>();
}

}  // namespace

PyMethodDef* direct_calls() {
  using Tensor = const at::Tensor&;
  using OptionalTensor = const std::optional<at::Tensor>&;
  static PyMethodDef table[] = {
      direct_call<"scatter_add", Tensor, int64_t, Tensor, Tensor>(),
      direct_call<"det_scatter", Tensor, int64_t, Tensor, Tensor, std::string_view, bool>(),
      direct_call<"_index_add", Tensor, int64_t, Tensor, Tensor, const at::Scalar&>(),
      direct_call<"_index_reduce", Tensor, int64_t, Tensor, Tensor, std::string_view, bool>(),
      direct_call<"_index_put", Tensor, const OptionalIndices&, Tensor, bool>(),
      direct_call<"reduce_axis", Tensor, at::IntArrayRef, std::string_view, bool,
                  std::optional<at::ScalarType>>(),
      direct_call_returning<"argreduce", TwoTensors, Tensor, int64_t, std::string_view, bool>(),
      direct_call<"randperm", c10::SymInt, const std::optional<at::Generator>&,
                  std::optional<at::ScalarType>, std::optional<at::Device>>(),
      direct_call<"_gather_add", OptionalTensor, c10::SymInt, Tensor, bool, Tensor, Tensor, bool,
                  OptionalTensor>(),
      direct_call<"_scatter_onto_zeros", c10::SymInt, Tensor, Tensor, std::string_view,
                  std::string_view, bool>(),
      direct_call<"_served_reduction", Tensor, at::IntArrayRef, std::string_view, bool,
                  std::optional<at::ScalarType>>(),
      {}};
  return table;
}

}  // namespace torchops::ops
