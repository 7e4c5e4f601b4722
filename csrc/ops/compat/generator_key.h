// Turns the state of a PyTorch generator into the key of a permutation. The public at::Generator
// can neither draw nor tell whether it has drawn, so this reads the engines behind it.
#pragma once

#include "core/problem/permutation.h"
#include "ops/compat/torch.h"

namespace torchops::ops {

// Until Python's side of CUDA has started, torch.manual_seed is only queued for it. PyTorch's own
// factories start it in their bindings, which torch.ops does not do. Call before using `device`.
void apply_queued_seed(at::Device device);

// Sets the problem's key and advances the generator, or else the device's default one. The key is
// the generator's seed, with stream 0 if nothing was drawn since seeding: so fresh generators
// agree on every device. A CUDA device is current, and has an index.
void draw_key(const std::optional<at::Generator>& generator, at::Device device,
              PermutationProblem& problem);

}  // namespace torchops::ops
