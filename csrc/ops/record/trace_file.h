// Writes the lines of a trace, each behind its checksum. docs/verify.md has the format.
#pragma once

#include <charconv>
#include <chrono>
#include <deque>
#include <fstream>
#include <string>

#include "ops/record/hasher.h"

namespace torchops::ops::record {

struct Quoted {
  std::string_view text;
};

struct Hex {
  uint64_t bits;
};

// Lines wait in blocks until the GPU has delivered their hashes. Use it under Unobserved.
class TraceFile {
 public:
  // Appends to the file.
  explicit TraceFile(const std::string& path);

  Hasher& hasher() { return hasher_; }

  template <typename... Parts>
  void write(const Parts&... parts) {
    (append(parts), ...);
  }

  void end_line();
  // Writes the blocks that are ready, or with `wait`, all of them.
  void flush(bool wait = false);

 private:
  struct Block {
    std::string text;
    std::vector<std::pair<size_t, Hash>> gaps;  // where in the text each belongs
  };

  void append(std::string_view json) { block_.text += json; }
  void append(Quoted quoted);
  void append(Hex hex);
  void append(const std::optional<Hash>& hash);
  void append(int64_t number) {
    char digits[24];
    block_.text.append(digits, std::to_chars(digits, std::end(digits), number).ptr);
  }

  void store(Block& block);

  std::string path_;
  std::ofstream file_;
  Hasher hasher_;
  Block block_;
  std::deque<Block> waiting_;
  std::chrono::steady_clock::time_point last_flush_;
  uint32_t checksum_ = 0;
};

}  // namespace torchops::ops::record
