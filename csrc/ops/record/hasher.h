// Hashes tensors where they lie. A GPU's hashes collect in its memory and are fetched in batches.
#pragma once

#include <c10/core/Event.h>

#include <memory>
#include <vector>

#include "core/problem/word_hash.h"
#include "ops/compat/torch.h"

namespace torchops::ops::record {

// The finalizer of SplitMix64 (Steele, Lea and Flood, 2014).
constexpr uint64_t scramble(uint64_t bits) {
  bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
  bits = (bits ^ bits >> 27) * 0x94D049BB133111EB;
  return bits ^ bits >> 31;
}

constexpr uint64_t chain_hash(uint64_t hash, uint64_t next) {
  return scramble(hash + 0x9E3779B97F4A7C15) ^ next;
}

// The hashes that one stream computes between two fetches.
class HashBatch;

class Hash {
 public:
  explicit Hash(uint64_t sum) : sum_or_slot_(sum) {}
  Hash(std::shared_ptr<HashBatch> batch, int slot)
      : batch_(std::move(batch)), sum_or_slot_(static_cast<uint64_t>(slot)) {}

  bool is_ready() const;
  // Waits for the GPU if it must.
  uint64_t value() const;

 private:
  std::shared_ptr<HashBatch> batch_;
  uint64_t sum_or_slot_;
};

// Whether it is a strided tensor on a device that we have a kernel for, with all its memory.
bool can_hash(const at::Tensor& tensor);

// A contiguous tensor that fills its storage has the same hash as this.
at::Tensor words_of_storage(const at::Storage& storage);

// Use it under Unobserved.
class Hasher {
 public:
  // On the current stream of the tensor's device, once launch() is called.
  Hash add(const at::Tensor& tensor);
  void launch();
  // Starts copying the hashes so far to the host, and does not wait.
  void fetch();

  // Operators are then noted down for a CUDA graph and not run, and no stream may be queried.
  bool is_capturing(bool uses_cuda) const;

 private:
  std::vector<std::shared_ptr<HashBatch>> open_;
  std::shared_ptr<HashBatch> waiting_batch_;
  std::vector<WordArray> waiting_;
  std::vector<at::Tensor> copies_;  // that waiting_ points into
  bool has_used_cuda_ = false;
};

// Waits for the result.
uint64_t hash_now(const at::Tensor& tensor);

}  // namespace torchops::ops::record
