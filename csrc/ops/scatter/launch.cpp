// Runs folded scatter problems on either device.
#include "cpu/common/runtime.h"
#include "cpu/scatter/scatter.h"
#include "cuda/scatter/scatter.h"
#include "ops/runtime/cuda_call.h"
#include "ops/runtime/index_error.h"
#include "ops/runtime/routing.h"
#include "ops/scatter/scatter.h"

namespace torchops::ops {

void run_scatter(const ScatterProblem& problem, at::Device device) {
  if (device.is_cpu()) {
    const auto plan = cpu::plan_scatter(problem, cpu::thread_count(), forced_strategy());
    if (explain_only(plan.summary)) return;
    if (const auto fault = cpu::scatter(problem, plan)) raise_index_error(*fault);
    return;
  }
  CudaCall call(device);
  if constexpr (kWithCuda) {
    const ScatterPlan plan = plan_scatter(problem, call.context().limits, forced_strategy());
    if (explain_only(plan.summary)) return;
    cuda::scatter(problem, plan, call.scratch(plan.summary.scratch_bytes), call.context());
    call.finish();
  }
}

void run_take(const TakeProblem& problem, at::Device device) {
  if (device.is_cpu()) {
    if (explain_only({"take", 0, 0})) return;
    if (const auto fault = cpu::take(problem)) raise_index_error(*fault);
    return;
  }
  const TakePlan plan = plan_take(problem, forced_strategy());
  if (explain_only(plan.summary)) return;
  CudaCall call(device);
  if constexpr (kWithCuda) {
    cuda::take(problem, plan, call.scratch(plan.summary.scratch_bytes), call.context());
    call.finish();
  }
}

}  // namespace torchops::ops
