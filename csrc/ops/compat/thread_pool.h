// PyTorch's thread pool, through its C interface. at::parallel_for is inline OpenMP, for which
// another compiler than PyTorch's would bring a second runtime.
#pragma once

#include <torch/csrc/stable/c/shim.h>

#include <atomic>
#include <exception>

#include "ops/compat/torch.h"

namespace torchops::ops {

// As at::parallel_for(0, count, grain, body).
template <typename Body>
void run_on_thread_pool(int64_t count, int64_t grain, const Body& body) {
  // The C interface would turn an exception into a status, and lose its type and text.
  struct Job {
    const Body* body;
    std::atomic<bool> failed;
    std::exception_ptr first_error;
  } job{&body, false, nullptr};
  const auto run_range = [](int64_t begin, int64_t end, void* context) {
    Job& shared = *static_cast<Job*>(context);
    try {
      (*shared.body)(begin, end);
    } catch (...) {
      if (!shared.failed.exchange(true)) shared.first_error = std::current_exception();
    }
  };
  const AOTITorchError status = torch_parallel_for(0, count, grain, run_range, &job);
  if (job.first_error) std::rethrow_exception(job.first_error);
  TORCH_CHECK(status == AOTI_TORCH_SUCCESS, "torchops: PyTorch's thread pool failed");
}

}  // namespace torchops::ops
