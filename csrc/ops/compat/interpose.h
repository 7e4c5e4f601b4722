// Replaces kernels in PyTorch's dispatcher. torch::Library would warn of each, and cannot give an
// override the kernel that it displaced, so this goes to the dispatcher itself.
#pragma once

#include <functional>

#include "ops/compat/torch.h"

namespace torchops::ops::patch {

// A kernel that is handed the one it replaced.
using Interposer = std::function<void(const c10::SafeKernelFunction& previous, c10::DispatchKeySet,
                                      torch::jit::Stack&)>;

// Replaces the kernel at `key`, without a warning, for as long as the handle lives.
c10::RegistrationHandleRAII interpose(const c10::OperatorHandle& op, c10::DispatchKey key,
                                      Interposer kernel);

// `overload` is "name" or "name.overload". Empty if this version of PyTorch lacks it.
std::optional<c10::OperatorHandle> find_aten_operator(std::string_view overload);

// Every overload of every operator named `library`::name.
std::vector<c10::OperatorHandle> operators_of_library(std::string_view library);

}  // namespace torchops::ops::patch
