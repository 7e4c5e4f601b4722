// Copies rows of a table, in the widest units that their alignment allows. Unlike ATen's gather,
// it survives a bad index.
#include "cuda/scatter.h"
#include "cuda/scatter_job.cuh"

namespace torchops::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kBatch = 4;

// Widths and strides are in units. Without index values, row u comes from row u; without a table,
// it is zeros.
struct RowCopy {
  const char* op;
  KeyReader reader;
  FaultRecord* fault;
  Rows table, out;
  int64_t width;
  Divisor by_width;
  uint64_t poison[2];
};

// A block takes kThreads × kBatch consecutive units.
template <typename Unit>
__global__ __launch_bounds__(kThreads) void copy_rows(const __grid_constant__ RowCopy copy) {
  const ScatterIndex& index = copy.reader.index();
  const Batch batch(int64_t{blockIdx.x} * kThreads * kBatch + threadIdx.x, kThreads,
                    index.updates() * copy.width);
  if (!batch.has(0)) return;
  int64_t rows[kBatch];
  int64_t keys[kBatch];
#pragma unroll
  for (int i = 0; i < kBatch; ++i) {
    keys[i] = rows[i] = copy.by_width.divide(batch.first + batch.distance(i));
  }
  if (index.values) copy.reader.read_each(rows, keys);
  const auto column = [&](int i) { return batch.first + batch.distance(i) - rows[i] * copy.width; };

  Unit units[kBatch] = {};
  int64_t bad_row = -1;
#pragma unroll
  for (int i = kBatch - 1; i >= 0; --i) {
    if (keys[i] < 0) {
      memcpy(&units[i], copy.poison, sizeof(Unit));
      bad_row = rows[i];
    } else if (copy.table.data != nullptr) {
      units[i] = *copy.table.at<Unit>(keys[i], column(i));
    }
  }
#pragma unroll
  for (int i = 0; i < kBatch; ++i) {
    if (batch.has(i)) *copy.out.at<Unit>(rows[i], column(i)) = units[i];
  }
  // One lane of a warp reports, since each attempt crosses the bus.
  if (bad_row >= 0 && static_cast<int>(threadIdx.x % kWarp) == __ffs(__activemask()) - 1) {
    report_fault(copy.fault, copy.reader.fault(copy.op, bad_row));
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
    const RowCopy copy{problem.op, KeyReader(problem.index), context.fault,   table, out,
                       width,      Divisor(width),           {poison, poison}};
    const Grid grid{dim3(ceil_div(problem.index.updates() * width, kThreads * kBatch)), kThreads};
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
