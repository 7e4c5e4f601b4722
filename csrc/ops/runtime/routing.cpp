#include "ops/runtime/routing.h"

#include <atomic>
#include <mutex>
#include <set>
#include <utility>

namespace torchops::ops {
namespace {

std::atomic<const std::string*> forced_name{nullptr};
std::mutex runs_mutex;
std::map<std::string_view, int64_t> runs_while_forced;  // Strategies have static names.
thread_local bool explaining = false;
thread_local std::optional<PlanSummary> explained;

}  // namespace

std::string_view forced_strategy() {
  const std::string* name = forced_name.load(std::memory_order_acquire);
  return name == nullptr ? std::string_view() : *name;
}

void force_strategy(const std::string& name) {
  // Names are kept for good, since another thread may still be reading the last one.
  static std::mutex mutex;
  static std::set<std::string> names;
  const std::scoped_lock lock(mutex);
  forced_name.store(&*names.insert(name).first, std::memory_order_release);
}

std::map<std::string_view, int64_t> forced_runs() {
  const std::scoped_lock lock(runs_mutex);
  return runs_while_forced;
}

bool explain_only(const PlanSummary& plan) {
  if (!explaining) {
    if (!forced_strategy().empty()) {
      const std::scoped_lock lock(runs_mutex);
      ++runs_while_forced[plan.strategy];
    }
    return false;
  }
  const PlanSummary earlier = explained.value_or(PlanSummary{});
  explained = {plan.strategy, earlier.launches + plan.launches,
               earlier.scratch_bytes + plan.scratch_bytes};
  return true;
}

void begin_explaining() { explaining = true; }

std::optional<PlanSummary> end_explaining() {
  explaining = false;
  return std::exchange(explained, std::nullopt);
}

}  // namespace torchops::ops
