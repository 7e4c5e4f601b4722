#include "ops/compat/generator_key.h"

#include <ATen/CPUGeneratorImpl.h>

#include <mutex>

#if TORCHOPS_WITH_CUDA
#include <ATen/cuda/CUDAGeneratorImpl.h>
#include <torch/csrc/utils/device_lazy_init.h>

#include <atomic>
#endif

namespace torchops::ops {
namespace {

PermutationKey draw_cpu_key(const std::optional<at::Generator>& given) {
  auto* generator = at::get_generator_or_default<at::CPUGeneratorImpl>(
      given, at::detail::getDefaultCPUGenerator());
  const std::scoped_lock lock(generator->mutex_);
  const at::mt19937_data_pod state = generator->engine().data();
  // Every draw leaves next_ above 0. Seeding puts the seed in the first word, which tells a freshly
  // seeded engine from one whose state was set by hand.
  const bool fresh =
      state.next_ == 0 && state.left_ == 1 && state.state_[0] == low_word(state.seed_);
  const uint64_t drawn = generator->random64();
  return {state.seed_, fresh ? 0 : drawn};
}

#if TORCHOPS_WITH_CUDA

void draw_cuda_key(const std::optional<at::Generator>& given, at::Device device,
                   PermutationProblem& problem) {
  auto* generator = at::get_generator_or_default<at::CUDAGeneratorImpl>(
      given, at::cuda::detail::getDefaultCUDAGenerator(device.index()));
  constexpr uint64_t kSmallestAdvance = 4;
  const std::scoped_lock lock(generator->mutex_);
  const auto state = generator->philox_cuda_state(kSmallestAdvance);
  if (state.captured_) {
    problem.replay_seed = state.seed_.ptr;
    problem.replay_offset = state.offset_.ptr;
    problem.key.stream = state.offset_intragraph_;
  } else {
    problem.key = {state.seed_.val, state.offset_.val};
  }
}

#endif

}  // namespace

void apply_queued_seed([[maybe_unused]] at::Device device) {
#if TORCHOPS_WITH_CUDA
  // device_lazy_init takes the GIL, so only the first calls run it. std::call_once could deadlock:
  // one thread would wait for the flag while holding the GIL that the other needs.
  static std::atomic<bool> started{false};
  if (!device.is_cuda() || started.load(std::memory_order_acquire)) return;
  torch::utils::device_lazy_init(at::kCUDA);
  started.store(true, std::memory_order_release);
#endif
}

void draw_key(const std::optional<at::Generator>& generator, at::Device device,
              PermutationProblem& problem) {
  if (device.is_cpu()) problem.key = draw_cpu_key(generator);
#if TORCHOPS_WITH_CUDA
  if (device.is_cuda()) draw_cuda_key(generator, device, problem);
#endif
}

}  // namespace torchops::ops
