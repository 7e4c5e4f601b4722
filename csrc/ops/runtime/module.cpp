// torchops._C: the few things Python needs that are not operators.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "ops/runtime/cuda_call.h"
#include "ops/runtime/direct_calls.h"
#include "ops/runtime/routing.h"

namespace py = pybind11;

PYBIND11_MODULE(_C, module) {
  using namespace torchops;
  module.attr("with_cuda") = ops::kWithCuda;
  if (PyModule_AddFunctions(module.ptr(), ops::direct_calls()) != 0) throw py::error_already_set();

  module.def("force_strategy", &ops::force_strategy);
  module.def("forced_strategy", &ops::forced_strategy);
  module.def("begin_explaining", &ops::begin_explaining);
  module.def("end_explaining", []() -> py::object {
    const std::optional<PlanSummary> plan = ops::end_explaining();
    if (!plan) return py::none();
    return py::make_tuple(plan->strategy, plan->launches, plan->scratch_bytes);
  });

  module.def("raise_pending_errors", [] {
    try {
      const py::gil_scoped_release released;
      ops::raise_pending_errors();
    } catch (const c10::IndexError& error) {
      throw py::index_error(error.what_without_backtrace());
    }
  });
}
