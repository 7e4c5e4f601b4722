#include "ops/compat/call_site.h"

#include <ATen/SequenceNumber.h>
#include <ATen/record_function.h>
#include <pybind11/pybind11.h>
#include <torch/csrc/autograd/function.h>

#include <atomic>
#include <map>

#include "ops/compat/torch.h"

namespace torchops::ops {
namespace {

// A later one makes the better site.
enum class CodeOwner : uint8_t { Runtime, Library, User };

struct CodeFacts {
  pybind11::object code;  // held, so that no other takes its address
  std::string file;
  CodeOwner owner;
  bool calls_module, bookkeeping;
};

std::string encoded_text(pybind11::handle text) {
  return text.attr("encode")("utf-8", "backslashreplace").cast<std::string>();
}

std::string folder_of_module(const char* name) {
  const std::string file = encoded_text(pybind11::module_::import(name).attr("__file__"));
  return file.substr(0, file.rfind('/') + 1);
}

std::string type_name_of(pybind11::handle object) { return Py_TYPE(object.ptr())->tp_name; }

// The dotted names that lead from `parent` to `target`.
std::optional<std::string> path_to_module(pybind11::handle parent, pybind11::handle target,
                                          std::unordered_set<PyObject*>& visited) {
  if (parent.is(target)) return "";
  if (parent.is_none() || !visited.insert(parent.ptr()).second) return std::nullopt;
  // A scripted module keeps its children in another type.
  const pybind11::object children = parent.attr("__dict__").attr("get")("_modules");
  if (!pybind11::isinstance<pybind11::dict>(children)) return std::nullopt;
  for (const auto& [name, child] : children.cast<pybind11::dict>()) {
    if (const auto rest = path_to_module(child, target, visited)) {
      return "." + encoded_text(name) + *rest;
    }
  }
  return std::nullopt;
}

// Needs the GIL. It calls no Python function, which torch.compile would try to compile.
class StackReader {
 public:
  const CallSite* read() {
    const CodeFacts* best = nullptr;
    int line = 0;
    bool bookkeeping = false;
    const std::string* module = nullptr;
    for (Frame frame = innermost_frame(); frame; frame = caller_of(frame)) {
      const CodeFacts& code = facts(frame);
      if (best == nullptr) bookkeeping = code.bookkeeping;
      if (best == nullptr || code.owner > best->owner) {
        best = &code;
        line = PyFrame_GetLineNumber(raw(frame));
      }
      if (module == nullptr && code.calls_module) module = &name_of_module(frame);
      if (module != nullptr && best->owner == CodeOwner::User) break;
    }
    if (best == nullptr) return nullptr;
    const auto [entry, added] = sites_.try_emplace({best, line, module, bookkeeping});
    if (added) entry->second = {best->file, line, module ? *module : "", bookkeeping};
    return &entry->second;
  }

 private:
  using Frame = pybind11::object;

  static PyFrameObject* raw(const Frame& frame) {
    return reinterpret_cast<PyFrameObject*>(frame.ptr());
  }
  static pybind11::object owned(void* object) {
    return pybind11::reinterpret_steal<pybind11::object>(static_cast<PyObject*>(object));
  }
  static Frame innermost_frame() { return owned(PyThreadState_GetFrame(PyThreadState_Get())); }
  static Frame caller_of(const Frame& frame) { return owned(PyFrame_GetBack(raw(frame))); }

  CodeOwner owner_of(const std::string& file) const {
    const auto has = [&](const char* part) { return file.find(part) != std::string::npos; };
    if (file.starts_with(torch_) || file.starts_with(torchops_) || has("/torchinductor_") ||
        has("<frozen ") || has("<eval_with_key>")) {
      return CodeOwner::Runtime;
    }
    // PyTorch Geometric generates its layers' code in temporary files.
    if (has("-packages/") || has("/torch_geometric.")) return CodeOwner::Library;
    return file.starts_with(standard_library_) ? CodeOwner::Runtime : CodeOwner::User;
  }

  const CodeFacts& facts(const Frame& frame) {
    const pybind11::object code = owned(PyFrame_GetCode(raw(frame)));
    if (const auto known = codes_.find(code.ptr()); known != codes_.end()) return known->second;
    const std::string file = encoded_text(code.attr("co_filename"));
    const bool calls_module = file == torch_ + "nn/modules/module.py" &&
                              encoded_text(code.attr("co_name")) == "_call_impl";
    const bool bookkeeping = file == torch_ + "utils/data/dataloader.py" ||
                             file == torch_ + "distributed/distributed_c10d.py" ||
                             file == torch_ + "nn/init.py";
    return codes_[code.ptr()] = {code, file, owner_of(file), calls_module, bookkeeping};
  }

  static pybind11::object module_called_in(const Frame& frame) {
#if PY_VERSION_HEX >= 0x030C0000
    static PyObject* const name = PyUnicode_InternFromString("self");
    pybind11::object module = owned(PyFrame_GetVar(raw(frame), name));
    if (!module) throw pybind11::error_already_set();
    return module;
#else
    return frame.attr("f_locals")["self"];
#endif
  }

  // Its path from the outermost running module that holds it.
  const std::string& name_of_module(const Frame& frame) {
    const pybind11::object module = module_called_in(frame);
    const auto known = modules_.find(module.ptr());
    if (known != modules_.end() && known->second.first().is(module)) return *known->second.second;
    std::string name = type_name_of(module);
    for (Frame outer = caller_of(frame); outer; outer = caller_of(outer)) {
      if (!facts(outer).calls_module) continue;
      const pybind11::object root = module_called_in(outer);
      std::unordered_set<PyObject*> visited;
      const auto path = path_to_module(root, module, visited);
      if (path && !path->empty()) {
        name = c10::str(type_name_of(root), *path, " (", type_name_of(module), ")");
      }
    }
    if (modules_.size() >= kMaxModules) modules_.clear();
    const std::string& kept = *module_names_.insert(std::move(name)).first;
    modules_[module.ptr()] = {pybind11::weakref(module), &kept};
    return kept;
  }

  static constexpr size_t kMaxModules = 1 << 16;  // some programs make modules in every step

  const std::string torch_ = folder_of_module("torch"), torchops_ = folder_of_module("torchops"),
                    standard_library_ = folder_of_module("os");
  std::unordered_map<PyObject*, CodeFacts> codes_;
  std::unordered_map<PyObject*, std::pair<pybind11::weakref, const std::string*>> modules_;
  std::unordered_set<std::string> module_names_;
  std::map<std::tuple<const CodeFacts*, int, const std::string*, bool>, CallSite> sites_;
};

const CallSite* python_call_site() {
  if (Py_IsInitialized() == 0 || PyGILState_GetThisThreadState() == nullptr) return nullptr;
  const pybind11::gil_scoped_acquire gil;
  const pybind11::error_scope pending_error;
  static StackReader* reader = nullptr;  // never destroyed: Python is gone by then
  if (reader == nullptr) reader = new StackReader;
  return reader->read();
}

struct ForwardSite {
  std::atomic<uint64_t> node;
  std::atomic<const CallSite*> site;
};

std::array<ForwardSite, 1 << 18> forward_sites;
thread_local uint64_t first_node_without_site = 0;

// Each thread numbers its nodes from 0.
uint64_t node_key(uint64_t thread, uint64_t number) { return number + thread * 0x9E3779B97F4A7C15; }

}  // namespace

const CallSite* current_call_site() {
  if (const auto node = torch::autograd::get_current_node()) {
    const uint64_t key = node_key(node->thread_id(), node->sequence_nr());
    const ForwardSite& entry = forward_sites[key % forward_sites.size()];
    if (entry.node == key && entry.site != nullptr) return entry.site;
  }
  return python_call_site();
}

bool has_new_autograd_nodes() { return at::sequence_number::peek() != first_node_without_site; }

void remember_forward_site(const CallSite* site) {
  const uint64_t end = at::sequence_number::peek();
  const uint64_t thread = at::RecordFunction::currentThreadId();
  const uint64_t count = std::min<uint64_t>(end - first_node_without_site, forward_sites.size());
  for (uint64_t number = end - count; number < end; ++number) {
    const uint64_t key = node_key(thread, number);
    ForwardSite& entry = forward_sites[key % forward_sites.size()];
    entry.site = site;
    entry.node = key;
  }
  first_node_without_site = end;
}

std::optional<uint64_t> forward_thread() {
  const auto node = torch::autograd::get_current_node();
  return node ? std::optional(node->thread_id()) : std::nullopt;
}

}  // namespace torchops::ops
