#include "cuda/sample/plan.h"

#include "core/numeric/bounded_sum.h"

namespace torchops::cuda {

// Eight vectors of float32 fill a cache line.
ChannelStrips::ChannelStrips(int64_t channels)
    : lane_bits(lesser(bit_width(static_cast<uint64_t>(channels - 1) / kSampleVector), 3)),
      strips(static_cast<int>(ceil_div(channels, kSampleVector << lane_bits))) {}

CellsPlan plan_cells(const GridSampleProblem& problem) {
  const ChannelStrips channels(problem.channels);
  const int64_t cells = problem.images * problem.pixels;
  const int64_t points = problem.images * problem.points;
  int64_t neighbours = points;  // of all pixels together, at most
  for (int axis = 0; axis < problem.dims; ++axis) neighbours *= problem.reach();
  const int64_t full_chunks = neighbours / kNeighboursPerChunk;
  const int64_t max_chunks = full_chunks + lesser(cells, neighbours / kMaxShortNeighbours);
  // A pixel of several chunks has at most one that is not full.
  const int64_t max_partials = full_chunks + lesser(cells, full_chunks);
  const int64_t sum_bytes =
      problem.dtype == DType::Float64 ? sizeof(BoundedSum<double>) : sizeof(BoundedSum<float>);

  int64_t used = 0;
  const auto reserve = [&used](int64_t count, int64_t bytes) {
    const int64_t offset = used;
    used += round_up(count * bytes, 256);
    return offset;
  };
  return {.channels = channels,
          .max_chunks = max_chunks,
          .counters = reserve(2, sizeof(int)),
          .arrivals = reserve(max_partials * channels.strips, sizeof(int)),
          .bounds = reserve(cells + 1, sizeof(int)),
          .points = reserve(points, sizeof(int)),
          // CUB's scan keeps a few bytes for each thousand items or so, and checks this size.
          .scan = reserve(cells / 16 + 8192, 1),
          .chunks = reserve(max_chunks, sizeof(LongChunk)),
          .partials = reserve(max_partials * problem.channels, sum_bytes),
          .scratch_bytes = used};
}

}  // namespace torchops::cuda
