// Moves square tiles through shared memory, so that both the reads and the writes are coalesced.
#include "core/numeric/portable.h"
#include "cuda/common/launch.cuh"
#include "cuda/common/transpose.h"

namespace torchops::cuda {
namespace {

constexpr int kTile = 64;
constexpr int kLinesAtOnce = 4;

template <typename Bits>
__global__ __launch_bounds__(kTile* kLinesAtOnce) void transpose_tiles(
    const TransposeProblem problem, unsigned row_tiles, unsigned column_tiles) {
  __shared__ Bits tile[kTile][kTile + 1];  // The padding spreads a column over the banks.
  const int64_t column = int64_t{blockIdx.x % column_tiles} * kTile;
  const int64_t row = int64_t{blockIdx.x / column_tiles % row_tiles} * kTile;
  const int64_t batch = blockIdx.x / column_tiles / row_tiles;
  const int64_t rows = problem.rows - row;
  const int64_t columns = problem.columns - column;
  const Bits* in = static_cast<const Bits*>(problem.in) + batch * problem.in_batch_stride +
                   column * problem.in_column_stride + row;
  Bits* out = static_cast<Bits*>(problem.out) + batch * problem.out_batch_stride +
              row * problem.out_row_stride + column;
  const int lane = threadIdx.x;

  Bits loaded[kTile / kLinesAtOnce] = {};
#pragma unroll
  for (int i = 0; i < kTile / kLinesAtOnce; ++i) {
    const int c = i * kLinesAtOnce + threadIdx.y;
    if (c < columns && lane < rows) loaded[i] = in[c * problem.in_column_stride + lane];
  }
#pragma unroll
  for (int i = 0; i < kTile / kLinesAtOnce; ++i)
    tile[i * kLinesAtOnce + threadIdx.y][lane] = loaded[i];
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kTile / kLinesAtOnce; ++i) {
    const int r = i * kLinesAtOnce + threadIdx.y;
    if (r < rows && lane < columns) out[r * problem.out_row_stride + lane] = tile[lane][r];
  }
}

}  // namespace

void transpose(const TransposeProblem& problem, const Context& context) {
  const auto row_tiles = static_cast<unsigned>(ceil_div(problem.rows, kTile));
  const auto column_tiles = static_cast<unsigned>(ceil_div(problem.columns, kTile));
  const Grid grid{static_cast<unsigned>(problem.batches) * row_tiles * column_tiles,
                  dim3(kTile, kLinesAtOnce)};
  visit_bits(problem.dtype, [&]<typename Bits>(Bits) {
    launch<transpose_tiles<Bits>>(context, grid, problem, row_tiles, column_tiles);
  });
}

}  // namespace torchops::cuda
