#include <algorithm>
#include <bit>
#include <mutex>
#include <utility>
#include <vector>

#include "cuda/reduce/job.cuh"
#include "cuda/reduce/reduce.h"

namespace torchops::cuda {
namespace {

// Which of the device's arrival counters belong to this stream, or -1 for none. A graph gets none,
// since it may be replayed on any stream.
int stream_slot(const Context& context) {
  cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
  check(cudaStreamIsCapturing(context.stream, &capture));
  if (capture != cudaStreamCaptureStatusNone) return -1;
  std::pair<int, unsigned long long> key{context.device, 0};
  check(cudaStreamGetId(context.stream, &key.second));

  static std::mutex mutex;
  static std::vector<decltype(key)> streams;
  const std::scoped_lock lock(mutex);
  const auto slot = static_cast<int>(std::ranges::find(streams, key) - streams.begin());
  if (slot == kMaxCountingStreams) return -1;
  if (slot == std::ssize(streams)) streams.push_back(key);
  return slot;
}

int power_of_two_threads(int64_t wanted) {
  return static_cast<int>(
      std::bit_ceil(static_cast<unsigned>(lesser<int64_t>(wanted, kReduceThreads))));
}

void prepare_splits(ReduceJob& job, const ReducePlan& plan, void* scratch, const Context& context) {
  job.partials = scratch;
  if (plan.last_block_merges) job.stream_slot = stream_slot(context);
  const bool in_kernel = job.stream_slot >= 0;
  if (plan.needs_proof && !(in_kernel && plan.last_block_redoes)) {
    job.pending = static_cast<char*>(scratch) + plan.pending_offset;
  }
  // A launch has blocks to spare, so it gives each output more lanes.
  const int lanes = power_of_two_threads(ceil_div(job.grid.splits(), kPartialsPerLane));
  const int64_t tile = lesser<int64_t>(job.grid.outputs_per_block, job.problem.outputs);
  const int width = in_kernel ? power_of_two_threads(tile) : kReduceThreads / lanes;
  job.merge_width = ThreadCount::of(width);
  job.merge_lanes = lesser(lanes, kReduceThreads / width);
}

}  // namespace

void reduce(const ReduceProblem& problem, const ReducePlan& plan, void* scratch,
            const Context& context) {
  if (plan.kernel == ReduceKernel::ProductTree) {
    return reduce_product(problem, plan, scratch, context);
  }
  ReduceJob job{problem, plan.grid, TermCast::of(problem), size_of(problem.out_type),
                1.0 / static_cast<double>(problem.terms)};
  if (plan.takes_words) {
    job.takes_words = true;
    job.out_bytes *= kWordBytes / job.cast.bytes;
    job.problem = in_words(problem);
  }
  std::swap(job.problem.reduced.axes[0], job.problem.reduced.axes[plan.run_axis]);
  if (plan.grid.splits() > 1) prepare_splits(job, plan, scratch, context);

  if (problem.reduction == Reduction::LogSumExp) return reduce_logsumexp(job, plan.kernel, context);
  if (is_statistic(problem.reduction)) {
    return visit_float(problem.in_type,
                       [&]<typename T>(T) { reduce_spread<T>(job, plan.kernel, context); });
  }
  if (plan.kernel == ReduceKernel::ShortRows) {
    reduce_short_rows(job, context);
  } else if (plan.kernel == ReduceKernel::Rows) {
    reduce_rows(job, context);
  } else if (plan.kernel == ReduceKernel::ShortColumns) {
    reduce_short_columns(job, context);
  } else if (plan.kernel == ReduceKernel::Layers) {
    reduce_layers(job, context);
  } else if (plan.kernel == ReduceKernel::Columns) {
    reduce_columns(job, context);
  } else {
    reduce_strided(job, context);
  }
  if (job.partials != nullptr && job.stream_slot < 0) merge_splits(job, context);
  if (job.pending != nullptr) redo_splits(job, context);
}

}  // namespace torchops::cuda
