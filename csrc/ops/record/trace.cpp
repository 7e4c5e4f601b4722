#include "ops/record/trace.h"

namespace torchops::ops::record {
namespace {

// Equal for two views that read the same words in the same order, if they are contiguous.
uint64_t view_key(const at::Tensor& tensor) {
  const int64_t element = tensor.element_size();
  uint64_t key = chain_hash(std::min<int64_t>(element, 4), tensor.storage_offset() * element);
  key = chain_hash(key, tensor.numel() * element);
  key = chain_hash(key, 2 * tensor.is_conj() + tensor.is_neg());
  if (!tensor.is_contiguous()) {
    for (int64_t d = 0; d < tensor.dim(); ++d) {
      key = chain_hash(chain_hash(key, tensor.size(d)), tensor.stride(d) * element);
    }
  }
  return scramble(key) >> 32;
}

}  // namespace

Trace::Trace(const std::string& path, std::string_view header) : file_(path) {
  threads_[at::RecordFunction::currentThreadId()] = {0, false};
  write_line(header);
}

int64_t Trace::number_of_storage(const at::Storage& storage) {
  const auto known = storages_.find(storage.unsafeGetStorageImpl());
  if (known != storages_.end()) return known->second.number;
  if (storages_.size() >= next_sweep_) {
    std::erase_if(storages_, [](const auto& entry) { return entry.second.storage.expired(); });
    next_sweep_ = 2 * storages_.size() + 256;
  }
  storages_.emplace(storage.unsafeGetStorageImpl(),
                    KnownStorage{storage.getWeakStorageImpl(), ++storage_count_});
  return storage_count_;
}

int64_t Trace::number_of_site(const CallSite* site) {
  if (site == nullptr) return 0;
  const auto [entry, added] = sites_.try_emplace(site, sites_.size() + 1);
  if (added) {
    file_.write("[\"site\",", entry->second, ",", Quoted{site->file}, ",", site->line, ",",
                Quoted{site->module}, site->bookkeeping ? ",true]" : ",false]");
    file_.end_line();
  }
  return entry->second;
}

// Autograd's threads count as the one that ran the forward pass. Null for other threads of C++, as
// those of collectives, whose work has no fixed order.
Trace::KnownThread* Trace::current_thread(bool runs_python) {
  const uint64_t id = at::RecordFunction::currentThreadId();
  const auto known = threads_.find(id);
  if (known != threads_.end() && !known->second.is_autograds) return &known->second;
  if (const auto forward = threads_.find(forward_thread().value_or(0)); forward != threads_.end()) {
    const KnownThread owner = forward->second;
    KnownThread& thread = threads_[id];
    thread = {owner.number, true, thread.trains && thread.number == owner.number};
    return &thread;
  }
  if (known != threads_.end()) return &known->second;
  if (!runs_python) return nullptr;
  const auto number = static_cast<int64_t>(threads_.size());
  return &(threads_[id] = {number, false});
}

void Trace::add_snapshots(at::TensorList tensors, Snapshots& snapshots, bool hashed) {
  for (const at::Tensor& tensor : tensors) {
    Snapshot& snapshot = snapshots.emplace_back();
    snapshot.type = tensor.scalar_type();
    if (!tensor.is_nested()) snapshot.sizes.append(tensor.sizes().begin(), tensor.sizes().end());
    if (!can_hash(tensor)) continue;
    if (hashed) snapshot.hash = file_.hasher().add(tensor);
    if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) continue;
    snapshot.storage = number_of_storage(tensor.storage());
    snapshot.view = view_key(tensor);
    snapshot.fills_storage =
        tensor.nbytes() == tensor.storage().nbytes() && tensor.is_non_overlapping_and_dense();
    snapshot.is_parameter = tensor.requires_grad() && !tensor.is_view() && tensor.is_leaf();
  }
}

void Trace::write_snapshots(const Snapshots& snapshots) {
  const char* opening = "[";
  for (const Snapshot& snapshot : snapshots) {
    file_.write(std::exchange(opening, ",["), snapshot.storage, ",",
                static_cast<int64_t>(snapshot.view), ",\"", c10::getDtypeNames(snapshot.type).first,
                "[");
    const char* separator = "";
    for (const int64_t size : snapshot.sizes) file_.write(std::exchange(separator, ", "), size);
    file_.write("]\",", snapshot.hash, ",\"", snapshot.fills_storage ? "w" : "",
                snapshot.is_parameter ? "p" : "", "\"]");
  }
}

void Trace::write_call(const RecordedCall& call) {
  KnownThread* const thread = current_thread(call.site != nullptr);
  if (thread == nullptr) return;
  const bool backward = forward_thread().has_value();
  if ((backward || call.in_optimizer) && !std::exchange(thread->trains, true)) {
    file_.write("[\"trains\",", thread->number, "]");
    file_.end_line();
  }
  const int64_t site = number_of_site(call.site);
  file_.write("[\"call\",", thread->number, ",", step_, ",", site, ",", Quoted{call.name}, ",\"",
              name_of_role(call.role), "\",\"", backward ? "b" : "", call.in_optimizer ? "o" : "",
              "\",", Hex{scramble(call.arguments)}, ",");
  if (const auto& generator = call.generator) {
    file_.write("[", Quoted{c10::DeviceTypeName(generator->device, /*lower_case=*/true)}, ",",
                Hex{scramble(generator->seed)}, ",", Hex{generator->state}, "],[");
  } else {
    file_.write("null,[");
  }
  write_snapshots(call.inputs);
  file_.write("],[");
  write_snapshots(call.outputs);
  file_.write("]]");
  file_.end_line();
}

void Trace::write_replay(const RecordedCall& call, std::string_view verdict) {
  const int64_t site = number_of_site(call.site);
  file_.write("[\"replay\",", site, ",", Quoted{call.name}, ",", Quoted{verdict}, "]");
  file_.end_line();
}

void Trace::write_line(std::string_view json) {
  file_.write(json);
  file_.end_line();
  file_.flush();
}

void Trace::end_step() {
  ++step_;
  if (!is_capturing(false)) file_.flush();
}

void Trace::finish() {
  std::vector<std::pair<int64_t, at::Storage>> alive;
  for (const auto& [address, known] : storages_) {
    if (auto storage = known.storage.lock()) alive.emplace_back(known.number, std::move(storage));
  }
  std::ranges::sort(alive, {}, [](const auto& entry) { return entry.first; });
  file_.write("[\"end\",", step_, ",[");
  const char* opening = "[";
  for (const auto& [number, storage] : alive) {
    if (storage.nbytes() == 0 || storage.data() == nullptr) continue;
    const std::optional hash = file_.hasher().add(words_of_storage(storage));
    file_.write(std::exchange(opening, ",["), number, ",", hash, "]");
  }
  file_.write("]]");
  file_.end_line();
  file_.flush(/*wait=*/true);
}

}  // namespace torchops::ops::record
