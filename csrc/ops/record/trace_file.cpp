#include "ops/record/trace_file.h"

#include <array>

namespace torchops::ops::record {
namespace {

// They bound what a crash loses, and the recorder's memory.
constexpr size_t kTraceBlockBytes = 64 << 10;
constexpr size_t kMaxWaitingBlocks = 64;
constexpr std::chrono::milliseconds kTraceBlockAge(250);

// zlib's CRC-32, eight bytes at a time.
uint32_t continue_crc32(uint32_t crc, std::string_view text) {
  static constexpr auto kTables = [] {
    std::array<std::array<uint32_t, 256>, 8> tables{};
    for (uint32_t byte = 0; byte < 256; ++byte) {
      uint32_t entry = byte;
      for (auto& table : tables) {
        for (int bit = 0; bit < 8; ++bit) entry = entry >> 1 ^ (entry & 1) * 0xEDB88320;
        table[byte] = entry;
      }
    }
    return tables;
  }();
  crc = ~crc;
  for (; text.size() >= 8; text.remove_prefix(8)) {
    uint64_t bytes = 0;
    std::memcpy(&bytes, text.data(), 8);
    bytes ^= std::exchange(crc, 0);
    for (int i = 0; i < 8; ++i) crc ^= kTables[7 - i][bytes >> 8 * i & 255];
  }
  for (const char byte : text) crc = crc >> 8 ^ kTables[0][(crc ^ byte) & 255];
  return ~crc;
}

void put_hex_digits(char* out, uint64_t bits, int digits) {
  for (int i = digits - 1; i >= 0; --i, bits >>= 4) out[i] = "0123456789abcdef"[bits & 15];
}

constexpr std::string_view kQuotedHashGap = "\"0000000000000000\"";

}  // namespace

TraceFile::TraceFile(const std::string& path)
    : path_(path), file_(path, std::ios::app | std::ios::binary) {
  TORCH_CHECK(file_, "cannot open the trace ", path);
}

void TraceFile::append(Quoted quoted) {
  block_.text += '"';
  for (const char c : quoted.text) {
    if (c == '"' || c == '\\' || static_cast<unsigned char>(c) < ' ') {
      block_.text += "\\u0000";
      put_hex_digits(&block_.text.back() - 1, static_cast<uint64_t>(c), 2);
    } else {
      block_.text += c;
    }
  }
  block_.text += '"';
}

void TraceFile::append(Hex hex) {
  block_.text += kQuotedHashGap;
  put_hex_digits(&block_.text.back() - 16, hex.bits, 16);
}

void TraceFile::append(const std::optional<Hash>& hash) {
  if (!hash) return append("null");
  block_.gaps.emplace_back(block_.text.size() + 1, *hash);
  block_.text += kQuotedHashGap;
}

void TraceFile::end_line() {
  block_.text += '\n';
  if (block_.text.size() >= kTraceBlockBytes ||
      std::chrono::steady_clock::now() - last_flush_ >= kTraceBlockAge) {
    flush();
  }
}

void TraceFile::flush(bool wait) {
  last_flush_ = std::chrono::steady_clock::now();
  hasher_.fetch();
  waiting_.push_back(std::exchange(block_, {}));
  const auto is_ready = [](const auto& gap) { return gap.second.is_ready(); };
  while (!waiting_.empty() && (wait || waiting_.size() > kMaxWaitingBlocks ||
                               std::ranges::all_of(waiting_.front().gaps, is_ready))) {
    store(waiting_.front());
    waiting_.pop_front();
  }
}

void TraceFile::store(Block& block) {
  for (const auto& [offset, hash] : block.gaps)
    put_hex_digits(&block.text[offset], hash.value(), 16);
  std::string lines;
  for (std::string_view rest = block.text; !rest.empty();) {
    const std::string_view line = rest.substr(0, rest.find('\n'));
    rest.remove_prefix(line.size() + 1);
    checksum_ = continue_crc32(checksum_, line);
    lines += "00000000 ";
    put_hex_digits(&lines.back() - 8, checksum_, 8);
    lines.append(line) += '\n';
  }
  file_ << lines << std::flush;
  TORCH_CHECK(file_, "cannot write the trace ", path_, ": ", std::strerror(errno));
}

}  // namespace torchops::ops::record
