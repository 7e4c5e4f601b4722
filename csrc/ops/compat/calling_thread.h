// On whose behalf a kernel runs. Autograd runs a CUDA backward pass on threads of its own, and has
// no public way to name the thread that asked for it, or the node that it is running.
#pragma once

#include <cstdint>

namespace torchops::ops {

inline constexpr uint64_t kUnknownThread = 0;

// Positive, and never given to another thread.
uint64_t this_thread_number();

// The number of this thread or, on one of autograd's, of the thread that called backward(). If that
// one has never called this function, the thread that ran the forward pass stands in for it,
// or kUnknownThread if that was one of autograd's too, as under a reentrant checkpoint.
uint64_t calling_thread_number();

// Whether autograd is running a derivative that PyTorch, torchops or torch.compile wrote, as
// opposed to a user's autograd.Function.
bool in_builtin_backward();

// Whether any index in use now was also used by a forward pass of `thread`: the node is a built-in
// one of that pass, and has no hook that could bring an index of its own.
bool repeats_forward_of(uint64_t thread);

}  // namespace torchops::ops
