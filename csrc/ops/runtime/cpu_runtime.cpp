// Lends PyTorch's threads and allocator to the CPU kernels.
#include <c10/core/CPUAllocator.h>
#include <dlfcn.h>
#include <pthread.h>

#include <cfenv>

#include "cpu/common/runtime.h"
#include "ops/compat/thread_pool.h"
#include "ops/compat/torch.h"

#ifdef __x86_64__
#include <xmmintrin.h>
#endif
#ifdef __linux__
#include <sys/mman.h>
#endif

namespace torchops::cpu {
namespace {

// torch.set_flush_denormal, or any library built with fast-math, changes a thread's arithmetic.
class DefaultArithmetic {
 public:
  DefaultArithmetic(const DefaultArithmetic&) = delete;
  DefaultArithmetic& operator=(const DefaultArithmetic&) = delete;

#ifdef __x86_64__  // One register, far cheaper than the whole environment.
  DefaultArithmetic() : saved_(_mm_getcsr()) { _mm_setcsr(_MM_MASK_MASK); }
  ~DefaultArithmetic() { _mm_setcsr(saved_); }

 private:
  unsigned saved_;
#else
  DefaultArithmetic() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~DefaultArithmetic() { std::fesetenv(&saved_); }

 private:
  std::fenv_t saved_{};
#endif
};

// A forked child inherits GNU OpenMP's record of the forking thread's pool, but not its threads,
// and its first parallel region waits for them forever. Our kernels go parallel at sizes where
// PyTorch's do not, in parent and child alike. So the pool ends before a fork, and each side starts
// a new one.
void end_thread_pool() {
  constexpr int kSoftPause = 1;  // omp_pause_soft
  // From the OpenMP runtime that PyTorch loaded, if it has one.
  static void* const pause = dlsym(RTLD_DEFAULT, "omp_pause_resource_all");
  if (pause != nullptr) reinterpret_cast<int (*)(int)>(pause)(kSoftPause);
}

[[maybe_unused]] const int kEndsPoolBeforeFork = pthread_atfork(end_thread_pool, nullptr, nullptr);

}  // namespace

int thread_count() { return at::in_parallel_region() ? 1 : at::get_num_threads(); }

void parallel_for(int64_t count, int64_t grain, const std::function<void(int64_t, int64_t)>& body) {
  const auto run = [&](int64_t begin, int64_t end) {
    const DefaultArithmetic arithmetic;
    body(begin, end);
  };
  if (count > std::max<int64_t>(grain, 1) && thread_count() > 1) {
    ops::run_on_thread_pool(count, grain, run);
  } else if (count > 0) {
    run(0, count);
  }
}

// malloc maps a block of kAlwaysMapped or more anew at every call, and faulting it in by 4 KB pages
// would take longer than the kernel that fills it. madvise is only a hint, and ends with the block.
void prefer_huge_pages([[maybe_unused]] void* memory, [[maybe_unused]] size_t bytes) {
#ifdef __linux__
  constexpr size_t kAlwaysMapped = size_t{32} << 20;
  constexpr size_t kHugePage = size_t{2} << 20;
  if (bytes < kAlwaysMapped || std::align(kHugePage, kHugePage, memory, bytes) == nullptr) return;
  madvise(memory, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
#endif
}

std::shared_ptr<void> allocate(size_t bytes) {
  // An aligned allocation misses malloc's per-thread cache, which shows in a small call.
  constexpr size_t kSmall = 4096;
  constexpr size_t kAlignment = 64;
  if (bytes <= kSmall) {
    size_t room = bytes + kAlignment;
    const std::shared_ptr<char[]> block(new char[room]);
    void* start = block.get();
    return {block, std::align(kAlignment, bytes, start, room)};
  }
  const auto owner = std::make_shared<c10::DataPtr>(c10::GetCPUAllocator()->allocate(bytes));
  prefer_huge_pages(owner->get(), bytes);
  return {owner, owner->get()};
}

}  // namespace torchops::cpu
