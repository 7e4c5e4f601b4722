// Runs a step that is written once, for host and device, as a function of an item's number.
#pragma once

#include "cpu/common/runtime.h"
#include "cuda/common/for_each.h"
#include "ops/runtime/cuda_call.h"

namespace torchops::ops {

// Calls items(i) for each i in [0, count), in any order. `grain` items repay a CPU thread.
template <typename Items>
void for_each(const Items& items, int64_t count, int64_t grain, at::Device device) {
  if (count == 0) return;
  if (device.is_cpu()) {
    cpu::parallel_for(count, grain, [&](int64_t begin, int64_t end) {
      const Items local = items;  // which the step's stores cannot alias
      for (int64_t i = begin; i < end; ++i) local(i);
    });
    return;
  }
  const CudaCall call(device);
  if constexpr (kWithCuda) cuda::for_each(items, count, call.context());
}

}  // namespace torchops::ops
