// torchops._C: the few things Python needs that are not operators.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "core/problem/deposit_plan.h"
#include "cpu/assign/assign.h"
#include "cpu/reduce/strategies.h"
#include "cpu/scatter/scatter.h"
#include "cuda/assign/plan.h"
#include "cuda/reduce/strategies.h"
#include "cuda/resample/plan.h"
#include "cuda/scatter/plan.h"
#include "ops/runtime/bindings.h"
#include "ops/runtime/cuda_call.h"
#include "ops/runtime/routing.h"

namespace py = pybind11;

PYBIND11_MODULE(_C, module) {
  using namespace torchops;
  module.attr("with_cuda") = ops::kWithCuda;
  ops::Bindings::define_all(module);

  // The family, the device, the name and the needs served of every strategy.
  module.def("strategies", [] {
    py::list rows;
    const auto add = [&](const char* family, const char* device, const StrategyList& table) {
      for (const StrategyInfo& strategy : table) {
        py::list served;
        for (size_t bit = 0; bit < needs::kNames.size(); ++bit) {
          if ((strategy.serves >> bit & 1U) != 0) served.append(needs::kNames[bit]);
        }
        rows.append(py::make_tuple(family, device, strategy.name, served));
      }
    };
    add("scatter", "cpu", cpu::scatter_strategies());
    add("scatter", "cuda", scatter_strategies());
    add("assign", "cpu", cpu::assign_strategies());
    add("assign", "cuda", assign_strategies());
    add("reduce", "cpu", cpu::reduce_strategies());
    add("reduce", "cuda", reduce_strategies());
    add("deposit", "cpu", deposit_strategies());
    add("deposit", "cuda", deposit_strategies());
    add("resample", "cuda", cuda::resample_strategies());
    return rows;
  });
  module.def("forced_runs", &ops::forced_runs);
  module.def("force_strategy", &ops::force_strategy);
  module.def("forced_strategy", &ops::forced_strategy);
  module.def("begin_explaining", &ops::begin_explaining);
  module.def("end_explaining", []() -> py::object {
    const std::optional<PlanSummary> plan = ops::end_explaining();
    if (!plan) return py::none();
    return py::make_tuple(plan->strategy, plan->launches, plan->scratch_bytes);
  });
}
