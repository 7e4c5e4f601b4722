// An optimizer step must not wait for the whole backward pass, or the GPU would idle while the host
// prepares the step. It waits only for a mark behind the last kernel that checked a new index,
// which is normally in the forward pass and long finished.
#include "ops/runtime/fault_inbox.h"

#include "ops/compat/calling_thread.h"
#include "ops/runtime/bindings.h"
#include "ops/runtime/index_error.h"

#if TORCHOPS_WITH_CUDA
#include <c10/cuda/CUDAGraphsC10Utils.h>
#include <c10/cuda/CUDAGuard.h>
#include <pthread.h>

#include <atomic>
#include <chrono>
#include <list>
#include <mutex>
#include <thread>

#include "cuda/common/context.h"
#endif

namespace torchops::ops {
namespace {

enum class FaultWait : uint8_t {
  ForChecks,   // before an optimizer step
  ForDevice,   // raise_pending_errors()
  ForEveryone  // at exit, when the faults of other threads count too
};

}  // namespace

#if TORCHOPS_WITH_CUDA

namespace {

// The owner of an inbox whose thread has ended, or is not known. Any thread that waits takes its
// faults.
constexpr uint64_t kEndedThread = kUnknownThread;

// Until the first optimizer step, which waits for the whole device, calls leave no marks.
std::atomic<bool> program_trains{false};

bool is_capturing_graph() {
  return c10::cuda::currentStreamCaptureStatusMayInitCtx() != c10::cuda::CaptureStatus::None;
}

}  // namespace

class FaultInbox {
 public:
  FaultInbox(c10::DeviceIndex device, uint64_t owner)
      : device(device), record(cuda::allocate_fault_record()), owner(owner) {}

  bool has_fault() const {
    return std::atomic_ref(record->published).load() != std::atomic_ref(record->taken).load();
  }

  // `device` is current.
  void raise_fault() {
    if (!has_fault()) return;
    // Kernels still queued may meet the same index, and must not report it against a later call.
    if (!is_capturing_graph()) c10::cuda::device_synchronize();
    const std::scoped_lock lock(mutex_);
    if (!has_fault()) return;
    const IndexFault fault = record->fault;
    ++std::atomic_ref(record->taken);
    raise_index_error(fault);
  }

  void note_checks(c10::Stream stream) {
    if (!program_trains.load(std::memory_order_relaxed)) {
      has_unmarked_checks_.store(true, std::memory_order_relaxed);
      return;
    }
    if (repeats_forward_of(owner) || is_capturing_graph()) return;
    const std::scoped_lock lock(mutex_);
    auto mark = std::ranges::find(marks_, stream, &Mark::stream);
    if (mark == marks_.end()) mark = marks_.insert(mark, {stream, cuda::allocate_progress_word()});
    cuda::write_in_turn(c10::cuda::CUDAStream(stream), mark->reached, mark->issued + 1);
    ++mark->issued;
  }

  void wait_and_raise(FaultWait wait) {
    if (wait == FaultWait::ForChecks && !has_pending_checks() && !has_fault()) return;
    const c10::cuda::CUDAGuard guard(device);
    if (wait == FaultWait::ForChecks && is_capturing_graph()) return;
    if (has_unmarked_checks_.exchange(false) || wait != FaultWait::ForChecks) {
      c10::cuda::device_synchronize();
    }
    wait_for_marks();
    raise_fault();
  }

  const c10::DeviceIndex device;
  FaultRecord* const record;
  std::atomic<uint64_t> owner;

 private:
  struct Mark {
    c10::Stream stream;
    uint32_t* reached;
    uint32_t issued = 0;

    bool is_pending() const { return std::atomic_ref(*reached).load() != issued; }
  };

  bool has_pending_checks() {
    const std::scoped_lock lock(mutex_);
    return has_unmarked_checks_ || std::ranges::any_of(marks_, &Mark::is_pending);
  }

  void wait_for_marks() {
    const std::scoped_lock lock(mutex_);
    // A device that has failed never reaches its mark. Waiting for the whole device raises then,
    // and after this long it costs a step little.
    const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(1);
    for (const Mark& mark : marks_) {
      while (mark.is_pending() && std::chrono::steady_clock::now() < deadline) {
        std::this_thread::yield();
      }
      if (mark.is_pending()) return c10::cuda::device_synchronize();
    }
  }

  std::atomic<bool> has_unmarked_checks_{false};
  std::mutex mutex_;  // for marks_, and for taking a fault
  std::vector<Mark> marks_;
};

namespace {

// Inboxes are never freed, since a kernel or a captured graph may still write to their records.
struct InboxList {
  std::mutex mutex;
  std::list<FaultInbox> inboxes;  // those of ended threads in the order of their ending
};

InboxList* inbox_list = [] {
  // A forked child cannot use its parent's GPU, and must not wait for it before a step on the CPU.
  pthread_atfork(nullptr, nullptr, [] { inbox_list = new InboxList; });
  return new InboxList;
}();

struct InboxOwner {
  const uint64_t thread = this_thread_number();

  ~InboxOwner() {
    const std::scoped_lock lock(inbox_list->mutex);
    std::list<FaultInbox>& all = inbox_list->inboxes;
    for (auto next = all.begin(); next != all.end();) {
      const auto inbox = next++;
      if (inbox->owner != thread) continue;
      inbox->owner = kEndedThread;
      all.splice(all.end(), all, inbox);
    }
  }
};

uint64_t register_caller() {
  thread_local const InboxOwner gives_up_inboxes_when_thread_ends;
  return calling_thread_number();
}

FaultInbox& find_or_add_inbox(c10::DeviceIndex device, uint64_t thread) {
  // A server may start a thread for each request, so inboxes are reused, but only after so many
  // threads have ended that the kernels of the first have finished.
  constexpr int kEndedBeforeReuse = 64;
  const std::scoped_lock lock(inbox_list->mutex);
  FaultInbox* oldest = nullptr;
  int ended = 0;
  for (FaultInbox& inbox : inbox_list->inboxes) {
    if (inbox.device != device) continue;
    if (inbox.owner == thread) return inbox;
    if (inbox.owner == kEndedThread && !inbox.has_fault() && ended++ == 0) oldest = &inbox;
  }
  if (ended < kEndedBeforeReuse) return inbox_list->inboxes.emplace_back(device, thread);
  oldest->owner = thread;
  return *oldest;
}

void wait_for_faults(FaultWait wait) {
  const uint64_t thread = register_caller();
  if (wait == FaultWait::ForChecks) program_trains = true;
  c10::SmallVector<FaultInbox*> inboxes;
  {
    const std::scoped_lock lock(inbox_list->mutex);
    for (FaultInbox& inbox : inbox_list->inboxes) {
      if (inbox.owner == thread || inbox.owner == kEndedThread || wait == FaultWait::ForEveryone) {
        inboxes.push_back(&inbox);
      }
    }
  }
  for (FaultInbox* inbox : inboxes) inbox->wait_and_raise(wait);
}

}  // namespace

FaultInbox& inbox_of_caller(c10::DeviceIndex device) {
  thread_local FaultInbox* last = nullptr;
  const uint64_t thread = register_caller();
  if (last == nullptr || last->device != device || last->owner != thread) {
    last = &find_or_add_inbox(device, thread);
  }
  return *last;
}

FaultRecord* raise_or_get_record(FaultInbox& inbox) {
  inbox.raise_fault();
  return inbox.record;
}

void note_index_checks(FaultInbox& inbox, c10::Stream stream) {
  static const bool is_synchronous = c10::utils::get_env("TORCHOPS_SYNC_CHECKS") == "1";
  if (!is_synchronous) return inbox.note_checks(stream);
  if (is_capturing_graph()) return;
  stream.synchronize();
  inbox.raise_fault();
}

#else

namespace {

void wait_for_faults(FaultWait /*wait*/) {}

}  // namespace

#endif

namespace {

template <FaultWait kWait>
void wait_for_faults_in_python() {
  try {
    const pybind11::gil_scoped_release released;
    wait_for_faults(kWait);
  } catch (const c10::IndexError& error) {
    throw pybind11::index_error(error.what_without_backtrace());
  }
}

const Bindings kFaultBindings([](pybind11::module_& module) {
  calling_thread_number();  // The importing thread may call backward() before any operator of ours.
  module.def("raise_before_step", &wait_for_faults_in_python<FaultWait::ForChecks>);
  module.def("raise_pending_errors", &wait_for_faults_in_python<FaultWait::ForDevice>);
  module.def("raise_errors_of_any_thread", &wait_for_faults_in_python<FaultWait::ForEveryone>);
});

}  // namespace
}  // namespace torchops::ops
