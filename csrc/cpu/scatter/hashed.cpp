// Few narrow updates into many keys. A hash table numbers the keys that occur, and the scatter then
// runs through a table on a compact copy of their rows. A floating-point sum first adds the updates
// that are alone at their key, which most are, straight to the target. Many updates are cut into
// ranges of keys, which keeps all this in the cache and lets threads share the work.
#include <algorithm>
#include <bit>
#include <utility>

#include "cpu/scatter/finish.h"
#include "cpu/scatter/key_reader.h"
#include "cpu/scatter/rows.h"
#include "cpu/scatter/strategies.h"
#include "cpu/scatter/table.h"

namespace torchops::cpu {
namespace {

// Cutoffs. No measurement is recorded for them.

// Up to here, one thread loses less to cache misses than it would by copying updates into ranges.
constexpr int64_t kCpuHashedWholeMaxElements = 1 << 18;
// The hash table and the lanes of this many updated elements stay in the nearer caches.
constexpr int64_t kCpuHashedRangeElements = 1 << 11;

// Knuth's multiplicative hash, of 64 - shift bits.
TORCHOPS_INLINE uint64_t hash(int64_t key, int shift) {
  return (static_cast<uint64_t>(key) * 0x9E3779B97F4A7C15U) >> shift;
}

// With at most a quarter of the cells in use, a key seldom meets another.
int cell_bits(int64_t distinct_keys) { return bit_width(4 * distinct_keys - 1); }

// Numbers keys in the order in which they first occur.
class KeyNumbers {
 public:
  explicit KeyNumbers(int64_t capacity) : bits_(cell_bits(capacity)), keys_(capacity) {
    cells_ = Buffer<int32_t>(int64_t{1} << bits_);
    std::fill_n(cells_.data(), int64_t{1} << bits_, -1);
  }

  void number(const int64_t* keys, int64_t size, int32_t* numbers) {
    int32_t* cells = cells_.data();
    int64_t* known = keys_.data();
    const int shift = 64 - bits_;
    const uint64_t mask = ~uint64_t{0} >> shift;
    int32_t count = count_;
    for (int64_t i = 0; i < size; ++i) {
      uint64_t cell = hash(keys[i], shift);
      while (cells[cell] >= 0 && known[cells[cell]] != keys[i]) cell = (cell + 1) & mask;
      if (cells[cell] < 0) {
        known[count] = keys[i];
        cells[cell] = count++;
      }
      numbers[i] = cells[cell];
    }
    count_ = count;
  }

  std::span<const int64_t> keys() const { return {keys_.data(), static_cast<size_t>(count_)}; }

 private:
  int bits_;
  int32_t count_ = 0;
  Buffer<int64_t> keys_;
  Buffer<int32_t> cells_;
};

// Writes only the keys that have updates.
bool scatter_compacted(const ScatterProblem& problem, Table& table) {
  const int64_t updates = problem.index.updates();
  KeyNumbers numbering(lesser(updates, problem.index.keys()));
  const Buffer<int32_t> numbers(updates);
  const auto number = [&](const int64_t* keys, Range block) {
    numbering.number(keys, block.size(), &numbers[block.begin]);
  };
  if (!for_key_blocks(problem.index, {0, updates}, number)) return false;

  const std::span<const int64_t> keys = numbering.keys();
  const int64_t width = problem.width;
  const Buffer<char> rows(std::ssize(keys) * width * size_of(problem.dtype));
  ScatterProblem compact = problem;
  compact.self = compact.out = {rows.data(), width, 1};
  compact.index = {.values = {numbers.data(), false}, .length = updates, .slots = std::ssize(keys)};
  visit_bits(problem.dtype, [&]<typename T>(T) {
    const auto listed = [keys](int64_t i) { return keys[i]; };
    copy_rows<T>(problem.self, listed, compact.out, std::identity{}, std::ssize(keys), width);
    run_tables(compact, {&table, 1});
    copy_rows<T>(compact.out, std::identity{}, problem.out, listed, std::ssize(keys), width);
  });
  return true;
}

// Finds every key that occurs more than once, and mistakes a few in a hundred others for such.
class Repeats {
 public:
  // 32 hashes to a word, and 16 to 32 for each update.
  static int64_t words_for(int64_t updates) {
    return std::bit_ceil(static_cast<uint64_t>(updates / 2 + 1));
  }

  // `words` are cleared.
  Repeats(uint64_t* words, int64_t count) : words_(words), shift_(60 - bit_width(count)) {}

  // A hash has one bit for "seen", and above it one for "seen again".
  TORCHOPS_VECTORIZED void note(const int64_t* keys, int64_t count) const {
    uint64_t* words = words_;
    for (int64_t i = 0; i < count; ++i) {
      const uint64_t cell = hash(keys[i], shift_);
      const uint64_t seen = uint64_t{1} << (2 * cell % 64);
      words[cell / 32] |= seen | ((words[cell / 32] & seen) << 1);
    }
  }

  TORCHOPS_INLINE bool has(int64_t key) const {
    const uint64_t cell = hash(key, shift_);
    return ((words_[cell / 32] >> (2 * cell % 64)) & 2) != 0;
  }

 private:
  uint64_t* words_;
  int shift_;
};

// Adds the lone updates of a block to `out`, and appends the others to `keys_left` and `rows_left`.
// Returns how many those are. There is no branch to mispredict: an update that is left adds zeros.
template <typename T>
TORCHOPS_VECTORIZED int64_t add_lone_updates(const ScatterProblem& problem, const Repeats repeats,
                                             const int64_t* keys, Range block, int64_t* keys_left,
                                             T* rows_left) {
  const Rows src = problem.src;
  const Rows out = problem.out;
  const int64_t size = block.end - block.begin;
  const int64_t width = problem.width;
  int32_t places_left[kKeyBlock];
  int64_t left = 0;
  for (int32_t i = 0; i < size; ++i) {
    places_left[left] = i;
    left += repeats.has(keys[i]) ? 1 : 0;
  }
  for (int64_t i = 0; i < left; ++i) keys_left[i] = keys[places_left[i]];
  for (int64_t column = 0; column < width; ++column) {
    T terms[kKeyBlock];
    T sums[kKeyBlock];
    for (int64_t i = 0; i < size; ++i) {
      terms[i] = *src.at<T>(block.begin + i, column);
      sums[i] = *out.at<T>(keys[i], column);
    }
    for (int64_t i = 0; i < left; ++i) {
      rows_left[i * width + column] = std::exchange(terms[places_left[i]], T{});
    }
    add_single_terms(sums, terms, size, sums);
    for (int64_t i = 0; i < size; ++i) *out.at<T>(keys[i], column) = sums[i];
  }
  return left;
}

template <typename T>
bool scatter_sparse_sums(const ScatterProblem& problem, Table& table) {
  const int64_t updates = problem.index.updates();
  std::vector<uint64_t> words(Repeats::words_for(updates));
  const Repeats repeats(words.data(), std::ssize(words));
  const auto note = [&](const int64_t* keys, Range block) { repeats.note(keys, block.size()); };
  if (!for_key_blocks(problem.index, {0, updates}, note)) return false;

  const Buffer<int64_t> keys_left(updates);
  const Buffer<T> rows_left(updates * problem.width);
  int64_t left = 0;
  for_key_blocks(problem.index, {0, updates}, [&](const int64_t* keys, Range block) {
    left += add_lone_updates(problem, repeats, keys, block, &keys_left[left],
                             &rows_left[left * problem.width]);
  });
  if (left == 0) return true;
  ScatterProblem rest = problem;
  rest.src = {rows_left.data(), problem.width, 1};
  rest.index = {.values = {keys_left.data(), true}, .length = left, .slots = problem.index.keys()};
  return scatter_compacted(rest, table);
}

bool has_lone_sums(const ScatterProblem& problem) {
  return problem.reduce == ScatterReduce::Sum && problem.include_self && is_floating(problem.dtype);
}

// `out` holds `self` already. Call it inside parallel_for.
bool scatter_sparse(const ScatterProblem& problem, Table& table) {
  if (!has_lone_sums(problem)) return scatter_compacted(problem, table);
  return visit_float(problem.dtype,
                     [&]<typename T>(T) { return scatter_sparse_sums<T>(problem, table); });
}

bool is_one_range(const ScatterProblem& problem, int workers) {
  return workers == 1 && problem.index.updates() * problem.width <= kCpuHashedWholeMaxElements;
}

}  // namespace

int64_t updates_per_hashed_range(const ScatterProblem& problem, int workers) {
  const int64_t updates = problem.index.updates();
  if (is_one_range(problem, workers)) return updates;
  const int64_t ranges = std::clamp(updates * problem.width / kCpuHashedRangeElements,
                                    2 * int64_t{workers}, 1024 * int64_t{workers});
  return ceil_div(updates, ranges);
}

int64_t hashed_bytes(const ScatterProblem& problem, int64_t updates) {
  const int64_t row_bytes = problem.width * size_of(problem.dtype);
  const int64_t compacted = (int64_t{4} << cell_bits(updates)) + updates * (12 + row_bytes);
  if (!has_lone_sums(problem)) return compacted;
  return compacted + 8 * Repeats::words_for(updates) + updates * (8 + row_bytes);
}

bool scatter_hashed(const ScatterProblem& problem, int workers) {
  const int64_t keys = problem.index.keys();
  if (is_one_range(problem, workers)) {
    keep_all_rows(problem);
    Table table;
    bool in_range = false;
    run_workers(1, [&](int) { in_range = scatter_sparse(problem, table); });
    return in_range;
  }
  const int64_t ranges = problem.index.updates() / updates_per_hashed_range(problem, workers);
  std::vector<Table> tables(workers);
  return for_key_ranges(problem, lesser(Partition::shift_for(keys, ranges), 31), workers,
                        [&](const ScatterProblem& part, int64_t, int worker) {
                          keep_rows(part, {0, part.index.slots});
                          if (part.index.length > 0) scatter_sparse(part, tables[worker]);
                        });
}

}  // namespace torchops::cpu
