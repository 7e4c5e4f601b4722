// target[rows[u]] += src[u] with the 16-byte and bulk atomics of sm_90, as PyTorch adds wide rows
// from 2.13 on. Neither is exact or repeatable, and neither checks the index. Rows are contiguous,
// and a multiple of 16 bytes.
#include <cstdint>

namespace {

enum Type { kFloat32, kBFloat16, kFloat64 };

constexpr int kVectorThreads = 256;
constexpr int kBulkThreads = 32, kPieceBytes = 8192;

template <Type kType>
__global__ void add_vectors(uint4* target, const int64_t* rows, const uint4* src, uint32_t vectors,
                            uint32_t row_vectors) {
  const uint32_t i = blockIdx.x * kVectorThreads + threadIdx.x;
  if (i >= vectors) return;
  const uint4 v = __ldcs(src + i);
  uint4* to = target + rows[i / row_vectors] * row_vectors + i % row_vectors;
  if constexpr (kType == kFloat32) {
    asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(to),
                 "f"(__uint_as_float(v.x)), "f"(__uint_as_float(v.y)), "f"(__uint_as_float(v.z)),
                 "f"(__uint_as_float(v.w)));
  } else {
    asm volatile("red.global.add.noftz.v4.bf16x2 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(v.x),
                 "r"(v.y), "r"(v.z), "r"(v.w));
  }
}

template <Type kType>
__device__ void add_from_shared(char* to, uint32_t from, uint32_t bytes) {
#define ADD(type)                                                                                \
  asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add." type " [%0], [%1], %2;" \
               :                                                                                 \
               : "l"(to), "r"(from), "r"(bytes)                                                  \
               : "memory")
  if constexpr (kType == kFloat32) ADD("f32");
  if constexpr (kType == kBFloat16) ADD("noftz.bf16");
  if constexpr (kType == kFloat64) ADD("f64");
#undef ADD
}

// A block fetches one piece of src with a bulk copy; each thread then sends on its part of a row.
template <Type kType>
__global__ void add_in_bulk(char* target, const int64_t* rows, const char* src, int64_t bytes,
                            int64_t row_bytes) {
  __shared__ alignas(128) char piece[kPieceBytes];
  __shared__ uint64_t arrival;
  const auto staged = static_cast<uint32_t>(__cvta_generic_to_shared(piece));
  const auto barrier = static_cast<uint32_t>(__cvta_generic_to_shared(&arrival));
  const int64_t begin = int64_t{blockIdx.x} * kPieceBytes;
  const int64_t end = min(begin + kPieceBytes, bytes);
  if (threadIdx.x == 0) {
    asm volatile(
        "mbarrier.init.shared::cta.b64 [%0], 1;"
        "fence.proxy.async;"
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %3;"
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%1], [%2], %3, [%0];"
        :
        : "r"(barrier), "r"(staged), "l"(src + begin), "r"(static_cast<uint32_t>(end - begin))
        : "memory");
  }
  __syncwarp();
  for (int64_t u = begin / row_bytes + threadIdx.x; u * row_bytes < end; u += kBulkThreads) {
    const int64_t first = max(begin, u * row_bytes);
    char* to = target + (rows[u] - u) * row_bytes + first;
    for (uint32_t ready = 0; ready == 0;) {
      asm volatile(
          "{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], 0;"
          "selp.u32 %0, 1, 0, p; }"
          : "=r"(ready)
          : "r"(barrier)
          : "memory");
    }
    add_from_shared<kType>(to, staged + (first - begin), min(end, (u + 1) * row_bytes) - first);
  }
  asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;" ::: "memory");
}

}  // namespace

// There is no vector atomic for float64.
extern "C" int vector_atomics(uint4* target, const int64_t* rows, const uint4* src, int64_t bytes,
                              int64_t row_bytes, Type type, cudaStream_t stream) {
  const int64_t vectors = bytes / sizeof(uint4);
  if (type == kFloat64 || vectors > INT32_MAX) return cudaErrorInvalidValue;
  const auto kernel = type == kFloat32 ? add_vectors<kFloat32> : add_vectors<kBFloat16>;
  kernel<<<(vectors + kVectorThreads - 1) / kVectorThreads, kVectorThreads, 0, stream>>>(
      target, rows, src, vectors, row_bytes / sizeof(uint4));
  return cudaGetLastError();
}

extern "C" int bulk_atomics(char* target, const int64_t* rows, const char* src, int64_t bytes,
                            int64_t row_bytes, Type type, cudaStream_t stream) {
  const auto kernel = type == kFloat32    ? add_in_bulk<kFloat32>
                      : type == kBFloat16 ? add_in_bulk<kBFloat16>
                                          : add_in_bulk<kFloat64>;
  kernel<<<(bytes + kPieceBytes - 1) / kPieceBytes, kBulkThreads, 0, stream>>>(target, rows, src,
                                                                               bytes, row_bytes);
  return cudaGetLastError();
}
