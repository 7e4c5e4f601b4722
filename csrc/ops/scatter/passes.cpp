#include "ops/scatter/passes.h"

#include "core/problem/scatter_pass.h"
#include "core/problem/thresholds.h"
#include "ops/grouping/segments.h"
#include "ops/runtime/allocation.h"
#include "ops/runtime/for_each.h"
#include "ops/runtime/int_arrays.h"
#include "ops/runtime/memory_limits.h"
#include "ops/runtime/routing.h"
#include "ops/scatter/by_address.h"

namespace torchops::ops {
namespace {

// Two for each lane of a warp. Finishing an output merges them one by one.
constexpr int64_t kMaxPassReplicas = 64;
// Grouping a chunk of a product takes less than this for each update.
constexpr int64_t kGroupingBytesPerUpdate = 32;
// Chunks of a sum grow with the scratch only so that a test's small scratch reaches the carries.
constexpr int64_t kSummedUpdatesPerByte = 16;

// The sizes of every pass of one scatter.
struct PassSizes {
  int64_t keys, columns, replicas, chunk;
  int64_t accumulator_bytes;

  int64_t counts_bytes() const { return replicas * keys * int64_t{sizeof(uint64_t)}; }
  int64_t bytes() const { return counts_bytes() + replicas * keys * columns * accumulator_bytes; }
};

template <typename Reducer>
PassSizes pass_sizes(const StridedScatter& scatter) {
  using Items = PassItems<Reducer>;
  constexpr int64_t kEach = sizeof(typename Items::Accumulator);
  constexpr int64_t kCount = sizeof(uint64_t);
  const int64_t budget = max_pass_bytes();
  const int64_t columns = std::min(scatter.width, (budget - kCount) / kEach);
  const int64_t most_keys = budget / (columns * kEach + kCount);
  const int64_t keys = std::min(scatter.keys, most_keys);
  // The search for a position compares each term with the one true extreme.
  const bool may_replicate = !Items::kNeedsOrder && scatter.positions == nullptr;
  return {.keys = keys,
          .columns = columns,
          .replicas = may_replicate ? std::min(most_keys / keys, kMaxPassReplicas) : 1,
          .chunk = Items::kNeedsOrder ? budget / kGroupingBytesPerUpdate
                                      : std::min<int64_t>(budget * kSummedUpdatesPerByte,
                                                          ExactSum<double>::kAdditionsPerCarry),
          .accumulator_bytes = kEach};
}

PassSpan span_from(int64_t first, int64_t most, int64_t end) {
  return {first, std::min(most, end - first)};
}

template <typename Reducer>
class Passes {
 public:
  Passes(const StridedScatter& scatter, const Reducer& reducer, at::Device device)
      : sizes_(pass_sizes<Reducer>(scatter)), device_(device), items_{{}, reducer} {
    items_.pass.scatter = scatter;
  }

  void run() {
    ScatterPass& pass = items_.pass;
    const StridedScatter& scatter = pass.scatter;
    if (explain_only({"passes", 0, sizes_.bytes()})) return;
    const at::Tensor scratch = allocate_tensor({sizes_.bytes()}, at::kByte, device_);
    const at::Tensor flag = check_strided_indices(scatter, device_);
    pass.fault = fault_address(flag);
    pass.replicas = sizes_.replicas;
    pass.counts = static_cast<uint64_t*>(scratch.mutable_data_ptr());
    pass.accumulators = pass.counts + sizes_.replicas * sizes_.keys;
    const int64_t ranges = ceil_div(scatter.keys, sizes_.keys);
    write_in_parts(count_passes(scatter), [&](int64_t i) {
      pass.keys = span_from(i % ranges * sizes_.keys, sizes_.keys, scatter.keys);
      pass.columns = span_from(i / ranges * sizes_.columns, sizes_.columns, scatter.width);
      scratch.zero_();
      take_updates(PassStep::Add);
      if (scatter.positions != nullptr) take_updates(PassStep::Pick);
      run_step(PassStep::Finish, pass.outputs());
    });
  }

 private:
  void run_step(PassStep step, int64_t count, int64_t work_per_item = 1) {
    items_.pass.step = step;
    // A CPU thread keeps to one replica, and the lanes of a warp take one each.
    items_.pass.replica_run = device_.is_cpu() ? ceil_div(count, cpu::thread_count()) : 1;
    for_each(items_, count, ceil_div(thresholds::kCpuWorkPerThread, work_per_item), device_);
  }

  void take_updates(PassStep step) {
    ScatterPass& pass = items_.pass;
    for (int64_t first = 0; first < pass.scatter.updates; first += sizes_.chunk) {
      pass.chunk = span_from(first, sizes_.chunk, pass.scatter.updates);
      if constexpr (PassItems<Reducer>::kNeedsOrder) {
        multiply_by_chunk();
      } else {
        if (first > 0) run_step(PassStep::Carry, pass.replicas * pass.outputs());
        run_step(step, pass.chunk.count * pass.strips(), pass.columns.count / pass.strips());
      }
    }
  }

  void multiply_by_chunk() {
    ScatterPass& pass = items_.pass;
    const at::Tensor keys = allocate_tensor({pass.chunk.count}, at::kInt, device_);
    pass.chunk_keys = keys.mutable_data_ptr<int32_t>();
    run_step(PassStep::ListKeys, pass.chunk.count);
    const GroupedIndex grouped = group_index(pass.scatter.op, keys, pass.keys.count + 1);
    pass.chunk_groups = {int_array(grouped.offsets), int_array(grouped.order)};
    run_step(PassStep::Multiply, pass.outputs());
  }

  PassSizes sizes_;
  at::Device device_;
  PassItems<Reducer> items_;
};

}  // namespace

int64_t count_passes(const StridedScatter& scatter) {
  const PassSizes sizes = visit_pass_reducer(
      scatter, [&]<typename Reducer>(const Reducer&) { return pass_sizes<Reducer>(scatter); });
  return ceil_div(scatter.keys, sizes.keys) * ceil_div(scatter.width, sizes.columns);
}

void scatter_in_passes(const StridedScatter& scatter, at::Device device) {
  visit_pass_reducer(scatter, [&](const auto& reducer) { Passes(scatter, reducer, device).run(); });
}

}  // namespace torchops::ops
