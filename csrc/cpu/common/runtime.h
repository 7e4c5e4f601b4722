// The threads and memory that CPU kernels borrow from their host. ops/runtime/cpu_runtime.cpp
// supplies them from PyTorch.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>

// Compiles a function once per instruction set and picks one when the library loads. clang
// cannot do that for templates, so its build keeps to the instruction set that it is told.
#if defined(__x86_64__) && defined(__GNUC__) && !defined(__clang__)
#if __GNUC__ >= 12
#define TORCHOPS_AVX2 "arch=x86-64-v3"
#define TORCHOPS_AVX512 "arch=x86-64-v4"
#else  // g++ 11 can test the processor for a feature, but not for a level.
#define TORCHOPS_AVX2 "avx2"
#define TORCHOPS_AVX512 "avx512f"
#endif
#define TORCHOPS_VECTORIZED __attribute__((target_clones(TORCHOPS_AVX2, "default")))
#else
#define TORCHOPS_VECTORIZED
#endif

namespace torchops::cpu {

int thread_count();

// Calls body(begin, end) on disjoint ranges that cover [0, count), at most one per thread and of
// about `grain` items or more. Inside it, rounding is to nearest and subnormals are not flushed,
// whatever the caller has set, so all floating-point work belongs inside it.
void parallel_for(int64_t count, int64_t grain, const std::function<void(int64_t, int64_t)>& body);

// Uninitialized, aligned to 64 bytes.
std::shared_ptr<void> allocate(size_t bytes);

// For memory that is about to be written whole, and is likely new. allocate() calls it itself.
void prefer_huge_pages(void* memory, size_t bytes);

// An uninitialized array.
template <typename T>
class Buffer {
 public:
  Buffer() = default;
  explicit Buffer(int64_t count) : memory_(allocate(static_cast<size_t>(count) * sizeof(T))) {}

  T* data() const { return static_cast<T*>(memory_.get()); }
  T& operator[](int64_t i) const { return data()[i]; }

 private:
  std::shared_ptr<void> memory_;
};

}  // namespace torchops::cpu
