// A row of input pixels is cut into strips, whose columns are summed side by side in vectors. A
// strip's taps along the width are listed once, and serve every row that a thread takes.
#include "cpu/resample/resample.h"

#include <algorithm>
#include <ranges>
#include <vector>

#include "cpu/common/sum_lanes.h"
#include "cpu/common/upward.h"
#include "cpu/common/workers.h"

namespace torchops::cpu {
namespace {

using resample::Job;
using resample::Pixel;
using resample::Readers;
using resample::Terms;

// These keep a strip's sums and taps in the first-level cache. One column may have more taps.
constexpr int64_t kMaxStripColumns = 256;
constexpr int64_t kMaxStripTaps = 1024;
// Shorter runs of taps are read one by one.
constexpr int64_t kMinVectorTaps = 8;
// Enough that threads finish together, while each list of taps still serves many rows.
constexpr int64_t kTasksPerWorker = 4;

// Channels count among the columns if they are last in memory, and otherwise among the rows.
class RowsAndColumns {
 public:
  explicit RowsAndColumns(const Job& job)
      : job_(&job), column_channels_(job.channels_last() ? job.channels : 1) {}

  int64_t columns() const { return job_->axes[2].inputs * column_channels_; }
  int64_t rows() const {
    return job_->images * (job_->channels / column_channels_) * job_->axes[0].inputs *
           job_->axes[1].inputs;
  }

  Pixel start_of_row(int64_t row) const {
    const int64_t slice = row / job_->axes[1].inputs;
    const int64_t plane = slice / job_->axes[0].inputs;
    const int64_t channels = job_->channels / column_channels_;
    return {plane / channels,
            plane % channels,
            {static_cast<int>(slice % job_->axes[0].inputs),
             static_cast<int>(row % job_->axes[1].inputs), 0}};
  }

  Pixel in_column(Pixel start, int64_t column) const {
    start.channel += column % column_channels_;
    start.at[2] = static_cast<int>(column / column_channels_);
    return start;
  }

 private:
  const Job* job_;
  int64_t column_channels_;
};

struct Strip {
  Range columns;
  int64_t depth;  // the most taps along the width that one column has
};

std::vector<Strip> cut_into_strips(const Job& job, const RowsAndColumns& matrix) {
  std::vector<Strip> strips{Strip{}};
  for (int64_t column = 0; column < matrix.columns(); ++column) {
    const int64_t taps = job.tables[2].readers[matrix.in_column({}, column).at[2]].count;
    const int64_t size = strips.back().columns.size();
    if (size == kMaxStripColumns ||
        (size > 0 && (size + 1) * greater(strips.back().depth, taps) > kMaxStripTaps)) {
      strips.push_back({{column, column}, 0});
    }
    ++strips.back().columns.end;
    strips.back().depth = greater(strips.back().depth, taps);
  }
  return strips;
}

// Tap `k × columns + i` is the k-th of column `i`. Offsets are from the start of a row.
template <typename W>
struct StripTaps {
  std::vector<int64_t> grad_offsets;
  std::vector<W> weights;
  std::vector<BitsOf<W>> masks;  // all ones, or zero where a column has no such tap
  // The taps whose gradients follow each other in memory, as a pixel's channels may. Empty unless
  // such runs are long.
  std::vector<Range> runs;
  std::vector<int64_t> result_offsets;  // for each column

  StripTaps(const Job& job, const RowsAndColumns& matrix, Strip strip)
      : grad_offsets(static_cast<size_t>(strip.depth * strip.columns.size())),
        weights(grad_offsets.size(), 1),
        masks(grad_offsets.size()) {
    for (int64_t i = 0; i < strip.columns.size(); ++i) {
      const Pixel pixel = matrix.in_column({}, strip.columns.begin + i);
      const auto offset = [&](const resample::Images& images, int x) {
        return pixel.channel * images.channel_stride + images.offset(0, 0, x);
      };
      const int x = pixel.at[2];
      const Readers readers = job.tables[2].readers[x];
      for (int k = 0; k < readers.count; ++k) {
        const auto tap = static_cast<size_t>(k * strip.columns.size() + i);
        grad_offsets[tap] = offset(job.grad, readers[k]);
        weights[tap] = job.tables[2].weight<W>(readers[k], x);
        masks[tap] = ~BitsOf<W>{0};
      }
      result_offsets.push_back(offset(job.result, x));
    }
    find_runs();
  }

 private:
  void find_runs() {
    const int64_t* const offsets = grad_offsets.data();
    int64_t taps = 0;
    for (int64_t tap = 0; tap < std::ssize(masks); ++tap) {
      if (masks[static_cast<size_t>(tap)] == 0) continue;
      if (runs.empty() || runs.back().end != tap || offsets[tap] != offsets[tap - 1] + 1) {
        runs.push_back({tap, tap});
      }
      ++runs.back().end;
      ++taps;
    }
    if (taps < kMinVectorTaps * std::ssize(runs)) runs.clear();
  }
};

// The terms that one row of outputs gives to a strip. Those of missing taps stay zero.
template <typename T, typename W>
TORCHOPS_LANE_KERNEL void weigh_row(const StripTaps<W>& taps, Terms kind, W row_weight,
                                    const BitsOf<T>* row, W* terms) {
  const int64_t* const offsets = taps.grad_offsets.data();
  const W* const weights = taps.weights.data();
  const BitsOf<W>* const masks = taps.masks.data();
  for (const Range run : taps.runs) {
    const int64_t shift = offsets[run.begin] - run.begin;
    TORCHOPS_INDEPENDENT
    for (int64_t tap = run.begin; tap < run.end; ++tap) {
      const W grad = widened(from_bits<T>(row[tap + shift]));
      terms[tap] = tap_weight(kind, row_weight, weights[tap]) * grad;
    }
  }
  const int64_t gathered = taps.runs.empty() ? std::ssize(taps.weights) : 0;
  TORCHOPS_INDEPENDENT
  for (int64_t tap = 0; tap < gathered; ++tap) {
    const W grad = widened(from_bits<T>(row[offsets[tap]]));
    const W term = tap_weight(kind, row_weight, weights[tap]) * grad;
    terms[tap] = bit_cast<W>(to_bits(term) & masks[tap]);
  }
}

template <typename W>
using LaneOf = std::conditional_t<sizeof(W) == 8, SumLane<double>, UpwardLane>;

template <typename W>
TORCHOPS_LANE_KERNEL void add_to_columns(const W* terms, Strip strip, Lanes<LaneOf<W>> lanes) {
  const int64_t size = strip.columns.size();
  for (int64_t k = 0; k < strip.depth; ++k, terms += size) {
    TORCHOPS_INDEPENDENT
    for (int64_t i = 0; i < size; ++i) {
      auto lane = lanes.load(i);
      lane.add_real(terms[i]);
      lanes.store(i, lane);
    }
  }
}

// round_lanes assumes that a subnormal sum is exact in bfloat16, which float32 terms do not ensure.
TORCHOPS_VECTORIZED bool doubt_subnormals(Lanes<UpwardLane> lanes, int64_t size,
                                          uint16_t* results) {
  uint16_t failures = 0;
  TORCHOPS_INDEPENDENT
  for (int64_t i = 0; i < size; ++i) {
    const double magnitude = fabs(lanes.load(i).high);
    const uint16_t failure = magnitude > 0 && magnitude < 0x1p-126 ? kUnproved<BFloat16> : 0;
    results[i] |= failure;
    failures |= failure;
  }
  return failures == 0;
}

// Leaves kUnproved where a lane does not prove its result. Returns whether all do.
template <typename T>
bool round_columns(Lanes<LaneOf<MathType<T>>> lanes, int64_t size, BitsOf<T>* results) {
  if constexpr (std::is_same_v<T, double>) {
    return round_intervals<T>([&](int64_t i) { return lanes.load(i).bounded(); }, size, 1, results);
  } else {
    bool all_proved = round_lanes<T>(lanes, size, 1, results);
    if constexpr (std::is_same_v<T, BFloat16>) all_proved &= doubt_subnormals(lanes, size, results);
    return all_proved;
  }
}

template <typename T>
TORCHOPS_OUTLINE T redo(const Job& job, const Pixel& pixel) {
  ExactSum<MathType<T>> sum{};
  add_terms_exactly<T>(job, pixel, 0, 1, sum);
  return resample::round_terms<T>(sum);
}

// Adds the terms of the row that begins at `start`. `terms` has room for the strip's taps.
template <typename T, typename W>
void add_row(const Job& job, const Pixel& start, Strip strip, const StripTaps<W>& taps, W* terms,
             Lanes<LaneOf<W>> sums) {
  using Mode = std::conditional_t<sizeof(W) == 8, UsualArithmetic, RoundingUpward>;
  const Readers slices = job.tables[0].readers[start.at[0]];
  const Readers rows = job.tables[1].readers[start.at[1]];
  for (int i = 0; i < slices.count; ++i) {
    for (int j = 0; j < rows.count; ++j) {
      const Pixel output{start.image, start.channel, {slices[i], rows[j], 0}};
      const W row_weight = job.tables[0].weight<W>(slices[i], start.at[0]) *
                           job.tables[1].weight<W>(rows[j], start.at[1]);
      weigh_row<T>(taps, job.terms, row_weight, job.grad.at<BitsOf<T>>(output), terms);
      [[maybe_unused]] const Mode mode{};
      add_to_columns(terms, strip, sums);
    }
  }
}

template <typename T>
void sum_strip(const Job& job, const RowsAndColumns& matrix, Strip strip, Range rows) {
  using W = MathType<T>;
  using Sums = Lanes<LaneOf<W>>;
  const StripTaps<W> taps(job, matrix, strip);
  const int64_t size = strip.columns.size();
  std::vector<W> terms(taps.weights.size());
  alignas(64) double words[Sums::words_for(kMaxStripColumns)];
  const Sums sums{words, Sums::stride_for(kMaxStripColumns)};
  BitsOf<T> results[kMaxStripColumns];
  const int64_t* const offsets = taps.result_offsets.data();
  const bool is_dense =
      std::ranges::equal(taps.result_offsets, std::views::iota(offsets[0], offsets[0] + size));

  Pixel start = matrix.start_of_row(rows.begin);
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    if (row == rows.begin || !job.tables[1].repeats_terms(start.at[1])) {
      sums.fill(size, {});
      add_row<T>(job, start, strip, taps, terms.data(), sums);
      const bool all_proved = round_columns<T>(sums, size, results);
      for (int64_t i = 0; !all_proved && i < size; ++i) {
        if (results[i] != kUnproved<T>) continue;
        results[i] = to_bits(redo<T>(job, matrix.in_column(start, strip.columns.begin + i)));
      }
    }
    auto* const out = job.result.at<BitsOf<T>>(start);
    if (is_dense) {
      std::copy_n(results, size, out + offsets[0]);
    } else {
      for (int64_t i = 0; i < size; ++i) out[offsets[i]] = results[i];
    }
    if (++start.at[1] == job.axes[1].inputs) start = matrix.start_of_row(row + 1);
  }
}

template <typename W>
void fill_table(const resample::Axis& axis, const resample::AxisTable& table) {
  // An entry costs about as much as this many terms.
  constexpr int64_t kEntryWork = 32;
  parallel_for(greater(axis.inputs, axis.outputs), thresholds::kCpuParallelMinWork / kEntryWork,
               [&](int64_t begin, int64_t end) {
                 for (int64_t i = begin; i < end; ++i) table.fill<W>(axis, static_cast<int>(i));
               });
}

}  // namespace

void run_resample(const resample::Problem& problem) {
  const Buffer<char> memory(table_bytes(problem));
  const Job job = place_tables(problem, memory.data());
  int64_t work = job.images * job.channels;
  for (int a = 0; a < resample::kAxes; ++a) {
    (job.dtype == DType::Float64 ? fill_table<double> : fill_table<float>)(job.axes[a],
                                                                           job.tables[a]);
    work *= job.axes[a].inputs * typical_readers(job.axes[a]);
  }
  const RowsAndColumns matrix(job);
  const std::vector<Strip> strips = cut_into_strips(job, matrix);
  const int workers = workers_for(work, thread_count());
  const int64_t bands =
      lesser(matrix.rows(), ceil_div(kTasksPerWorker * (workers - 1) + 1, std::ssize(strips)));
  const auto sum = visit_float(job.dtype, []<typename T>(T) { return &sum_strip<T>; });
  run_tasks(bands * std::ssize(strips), workers, [&](int64_t task, int /*worker*/) {
    sum(job, matrix, strips[static_cast<size_t>(task / bands)],
        share_of(matrix.rows(), bands, task % bands));
  });
}

}  // namespace torchops::cpu
