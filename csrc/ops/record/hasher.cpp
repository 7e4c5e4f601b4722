#include "ops/record/hasher.h"

#include <ATen/DeviceAccelerator.h>
#include <c10/core/StreamGuard.h>

#include "cpu/record/hash.h"
#include "cuda/record/hash.h"
#include "ops/runtime/cuda_call.h"

#if TORCHOPS_WITH_CUDA
#include <c10/cuda/CUDAGraphsC10Utils.h>
#include <c10/cuda/CUDAStream.h>
#endif

namespace torchops::ops::record {

class HashBatch {
 public:
  static constexpr int kSlots = 4096;

  explicit HashBatch(c10::Stream on)
      : stream(on), sums_(at::zeros({kSlots}, at::device(on.device()).dtype(at::kLong))) {}

  void add([[maybe_unused]] const std::vector<WordArray>& arrays) const {
#if TORCHOPS_WITH_CUDA
    const c10::DeviceGuard guard(stream.device());
    cuda::Context context{};
    context.stream = c10::cuda::CUDAStream(stream).stream();
    const auto count = static_cast<int>(arrays.size());
    cuda::add_hashes(arrays.data(), count, static_cast<uint64_t*>(sums_.data_ptr()) + used - count,
                     context);
#endif
  }

  void fetch() {
    if (fetched_.defined()) return;
    const c10::StreamGuard guard(stream);
    fetched_ = at::empty({kSlots}, at::dtype(at::kLong).pinned_memory(true));
    fetched_.copy_(sums_, /*non_blocking=*/true);
    arrival_.record(stream);
  }

  bool has_arrived() {
    arrived_ = arrived_ || (fetched_.defined() && arrival_.query());
    return arrived_;
  }

  uint64_t sum(uint64_t slot) {
    if (!arrived_) {
      fetch();
      arrival_.synchronize();
      arrived_ = true;
    }
    return static_cast<const uint64_t*>(fetched_.const_data_ptr())[slot];
  }

  bool has_room() const { return used < kSlots && !fetched_.defined(); }

  const c10::Stream stream;
  int used = 0;

 private:
  at::Tensor sums_, fetched_;
  c10::Event arrival_{c10::kCUDA};
  bool arrived_ = false;
};

namespace {

// Empty if the tensor has too many dims that do not merge.
std::optional<WordArray> as_word_array(const at::Tensor& tensor) {
  using Dim = WordArray::Dim;
  WordArray array;
  array.data = tensor.const_data_ptr();
  array.word_bytes = static_cast<int>(std::min<int64_t>(tensor.element_size(), 4));
  const int64_t words_per_element = tensor.element_size() / array.word_bytes;
  array.words = tensor.numel() * words_per_element;
  array.dims = 1;
  array.dim[0] = {array.words, 1, 1};
  if (tensor.is_contiguous()) return array;

  c10::SmallVector<Dim, 8> dims;
  if (words_per_element > 1) dims.push_back({words_per_element, 1, 1});
  int64_t step = words_per_element;
  for (int64_t d = tensor.dim() - 1; d >= 0; step *= tensor.size(d--)) {
    if (tensor.size(d) == 1) continue;
    const Dim dim{tensor.size(d), tensor.stride(d) * words_per_element,
                  static_cast<uint32_t>(step)};
    if (!dims.empty() && dim.stride == dims.back().stride * dims.back().size) {
      dims.back().size *= dim.size;
    } else {
      dims.push_back(dim);
    }
  }
  if (dims.size() > WordArray::kMaxDims) return std::nullopt;
  std::ranges::sort(dims, {}, &Dim::stride);
  if (tensor.is_cpu()) {  // The fastest dim is the vectorized loop, which should not be short.
    auto* const longer = std::ranges::find_if(dims, [](const Dim& dim) { return dim.size >= 8; });
    if (longer != dims.end()) std::rotate(dims.begin(), longer, longer + 1);
  }
  array.dims = static_cast<int>(dims.size());
  std::ranges::copy(dims, array.dim);
  return array;
}

}  // namespace

bool Hash::is_ready() const { return !batch_ || batch_->has_arrived(); }

uint64_t Hash::value() const { return scramble(batch_ ? batch_->sum(sum_or_slot_) : sum_or_slot_); }

bool can_hash(const at::Tensor& tensor) {
  if (tensor.layout() != at::kStrided || tensor.is_nested() || !tensor.has_storage() ||
      !(tensor.is_cpu() || (tensor.is_cuda() && kWithCuda))) {
    return false;
  }
  if (tensor.numel() == 0) return true;
  int64_t last = tensor.storage_offset();
  for (int64_t d = 0; d < tensor.dim(); ++d) last += (tensor.size(d) - 1) * tensor.stride(d);
  return tensor.storage().data() != nullptr &&
         static_cast<size_t>((last + 1) * tensor.element_size()) <= tensor.storage().nbytes();
}

at::Tensor words_of_storage(const at::Storage& storage) {
  const bool aligned = (storage.nbytes() | reinterpret_cast<uintptr_t>(storage.data())) % 4 == 0;
  return at::empty({0}, at::device(storage.device()).dtype(aligned ? at::kInt : at::kByte))
      .set_(storage);
}

Hash Hasher::add(const at::Tensor& tensor) {
  const std::optional<WordArray> array = as_word_array(tensor);
  if (!array || tensor.is_conj() || tensor.is_neg()) {
    at::Tensor copy = tensor.resolve_conj().resolve_neg().contiguous();
    Hash hash = add(copy);
    copies_.push_back(std::move(copy));
    return hash;
  }
  if (tensor.is_cpu()) return Hash(cpu::hash_words(*array));

  has_used_cuda_ = true;
  const c10::Stream stream = at::accelerator::getCurrentStream(tensor.device().index());
  const auto suits = [&](const auto& batch) {
    return batch && batch->stream == stream && batch->has_room();
  };
  if (!suits(waiting_batch_)) {
    launch();
    const auto batch = std::ranges::find_if(open_, suits);
    waiting_batch_ =
        batch != open_.end() ? *batch : open_.emplace_back(std::make_shared<HashBatch>(stream));
  }
  waiting_.push_back(*array);
  return {waiting_batch_, waiting_batch_->used++};
}

void Hasher::launch() {
  if (!waiting_.empty()) waiting_batch_->add(waiting_);
  waiting_.clear();
  copies_.clear();
}

void Hasher::fetch() {
  launch();
  for (const auto& batch : std::exchange(open_, {})) batch->fetch();
}

bool Hasher::is_capturing([[maybe_unused]] bool uses_cuda) const {
#if TORCHOPS_WITH_CUDA
  return (uses_cuda || has_used_cuda_) &&
         c10::cuda::currentStreamCaptureStatusMayInitCtx() != c10::cuda::CaptureStatus::None;
#else
  return false;
#endif
}

uint64_t hash_now(const at::Tensor& tensor) {
  Hasher hasher;
  const Hash hash = hasher.add(tensor);
  hasher.launch();
  return hash.value();
}

}  // namespace torchops::ops::record
