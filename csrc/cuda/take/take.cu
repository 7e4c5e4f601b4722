// Copies rows of a table, in the widest units that their alignment allows. Unlike ATen's gather,
// it survives a bad index. If a table larger than the cache is read several times over, the index
// is roughly sorted first, so that the reads stay in the cache and the writes are random instead.
#include "cuda/group/sorted.cuh"
#include "cuda/take/take.h"

namespace torchops::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kBatch = 8;
constexpr int kLineBatch = 2;

// Widths and strides are in units. Without index values, row u comes from row u; without a table,
// it is zeros.
struct RowCopy {
  const char* op;
  KeyReader reader;
  FaultRecord* fault;
  Rows table, out;
  int64_t width;
  int strip_width, block_rows;
  unsigned blocks_per_strip;
  uint64_t poison[2];
  SortedPairs<uint32_t> sorted;  // optional; ignored if a bad index has set *unsorted
  const int32_t* unsorted;
};

template <typename Unit>
__device__ __noinline__ void copy_with_bad_index(const RowCopy& copy, Batch batch, int64_t column) {
  Unit poison;
  memcpy(&poison, copy.poison, sizeof(Unit));
  int64_t bad_row = -1;
#pragma unroll 1
  for (int i = 0; i < kBatch && batch.has(i); ++i) {
    const int64_t row = batch.first + i * batch.step;
    const int64_t key = copy.reader.key(row);
    if (key < 0 && bad_row < 0) bad_row = row;
    *copy.out.at<Unit>(row, column) = key < 0 ? poison : *copy.table.at<Unit>(key, column);
  }
  // The bad index may be the last of all, which a batch past the end reads but does not own.
  if (bad_row < 0 || column != 0) return;
  // One lane of a warp reports, since each attempt crosses the bus.
  if (static_cast<int>(threadIdx.x % kWarp) == __ffs(__activemask()) - 1) {
    report_fault(copy.fault, copy.reader.fault(copy.op, bad_row));
  }
}

template <typename Unit>
__device__ __forceinline__ void copy_sorted(const RowCopy& copy, const Batch& batch,
                                            int64_t column) {
  uint32_t rows[kBatch];
  Unit units[kBatch];
#pragma unroll
  for (int i = 0; i < kBatch; ++i) {
    const int64_t place = batch.first + batch.distance(i);
    rows[i] = __ldg(copy.sorted.payloads + place);
    units[i] = *copy.table.at<Unit>(__ldg(copy.sorted.keys + place), column);
  }
#pragma unroll
  for (int i = 0; i < kBatch; ++i) {
    if (batch.has(i)) *copy.out.at<Unit>(rows[i], column) = units[i];
  }
}

// A thread copies one column of a batch of rows.
template <typename Unit>
__global__ __launch_bounds__(kThreads, 4) void copy_rows(const __grid_constant__ RowCopy copy) {
  const ScatterIndex& index = copy.reader.index();
  const int lane_row = threadIdx.x / copy.strip_width;
  const int64_t column = int64_t{blockIdx.x / copy.blocks_per_strip} * copy.strip_width +
                         threadIdx.x % copy.strip_width;
  const Batch batch(
      int64_t{blockIdx.x % copy.blocks_per_strip} * copy.block_rows * kBatch + lane_row,
      copy.block_rows, index.updates());
  if (!batch.has(0) || lane_row >= copy.block_rows || column >= copy.width) return;
  if (copy.sorted.keys != nullptr && *copy.unsorted == 0)
    return copy_sorted<Unit>(copy, batch, column);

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

void copy_in_units(const TakeProblem& problem, SortedPairs<uint32_t> sorted,
                   const int32_t* unsorted, const Context& context) {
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
    const int64_t strips = ceil_div(width, lesser(kThreads, geometry::kTakeStripBytes / bytes));
    const auto strip_width = static_cast<int>(ceil_div(width, strips));
    const int block_rows = kThreads / strip_width;
    const auto blocks_per_strip =
        static_cast<unsigned>(ceil_div(problem.index.updates(), block_rows * kBatch));
    const RowCopy copy{
        problem.op, KeyReader(problem.index), context.fault,    table,  out,     width, strip_width,
        block_rows, blocks_per_strip,         {poison, poison}, sorted, unsorted};
    const Grid grid{dim3(blocks_per_strip * strips), kThreads};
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

__global__ __launch_bounds__(kThreads) void copy_lines(const uint4* from, uint4* to,
                                                       int64_t bytes) {
  const int64_t lines = bytes / sizeof(uint4);
  if (blockIdx.x == 0 && threadIdx.x < bytes % sizeof(uint4)) {
    reinterpret_cast<char*>(to + lines)[threadIdx.x] =
        reinterpret_cast<const char*>(from + lines)[threadIdx.x];
  }
  const Batch batch(int64_t{blockIdx.x} * kThreads * kLineBatch + threadIdx.x, kThreads, lines);
  if (!batch.has(0)) return;
  uint4 copied[kLineBatch];
#pragma unroll
  for (int i = 0; i < kLineBatch; ++i) copied[i] = from[batch.first + batch.distance(i)];
#pragma unroll
  for (int i = 0; i < kLineBatch; ++i) {
    if (batch.has(i)) to[batch.first + i * kThreads] = copied[i];
  }
}

// Whether the matrix covers one aligned block of memory, by rows or by columns.
bool is_dense(const Rows& matrix, int64_t rows, int64_t width) {
  if (matrix.data == nullptr || reinterpret_cast<uintptr_t>(matrix.data) % sizeof(uint4) != 0)
    return false;
  return (matrix.row_stride == width && (matrix.column_stride == 1 || width == 1)) ||
         (matrix.row_stride == 1 && matrix.column_stride == rows);
}

}  // namespace

void take(const TakeProblem& problem, const TakePlan& plan, void* scratch, const Context& context) {
  if (!plan.sort) return copy_in_units(problem, {}, nullptr, context);
  const Scratch memory(scratch);
  auto* flag = memory.at<int32_t>(0);
  memory.clear(sizeof(int32_t), context);
  copy_in_units(
      problem,
      sort_roughly(problem.index, geometry::kRoughSortBits, *plan.sort, memory, flag, context),
      flag, context);
}

void copy_target(const ScatterJob& job, const Context& context) {
  const Rows& self = job.self;
  if (self.data == job.out.data) return;
  const int64_t keys = job.index.keys();
  if (is_dense(self, keys, job.width) && is_dense(job.out, keys, job.width) &&
      self.row_stride == job.out.row_stride) {
    const int64_t bytes = keys * job.width * job.element_bytes;
    return launch<copy_lines>(
        context, {dim3(ceil_div(bytes, kThreads * kLineBatch * sizeof(uint4))), kThreads},
        static_cast<const uint4*>(self.data), static_cast<uint4*>(job.out.data), bytes);
  }
  copy_in_units({job.op, job.dtype, job.width, {.length = keys}, self, job.out}, {}, nullptr,
                context);
}

}  // namespace torchops::cuda
