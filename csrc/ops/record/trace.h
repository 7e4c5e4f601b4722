// The trace of one process: numbers its storages, sites and threads, and writes its lines.
#pragma once

#include "ops/compat/call_site.h"
#include "ops/record/operator_facts.h"
#include "ops/record/trace_file.h"
#include "ops/record/values.h"

namespace torchops::ops::record {

// A tensor at one moment.
struct Snapshot {
  int64_t storage = 0;  // 0: none
  uint64_t view = 0;    // tells one part or layout of the storage from another
  at::ScalarType type = at::kLong;
  at::DimVector sizes;
  std::optional<Hash> hash;
  bool fills_storage = false, is_parameter = false;
};

using Snapshots = c10::SmallVector<Snapshot, 4>;

struct GeneratorState {
  c10::DeviceType device;
  uint64_t seed, state;
};

struct RecordedCall {
  std::string_view name;
  Role role = Role::Compute;
  const CallSite* site = nullptr;
  uint64_t arguments = 0;
  std::optional<GeneratorState> generator;  // before the call, if it drew
  Snapshots inputs, outputs;
  bool in_optimizer = false;
};

// Use it under Unobserved, in one thread at a time.
class Trace {
 public:
  Trace(const std::string& path, std::string_view header);

  // The hashes are of the tensors as they are now in their streams.
  void add_snapshots(at::TensorList tensors, Snapshots& snapshots, bool hashed = true);
  void launch_hashes() { file_.hasher().launch(); }
  bool is_capturing(bool uses_cuda) { return file_.hasher().is_capturing(uses_cuda); }

  void write_call(const RecordedCall& call);
  void write_replay(const RecordedCall& call, std::string_view verdict);
  void write_line(std::string_view json);
  void end_step();
  // Lists the storages that are still alive.
  void finish();

 private:
  struct KnownStorage {
    // A weak reference frees the memory, but keeps the address from being used again.
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;
    int64_t number;
  };
  struct KnownThread {
    int64_t number;
    bool is_autograds, trains = false;
  };

  int64_t number_of_storage(const at::Storage& storage);
  int64_t number_of_site(const CallSite* site);
  KnownThread* current_thread(bool runs_python);
  void write_snapshots(const Snapshots& snapshots);

  TraceFile file_;
  std::unordered_map<const c10::StorageImpl*, KnownStorage> storages_;
  std::unordered_map<const CallSite*, int64_t> sites_;
  std::unordered_map<uint64_t, KnownThread> threads_;
  size_t next_sweep_ = 0;
  int64_t storage_count_ = 0, step_ = 0;
};

}  // namespace torchops::ops::record
