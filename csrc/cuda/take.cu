// Copies rows of a table, in the widest units that their alignment allows. Unlike ATen's gather,
// it survives a bad index.
#include "cuda/scatter.h"
#include "cuda/scatter_job.cuh"

namespace torchops::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kBatch = 8;
// Wide rows are copied a slab of columns at a time, so that more of a table stays in the cache.
constexpr int kSlabBytes = 1024;

// Widths and strides are in units. Without index values, row u comes from row u; without a table,
// it is zeros.
struct RowCopy {
  const char* op;
  KeyReader reader;
  FaultRecord* fault;
  Rows table, out;
  int64_t width;
  int slab_width, block_rows;
  unsigned blocks_per_slab;
  uint64_t poison[2];
};

template <typename Unit>
__device__ __noinline__ void copy_with_bad_index(const RowCopy& copy, Batch batch, int64_t column) {
  Unit poison;
  memcpy(&poison, copy.poison, sizeof(Unit));
  int64_t bad_row = -1;
#pragma unroll 1
  for (int i = 0; i < kBatch && batch.has(i); ++i) {
    const int64_t row = batch.first + i * batch.step;
    int64_t key[1];
    copy.reader.read_each({row}, key);
    if (key[0] < 0 && bad_row < 0) bad_row = row;
    *copy.out.at<Unit>(row, column) = key[0] < 0 ? poison : *copy.table.at<Unit>(key[0], column);
  }
  // The bad index may be the last of all, which a batch past the end reads but does not own.
  if (bad_row < 0 || column != 0) return;
  // One lane of a warp reports, since each attempt crosses the bus.
  if (static_cast<int>(threadIdx.x % kWarp) == __ffs(__activemask()) - 1) {
    report_fault(copy.fault, copy.reader.fault(copy.op, bad_row));
  }
}

// A thread copies one column of a batch of rows.
template <typename Unit>
__global__ __launch_bounds__(kThreads, 4) void copy_rows(const __grid_constant__ RowCopy copy) {
  const ScatterIndex& index = copy.reader.index();
  const int lane_row = threadIdx.x / copy.slab_width;
  const int64_t column =
      int64_t{blockIdx.x / copy.blocks_per_slab} * copy.slab_width + threadIdx.x % copy.slab_width;
  const Batch batch(
      int64_t{blockIdx.x % copy.blocks_per_slab} * copy.block_rows * kBatch + lane_row,
      copy.block_rows, index.updates());
  if (!batch.has(0) || lane_row >= copy.block_rows || column >= copy.width) return;

  int64_t keys[kBatch];
  if (!index.values) {
#pragma unroll
    for (int i = 0; i < kBatch; ++i) keys[i] = batch.first + batch.distance(i);
  } else if (!copy.reader.read(batch, keys)) {
    return copy_with_bad_index<Unit>(copy, batch, column);
  }
  Unit units[kBatch] = {};
  if (copy.table.data != nullptr) {
    const Unit* source = copy.table.at<Unit>(0, column);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) units[i] = source[keys[i] * copy.table.row_stride];
  }
  Unit* target = copy.out.at<Unit>(batch.first, column);
#pragma unroll
  for (int i = 0; i < kBatch; ++i, target += batch.step * copy.out.row_stride) {
    if (batch.has(i)) *target = units[i];
  }
}

// A row's elements as units of `bytes`, if they can be moved so.
bool regroup(Rows& rows, int element_bytes, int bytes) {
  if (rows.data == nullptr || bytes == element_bytes) return true;
  const int64_t stride_bytes = rows.row_stride * element_bytes;
  rows.row_stride = stride_bytes / bytes;
  return rows.column_stride == 1 && stride_bytes % bytes == 0 &&
         reinterpret_cast<uintptr_t>(rows.data) % bytes == 0;
}

}  // namespace

void take(const TakeProblem& problem, const Context& context) {
  const int element_bytes = size_of(problem.dtype);
  for (int bytes = sizeof(uint4);; bytes /= 2) {
    Rows table = problem.table;
    Rows out = problem.out;
    if (problem.width * element_bytes % bytes != 0 || !regroup(table, element_bytes, bytes) ||
        !regroup(out, element_bytes, bytes)) {
      continue;
    }
    const int64_t width = problem.width * element_bytes / bytes;
    const uint64_t poison = poison_bits(problem.dtype);
    const int64_t slabs = ceil_div(width, lesser(kThreads, kSlabBytes / bytes));
    const auto slab_width = static_cast<int>(ceil_div(width, slabs));
    const int block_rows = kThreads / slab_width;
    const auto blocks_per_slab =
        static_cast<unsigned>(ceil_div(problem.index.updates(), block_rows * kBatch));
    const RowCopy copy{
        problem.op, KeyReader(problem.index), context.fault,   table, out, width, slab_width,
        block_rows, blocks_per_slab,          {poison, poison}};
    const Grid grid{dim3(blocks_per_slab * slabs), kThreads};
    switch (bytes) {
      case 1:
        return launch<copy_rows<uint8_t>>(context, grid, copy);
      case 2:
        return launch<copy_rows<uint16_t>>(context, grid, copy);
      case 4:
        return launch<copy_rows<uint32_t>>(context, grid, copy);
      case 8:
        return launch<copy_rows<uint64_t>>(context, grid, copy);
      default:
        return launch<copy_rows<uint4>>(context, grid, copy);
    }
  }
}

void copy_target(const ScatterJob& job, const Context& context) {
  if (job.self.data == job.out.data) return;
  take({job.op, job.dtype, job.width, {.length = job.index.keys()}, job.self, job.out}, context);
}

}  // namespace torchops::cuda
