// Where in the user's program an operator was called. PyTorch has no public way to ask: module
// hooks and anomaly mode change what runs, so this reads Python's stack and autograd's current
// node.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace torchops::ops {

// Lasts as long as the process.
struct CallSite {
  std::string file;  // the innermost that is the user's or, failing that, not PyTorch's
  int line = 0;
  std::string module;  // as "Net.layers.0 (Linear)"; empty outside any
  // The tensor is PyTorch's own: the seed that a loader draws, a pickled object in transit, or an
  // initializer's test of whether to draw again.
  bool bookkeeping = false;
};

// In a backward pass, the site of the forward call if it is remembered. Null in a thread that runs
// no Python. May take the GIL.
const CallSite* current_call_site();

// Whether this thread has made autograd nodes since it last called remember_forward_site().
bool has_new_autograd_nodes();

// Gives those nodes a site. Only the latest few hundred thousand are kept.
void remember_forward_site(const CallSite* site);

// In a backward pass, the RecordFunction id of the thread that made the running node.
std::optional<uint64_t> forward_thread();

}  // namespace torchops::ops
