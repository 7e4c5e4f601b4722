// Operators as plain Python functions of torchops._C. torch.ops parses and boxes its arguments for
// longer than a small kernel runs; these enter the dispatcher unboxed, as PyTorch's own do.
//
// Each takes all its arguments by position, and returns NotImplemented for any call that needs
// torch.ops: one with an unusual argument, or under a __torch_function__ mode.
#pragma once

struct PyMethodDef;

namespace torchops::ops {

// The table for PyModule_AddFunctions.
PyMethodDef* direct_calls();

}  // namespace torchops::ops
