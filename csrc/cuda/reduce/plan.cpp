#include "cuda/reduce/plan.h"

#include <algorithm>
#include <array>
#include <bit>
#include <charconv>
#include <optional>

#include "core/numeric/bounded_sum.h"
#include "core/numeric/exact_moments.h"
#include "core/numeric/exp_sum.h"
#include "cuda/reduce/strategies.h"

namespace torchops {
namespace {

// Cutoffs, set on an H100 with `./dev sweep --family reduce`.

// Below this, a row has too few 16-byte packs to repay a team of lanes.
constexpr int64_t kRowsMinBytes = 64;
// The ends of a misaligned row are read element by element, which shows up to here.
constexpr int64_t kMisalignedRowsMinBytes = 512;
// Staged rows are read element by element throughout, so narrow types leave them sooner.
constexpr int64_t kMisalignedRowsMinTerms = 128;
// A thread's share of a row, in batches of loads, before a second lane is worth its setup.
constexpr int64_t kRowsMinBatches = 2;
// A thread's share of a long row, in batches of loads. Longer shares leave a ragged last wave.
constexpr int64_t kRowsMaxBatches = 8;
// With this many waves of blocks, the last one hardly shows.
constexpr int64_t kRowsWaves = 8;
// A thread's share of a staged row, in bytes.
constexpr int64_t kShortRowsLaneBytes = 64;
// A split costs one or two more launches, which is the latency of about this many batches.
constexpr int64_t kUnsplitMaxBatches = 8;
// Each thread of a split block has at least this many batches to repay its merges.
constexpr int64_t kSplitMinBatches = 2;
// If one wave of blocks would fill less than this share of the device, take several waves.
constexpr int64_t kOneWaveMinPercent = 85;
constexpr int64_t kSplitWaves = 4;
// Shorter blocks do not repay the launches that this adds.
constexpr int64_t kSplitWavesMinBatches = 24;
// More outputs would need too much scratch for that.
constexpr int64_t kSplitWavesMaxOutputs = 1 << 15;
// One block merges this many partial results in about the time of a launch.
constexpr int64_t kLastBlockMaxPartials = 8192;
// One block redoes this many terms in less than ten times the call's usual time.
constexpr int64_t kLastBlockMaxRedoTerms = 1 << 18;
// Reading this much takes no longer than launching, so fewer launches beat more blocks.
constexpr int64_t kHostBoundMaxBytes = int64_t{32} << 20;
// With more terms, the strided kernel has enough loads in flight for one output a thread.
constexpr int64_t kShortColumnsMaxTerms = 12;
// Where few outputs are neighbours, the strided kernel also has lanes to merge.
constexpr int64_t kNarrowShortColumnsMaxTerms = 64;
// Four float64 sums leave a thread few registers for its loads.
constexpr int64_t kDoubleShortColumnsMaxTerms = 7;
// With fewer outputs, short_columns leaves most of the device idle while it loops.
constexpr int64_t kNarrowShortColumnsMinOutputs = 1 << 16;
// A warp across the columns reads whole cache lines.
constexpr int kColumnsMinWidth = 32;
// Misaligned columns share their edge sectors with the next tile, so their tiles are wider.
constexpr int kStridedMinWidth = 256;
// With fewer of a block's threads at work, their loads leave memory idle.
constexpr int kBusyBlockMinThreads = 192;
// Narrow types have the fewest bytes in flight, so they then give up the wide tile.
constexpr int kNarrowStridedWidth = 64;
// A tile this wide uses most of the lines that it touches.
constexpr int64_t kWholeLinesMinBytes = 512;
// An input this small comes from L2, where tiles one sector wide are fast enough to avoid a split.
constexpr int64_t kNarrowTilesMaxBytes = int64_t{8} << 20;
// Several reduced axes with a shorter innermost run are walked along their longest instead.
constexpr int64_t kStridedMinRun = 8;

constexpr int64_t kWarpLanes = 1 << kWarpBits;
constexpr int64_t kScratchAlignment = 256;
constexpr int64_t kMaxSplits = 65535;  // CUDA's limit on a grid's y and z
constexpr int64_t kMaxPerSplit = 1 << 30;

struct StrategyName {
  std::string_view name;
  ReduceKernel kernel;
  bool split;
};

constexpr std::array<StrategyName, 10> kStrategies{{
    {"short_rows", ReduceKernel::ShortRows, false},
    {"rows", ReduceKernel::Rows, false},
    {"split_rows", ReduceKernel::Rows, true},
    {"short_columns", ReduceKernel::ShortColumns, false},
    {"layers", ReduceKernel::Layers, false},
    {"columns", ReduceKernel::Columns, false},
    {"split_columns", ReduceKernel::Columns, true},
    {"strided", ReduceKernel::Strided, false},
    {"split_strided", ReduceKernel::Strided, true},
    {"product_tree", ReduceKernel::ProductTree, false},
}};

// What a forced strategy fixes; 0 is left to the planner.
struct Request {
  std::optional<StrategyName> strategy;
  int64_t lanes = 0, splits = 0, width = 0;
};

Request parse_request(std::string_view forced) {
  Request request;
  if (forced.empty()) return request;
  const std::string_view name = forced.substr(0, forced.find(':'));
  const auto* found = std::ranges::find(kStrategies, name, &StrategyName::name);
  if (found == kStrategies.end()) return request;
  request.strategy = *found;
  const char* next = forced.data() + name.size();
  const char* const end = forced.data() + forced.size();
  for (int64_t* number : {&request.lanes, &request.splits, &request.width}) {
    if (next != end) next = std::from_chars(next + 1, end, *number).ptr;
  }
  return request;
}

int64_t floor_power_of_two(int64_t n) {
  return static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(greater<int64_t>(n, 1))));
}

int64_t ceil_power_of_two(int64_t n) {
  return static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(n)));
}

// Of a partial result, and of an exact accumulator if results need a proof.
template <typename Wide>
std::pair<int64_t, int64_t> accumulator_bytes(const ReduceProblem& problem) {
  if (problem.reduction == Reduction::LogSumExp) return {sizeof(ExpSum<Wide>), 0};
  if (is_statistic(problem.reduction)) return {sizeof(Moments<Wide>), sizeof(ExactMoments<Wide>)};
  if (is_sum(problem.reduction) && is_floating(problem.out_type)) {
    return {sizeof(BoundedSum<Wide>), sizeof(ExactSum<Wide>)};
  }
  return {sizeof(BoundedSum<float>), 0};  // No other partial result is larger.
}

class Planner {
 public:
  Planner(const ReduceProblem& problem, DeviceLimits limits, std::string_view forced)
      : problem_(problem),
        bytes_(size_of(problem.in_type)),
        resident_blocks_(int64_t{limits.multiprocessors} *
                         lesser(kReduceBlocksPerMultiprocessor,
                                limits.threads_per_multiprocessor / kReduceThreads)),
        resident_threads_(resident_blocks_ * kReduceThreads),
        request_(parse_request(forced)) {
    if (can_take_words()) {
      plan_.takes_words = true;
      problem_ = in_words(problem);
      bytes_ = kWordBytes;
    }
    if (request_.strategy && !can_run(request_.strategy->kernel)) request_ = {};
  }

  ReducePlan plan() {
    if (problem_.reduction == Reduction::Prod) {
      plan_product();
      return plan_;
    }
    plan_.kernel = request_.strategy ? request_.strategy->kernel : choose_kernel();
    if (plan_.kernel == ReduceKernel::ShortRows) {
      plan_short_rows();
    } else if (plan_.kernel == ReduceKernel::Rows) {
      plan_rows();
    } else if (plan_.kernel == ReduceKernel::ShortColumns) {
      plan_whole_outputs(kShortColumnsPerThread);
    } else if (plan_.kernel == ReduceKernel::Layers) {
      plan_whole_outputs(kPackBytes / bytes_);
    } else {
      plan_columns();
    }
    summarize();
    return plan_;
  }

 private:
  int64_t input_bytes() const { return problem_.outputs * problem_.terms * bytes_; }

  int64_t tile_outputs() const {
    return lesser<int64_t>(plan_.grid.outputs_per_block, problem_.outputs);
  }

  int64_t run_bytes() const { return problem_.reduced[0].size * bytes_; }

  // Whether the input starts, and all its axes but `packed` step, on multiples of `pack_bytes`.
  bool is_aligned(const Axis& packed, int64_t pack_bytes) const {
    auto steps = static_cast<int64_t>(reinterpret_cast<uintptr_t>(problem_.in));
    for (const Axes* axes : {&problem_.kept, &problem_.reduced}) {
      for (int i = 0; i < axes->count; ++i) {
        const Axis& axis = (*axes)[i];
        steps |= (&axis == &packed ? axis.size : axis.size > 1 ? axis.stride : 0) * bytes_;
      }
    }
    return (steps & (pack_bytes - 1)) == 0;
  }

  bool can_take_words() const {
    const Axis& kept = problem_.kept[0];
    return problem_.reduction >= Reduction::Amax && problem_.reduction <= Reduction::All &&
           bytes_ < kWordBytes && kept.stride == 1 && kept.out_stride == 1 &&
           is_aligned(kept, kWordBytes) &&
           reinterpret_cast<uintptr_t>(problem_.out) % kWordBytes == 0;
  }

  bool has_layers() const {
    const Axes& kept = problem_.kept;
    auto out_steps = static_cast<int64_t>(reinterpret_cast<uintptr_t>(problem_.out));
    for (int i = 1; i < kept.count; ++i) out_steps |= kept[i].out_stride * bytes_;
    const bool adds_plainly =
        problem_.reduction == Reduction::Sum || problem_.reduction == Reduction::Mean;
    return adds_plainly && is_floating(problem_.in_type) && bytes_ <= kWordBytes &&
           problem_.out_type == problem_.in_type && problem_.reduced.count == 1 &&
           problem_.terms > 1 && problem_.terms <= kMaxLayers && kept[0].stride == 1 &&
           kept[0].out_stride == 1 && is_aligned(kept[0], kPackBytes) &&
           out_steps % kPackBytes == 0;
  }

  bool can_run(ReduceKernel kernel) const {
    // Products have one kernel, which runs nothing else.
    const bool is_product = problem_.reduction == Reduction::Prod;
    if (is_product || kernel == ReduceKernel::ProductTree)
      return is_product && kernel == ReduceKernel::ProductTree;
    if (kernel == ReduceKernel::Strided) return true;
    if (needs_cast(problem_)) return false;
    if (kernel == ReduceKernel::Layers) return has_layers();
    const Axis& kept = problem_.kept[0];
    if (kernel == ReduceKernel::Columns) {
      return kept.stride == 1 && is_aligned(kept, int64_t{columns_per_thread(bytes_)} * bytes_);
    }
    if (plan_.takes_words) return false;
    if (kernel == ReduceKernel::ShortColumns) {
      return problem_.reduced.count == 1 && problem_.terms <= kMaxPerSplit;
    }
    if (problem_.reduced[0].stride != 1) return false;
    return kernel == ReduceKernel::Rows ||
           (problem_.reduced.count == 1 && problem_.kept.count == 1 &&
            (kept.size == 1 || kept.stride == problem_.terms) && run_bytes() <= kStagedBytes);
  }

  ReduceKernel choose_kernel() const {
    using enum ReduceKernel;
    if (can_run(Rows)) {
      const bool aligned = is_aligned(problem_.reduced[0], kPackBytes);
      if (run_bytes() >= (aligned ? kRowsMinBytes : kMisalignedRowsMinBytes) ||
          problem_.reduced[0].size >= kMisalignedRowsMinTerms) {
        return Rows;
      }
      if (can_run(ShortRows)) return ShortRows;
    }
    if (can_run(Layers)) return Layers;
    if (can_run(Columns)) return Columns;
    const bool narrow = !problem_.is_along_rows() && problem_.kept[0].size < kWarpLanes &&
                        problem_.outputs >= kNarrowShortColumnsMinOutputs;
    int64_t most_terms = narrow ? kNarrowShortColumnsMaxTerms : kShortColumnsMaxTerms;
    const bool adds = is_sum(problem_.reduction) || is_statistic(problem_.reduction);
    if (adds && problem_.out_type == DType::Float64) {
      most_terms = kDoubleShortColumnsMaxTerms;
    }
    return can_run(ShortColumns) && problem_.terms <= most_terms ? ShortColumns : Strided;
  }

  void plan_whole_outputs(int per_thread) {
    plan_.grid.teams = kReduceThreads;
    plan_.grid.outputs_per_block = kReduceThreads * per_thread;
    plan_.grid.tiles = ceil_div(problem_.outputs, plan_.grid.outputs_per_block);
  }

  void plan_short_rows() {
    const int64_t wanted = ceil_div(run_bytes(), kShortRowsLaneBytes);
    const int64_t lanes =
        lesser(ceil_power_of_two(request_.lanes > 0 ? request_.lanes : wanted), kWarpLanes);
    ReduceGrid& grid = plan_.grid;
    grid.term_lanes = ThreadCount::of(lanes);
    grid.teams = static_cast<int>(kReduceThreads / lanes);
    // Whole rounds of the teams, and no more than spreads a small input over the device.
    const int64_t fitting = kStagedBytes / run_bytes();
    const int64_t rounds =
        lesser(fitting / grid.teams, ceil_div(problem_.outputs, grid.teams * resident_blocks_));
    grid.outputs_per_block = static_cast<int>(rounds == 0 ? fitting : rounds * grid.teams);
    grid.tiles = ceil_div(problem_.outputs, grid.outputs_per_block);
  }

  void plan_rows() {
    const int64_t batch = kRowsBatch * kPackBytes / bytes_;
    const int64_t run_batches = ceil_div(problem_.reduced[0].size, batch);
    const int64_t batches = run_batches * problem_.runs();
    const int64_t coalescing =
        lesser(floor_power_of_two(ceil_div(run_batches, kRowsMinBatches)), kWarpLanes);
    // More lanes shorten a long share, fill a device that has few rows, or shorten the last wave.
    const int64_t filling = ceil_div(resident_threads_, problem_.outputs);
    const int64_t wanted =
        std::max({ceil_div(batches, kRowsMaxBatches), lesser(batches, filling),
                  floor_power_of_two(lesser(batches / kRowsMinBatches,
                                            kRowsWaves * resident_threads_ / problem_.outputs))});
    const int64_t lanes = lesser<int64_t>(
        ceil_power_of_two(request_.lanes > 0 ? request_.lanes : greater(wanted, coalescing)),
        kReduceThreads);
    const int64_t term_lanes = lesser(
        lanes, greater(coalescing, ceil_power_of_two(ceil_div(run_batches, kRowsMaxBatches))));
    const int64_t run_lanes = lesser(lanes / term_lanes, floor_power_of_two(problem_.runs()));
    lay_out(1, lanes / run_lanes, run_lanes, 1, batch);
  }

  // Serves the strided kernel too, which is the columns kernel with packs of one.
  void plan_columns() {
    const bool packed = plan_.kernel == ReduceKernel::Columns;
    const int pack = packed ? columns_per_thread(bytes_) : 1;
    const int64_t batch = loads_per_batch(needs_cast(problem_) ? 8 : pack * bytes_);
    const Axes& reduced = problem_.reduced;
    const bool along = !packed && problem_.is_along_rows();
    if (!along || reduced[0].size < kStridedMinRun) {
      const auto* longest =
          std::ranges::max_element(reduced.axes, reduced.axes + reduced.count, {}, &Axis::size);
      plan_.run_axis = static_cast<int>(longest - reduced.axes);
    }
    const int64_t run_batches = ceil_div(reduced[plan_.run_axis].size, batch);
    const int64_t runs = problem_.terms / reduced[plan_.run_axis].size;
    const int64_t batches = run_batches * runs;
    const int64_t packs = problem_.outputs / pack;

    // Outputs that lie side by side in memory, then lanes enough for a warp to read whole lines.
    const int64_t adjacent = along ? 1 : problem_.kept[0].size / pack;
    const int64_t coalescing = adjacent < kWarpLanes ? ceil_div(kWarpLanes, adjacent) : 1;
    const int64_t filling = ceil_div(resident_threads_, packs);
    int64_t lanes =
        greater(lesser(coalescing, ceil_div(batches, kRowsMinBatches)), lesser(filling, batches));
    int64_t width = lesser<int64_t>(adjacent, packed ? kColumnsMinWidth : kStridedMinWidth);
    if (bytes_ < kWordBytes && kReduceThreads / width * width < kBusyBlockMinThreads) {
      width = kNarrowStridedWidth;
    }
    if (input_bytes() <= kNarrowTilesMaxBytes) {
      const int64_t unsplit_width =
          floor_power_of_two(kReduceThreads / ceil_div(batches, kUnsplitMaxBatches));
      if (unsplit_width * pack * bytes_ >= kSectorBytes) width = lesser(width, unsplit_width);
    }
    if (request_.width > 0) width = lesser<int64_t>(request_.width, kReduceThreads);
    lanes = lesser(request_.lanes > 0 ? request_.lanes : lanes, kReduceThreads / width);
    if (width >= kWarpLanes && request_.width == 0) {
      // Teams side by side are one wider team; a power of two of lanes leaves no thread over.
      if (width < adjacent) lanes = floor_power_of_two(lanes);
      if (width < adjacent || (lanes == 1 && (packed || filling == 1)))
        width = kReduceThreads / lanes;
    }
    plan_.grid.reads_whole_lines =
        problem_.kept[0].stride == 1 &&
        (width * bytes_ >= kWholeLinesMinBytes || reduced[plan_.run_axis].stride == width);
    const int64_t run_lanes = lesser(runs, greater<int64_t>(lanes / run_batches, 1));
    lay_out(width, lanes / run_lanes, run_lanes, pack, batch);
  }

  // Fills in the grid. A batch is `batch` terms of a run, and a thread takes `pack` outputs.
  void lay_out(int64_t width, int64_t term_lanes, int64_t run_lanes, int pack, int64_t batch) {
    ReduceGrid& grid = plan_.grid;
    grid.width = ThreadCount::of(width);
    grid.term_lanes = ThreadCount::of(term_lanes);
    grid.run_lanes = ThreadCount::of(run_lanes);
    grid.teams = kReduceThreads / (grid.width.count * grid.lanes());
    grid.outputs_per_block = grid.teams * grid.width.count * pack;
    grid.tiles = ceil_div(problem_.outputs, grid.outputs_per_block);

    const int64_t run_terms = problem_.reduced[plan_.run_axis].size;
    const int64_t runs = problem_.terms / run_terms;
    const int64_t run_rounds = ceil_div(runs, run_lanes);
    const int64_t splits = choose_splits(run_rounds * ceil_div(run_terms, term_lanes * batch));
    grid.runs_per_split =
        static_cast<int>(lesser(ceil_div(run_rounds, splits) * run_lanes, kMaxPerSplit));
    grid.run_splits = static_cast<int>(ceil_div(runs, grid.runs_per_split));
    grid.runs_in_last_split = static_cast<int>((runs - 1) % grid.runs_per_split + 1);

    const int64_t terms = ceil_div(run_terms, greater<int64_t>(splits / grid.run_splits, 1));
    // Whole packs for each lane keep the splits as aligned as the run.
    const int64_t step = plan_.kernel == ReduceKernel::Rows ? kPackBytes / bytes_ : 1;
    grid.terms_per_split =
        static_cast<int>(round_up(lesser(terms, kMaxPerSplit), term_lanes * step));
    grid.term_splits = static_cast<int>(ceil_div(run_terms, grid.terms_per_split));
    grid.terms_in_last_split = static_cast<int>((run_terms - 1) % grid.terms_per_split + 1);
  }

  // One full wave of blocks, or else several, so that few are left to run alone.
  int64_t choose_splits(int64_t batches_per_thread) const {
    const int64_t tiles = plan_.grid.tiles;
    int64_t splits = lesser(resident_blocks_ / tiles, batches_per_thread / kSplitMinBatches);
    if (100 * splits * tiles < kOneWaveMinPercent * resident_blocks_ &&
        problem_.outputs <= kSplitWavesMaxOutputs) {
      const int64_t for_waves = kSplitWaves * resident_blocks_ / tiles;
      splits = greater(splits, lesser(for_waves, batches_per_thread / kSplitWavesMinBatches));
    }
    if (input_bytes() <= kHostBoundMaxBytes) {
      splits = lesser(splits, kLastBlockMaxPartials / tile_outputs());
    }
    splits = std::clamp<int64_t>(splits, 1, kMaxSplits);
    if (!request_.strategy) return batches_per_thread > kUnsplitMaxBatches ? splits : 1;
    if (!request_.strategy->split) return 1;
    return request_.splits > 0 ? lesser(request_.splits, kMaxSplits) : greater<int64_t>(splits, 2);
  }

  void summarize() {
    const int64_t splits = plan_.grid.splits();
    const auto* strategy = std::ranges::find_if(kStrategies, [&](const StrategyName& candidate) {
      return candidate.kernel == plan_.kernel && candidate.split == (splits > 1);
    });
    plan_.summary = {strategy->name, 1, 0};
    const bool has_whole_rows = splits == 1 && plan_.kernel <= ReduceKernel::Rows;
    plan_.reads_maxima = problem_.reduction == Reduction::LogSumExp && !has_whole_rows;
    if (splits == 1) return;
    const auto [partial_bytes, exact_bytes] = problem_.out_type == DType::Float64
                                                  ? accumulator_bytes<double>(problem_)
                                                  : accumulator_bytes<float>(problem_);
    const bool needs_proof = exact_bytes > 0;
    plan_.pending_offset = round_up(splits * problem_.outputs * partial_bytes, kScratchAlignment);
    plan_.needs_proof = needs_proof;
    plan_.last_block_merges =
        plan_.grid.tiles <= kMaxCountedTiles && splits * tile_outputs() <= kLastBlockMaxPartials;
    plan_.last_block_redoes =
        plan_.last_block_merges && problem_.terms * tile_outputs() <= kLastBlockMaxRedoTerms;
    if (!plan_.last_block_merges) ++plan_.summary.launches;
    if (needs_proof && !plan_.last_block_redoes) ++plan_.summary.launches;
    plan_.summary.scratch_bytes = plan_.pending_offset + problem_.outputs * exact_bytes;
  }

  // Each pass leaves its chunks' products as the rows of the next.
  void plan_product() {
    plan_.kernel = ReduceKernel::ProductTree;
    PlanSummary& summary = plan_.summary;
    summary = {"product_tree", 0, 0};
    const int64_t product_bytes = is_complex(problem_.out_type) ? 16 : 8;
    bool along = problem_.is_along_rows() || problem_.kept[0].size * bytes_ < kSectorBytes;
    for (int64_t factors = problem_.terms; summary.launches == 0 || factors > 1; along = true) {
      const int64_t batches = ceil_power_of_two(ceil_div(factors, kProductBatch));
      const int64_t lanes = along ? lesser(batches, kWarpLanes) : 1;
      const int64_t rounds = batches / lanes;
      const bool is_last =
          rounds <= kUnsplitMaxBatches || summary.launches == kMaxProductPasses - 1;
      const int64_t filling = ceil_power_of_two(2 * resident_threads_ / (problem_.outputs * lanes));
      const int64_t splits = is_last ? 1 : lesser(filling, rounds / kSplitMinBatches);
      const int64_t chunk = batches / splits * kProductBatch;
      factors = ceil_div(factors, chunk);
      plan_.passes[summary.launches++] = {static_cast<int>(lanes), chunk, factors,
                                          summary.scratch_bytes};
      if (factors == 1) break;
      summary.scratch_bytes +=
          round_up(problem_.outputs * factors * product_bytes, kScratchAlignment);
    }
  }

  ReduceProblem problem_;
  int bytes_;
  int64_t resident_blocks_, resident_threads_;
  Request request_;
  ReducePlan plan_{};
};

}  // namespace

ReduceProblem in_words(ReduceProblem problem) {
  const int elements = kWordBytes / size_of(problem.in_type);
  problem.in_type = problem.out_type = DType::UInt32;
  problem.outputs /= elements;
  problem.kept.axes[0].size /= elements;
  for (int i = 1; i < problem.kept.count; ++i) {
    problem.kept.axes[i].stride /= elements;
    problem.kept.axes[i].out_stride /= elements;
  }
  for (int i = 0; i < problem.reduced.count; ++i) problem.reduced.axes[i].stride /= elements;
  return problem;
}

StrategyList reduce_strategies() { return list_names(kStrategies); }

ReducePlan plan_reduce(const ReduceProblem& problem, DeviceLimits limits, std::string_view forced) {
  return Planner(problem, limits, forced).plan();
}

}  // namespace torchops
