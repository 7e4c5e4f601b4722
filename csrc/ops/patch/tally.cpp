#include "ops/patch/tally.h"

#include <ATen/MapAllocator.h>
#include <pthread.h>

#include <atomic>
#include <map>
#include <mutex>

#include "ops/compat/call_site.h"
#include "ops/compat/torch.h"
#include "ops/runtime/bindings.h"

namespace torchops::ops::patch {
namespace {

// torchops/_running/report.py reads these. Each text is padded with zeros.
struct TallyRow {
  int64_t count;
  int64_t line;
  char section[16], entry[352], file[640];
};

class TallyFile {
 public:
  explicit TallyFile(const std::string& path)
      : memory_(at::MapAllocator::makeDataPtr(path, at::ALLOCATOR_MAPPED_SHARED,
                                              kRows * sizeof(TallyRow), nullptr)) {}

  void add(std::string_view section, std::string_view entry) {
    std::unique_lock lock(mutex_);
    auto known = rows_.find(std::pair(section, entry));
    if (known == rows_.end()) {
      if (rows_.size() == kRows) return;
      lock.unlock();  // the holder of the GIL may be waiting for it
      const CallSite* const site = current_call_site();
      lock.lock();
      if (rows_.size() == kRows) return;
      TallyRow* const row = static_cast<TallyRow*>(memory_.get()) + rows_.size();
      const std::pair key(keep(section), keep(entry));
      bool added = false;
      std::tie(known, added) = rows_.try_emplace(key, row);
      if (added) describe(*row, section, entry, site);
    }
    ++known->second->count;
  }

 private:
  static constexpr size_t kRows = 2048;

  static void describe(TallyRow& row, std::string_view section, std::string_view entry,
                       const CallSite* site) {
    section.copy(row.section, sizeof(row.section));
    entry.copy(row.entry, sizeof(row.entry));
    if (site == nullptr) return;
    site->file.copy(row.file, sizeof(row.file));
    row.line = site->line;
  }

  std::string_view keep(std::string_view text) { return *texts_.emplace(text).first; }

  at::DataPtr memory_;
  std::mutex mutex_;
  std::unordered_set<std::string> texts_;
  std::map<std::pair<std::string_view, std::string_view>, TallyRow*> rows_;
};

// Never destroyed: PyTorch may run an operator while the process exits.
std::atomic<TallyFile*> tally_file{nullptr};

const Bindings kTallyBindings([](pybind11::module_& module) { module.def("tally", &tally); });

}  // namespace

void open_tally(const std::string& path) {
  [[maybe_unused]] static const int registered =
      pthread_atfork(nullptr, nullptr, [] { tally_file = nullptr; });
  tally_file = new TallyFile(path);
}

void tally(std::string_view section, std::string_view entry) {
  if (TallyFile* const file = tally_file) file->add(section, entry);
}

}  // namespace torchops::ops::patch
