// Lets any file add functions to torchops._C:
//
//   const Bindings kScanBindings([](pybind11::module_& module) { module.def("name", &function); });
//
// Give each function its type in torchops/_C.pyi.
#pragma once

#include <pybind11/pybind11.h>

#include <vector>

namespace torchops::ops {

class Bindings {
 public:
  using Definer = void (*)(pybind11::module_&);

  // `define` runs when the module is imported, by which time every operator is registered.
  explicit Bindings(Definer define) { definers().push_back(define); }

  static void define_all(pybind11::module_& module) {
    for (const Definer define : definers()) define(module);
  }

 private:
  static std::vector<Definer>& definers() {
    static std::vector<Definer> all;
    return all;
  }
};

}  // namespace torchops::ops
