#include "ops/direct_calls.h"

#include <ATen/PythonTorchFunctionTLS.h>
#include <torch/csrc/Device.h>
#include <torch/csrc/Dtype.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/Generator.h>
#include <torch/csrc/autograd/python_variable.h>

#include "ops/torch.h"

namespace torchops::ops {
namespace {

// Each of these is false if the object is not one of the usual kinds.

bool unpack(PyObject* object, int64_t& value) {
  if (!PyLong_CheckExact(object)) return false;
  int overflow = 0;
  value = PyLong_AsLongLongAndOverflow(object, &overflow);
  return overflow == 0;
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

PyObject* direct_randperm(PyObject* /*module*/, PyObject* const* arguments, Py_ssize_t count) {
  HANDLE_TH_ERRORS
  int64_t n = 0;
  std::optional<at::Generator> generator;
  std::optional<at::ScalarType> type;
  std::optional<at::Device> device;
  if (count != 4 || at::impl::torch_function_mode_enabled() || !unpack(arguments[0], n) ||
      !unpack(arguments[1], generator) || !unpack(arguments[2], type) ||
      !unpack(arguments[3], device)) {
    Py_RETURN_NOTIMPLEMENTED;
  }
  static const auto op =
      c10::Dispatcher::singleton()
          .findSchemaOrThrow("detops::randperm", "")
          .typed<at::Tensor(c10::SymInt, const std::optional<at::Generator>&,
                            std::optional<at::ScalarType>, std::optional<at::Device>)>();
  return THPVariable_Wrap([&] {
    const py::gil_scoped_release released;
    return op.call(n, generator, type, device);
  }());
  END_HANDLE_TH_ERRORS
}

}  // namespace

PyMethodDef* direct_calls() {
  const auto fast = [](auto* function) {
    return reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(function));
  };
  static PyMethodDef table[] = {{"randperm", fast(direct_randperm), METH_FASTCALL, nullptr}, {}};
  return table;
}

}  // namespace torchops::ops
