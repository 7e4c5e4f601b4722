// Cuts a reduction into tiles of neighbouring outputs, and a tile's terms into dense blocks.
#pragma once

#include <utility>

#include "cpu/common/workers.h"
#include "cpu/reduce/cast.h"
#include "cpu/reduce/reduce.h"

namespace torchops::cpu {

// The lanes of a tile this wide stay in L1.
inline constexpr int64_t kMaxTileWidth = 1024;
// A cache line of float32 factors.
inline constexpr int64_t kProductTileWidth = 16;
inline constexpr int64_t kMaxLaneBytes = 40;

struct Tile {
  Offsets offsets;  // of its first output
  int64_t first, width;
};

// Terms of a tile's outputs. If the plan is along rows, each output's `terms` are contiguous and
// the outputs lie `stride` apart; otherwise it is the other way round.
template <typename Element>
struct Block {
  const Element* data;
  int64_t outputs, terms, stride;
  int64_t first_position;
};

// A problem with the plan's axes innermost.
class Tiling {
 public:
  Tiling(const ReduceProblem& original, const ReducePlan& chosen)
      : problem(original), plan(chosen), cast(TermCast::of(original)) {
    std::swap(problem.kept.axes[0], problem.kept.axes[plan.tile_axis]);
    std::swap(problem.reduced.axes[0], problem.reduced.axes[plan.run_axis]);
    tiles_per_line_ = ceil_div(problem.kept[0].size, plan.tile_width);
  }

  int64_t tiles() const { return problem.outputs / problem.kept[0].size * tiles_per_line_; }

  // The tiles of one thread.
  int64_t grain() const { return ceil_div(tiles(), plan.threads); }

  Tile tile(int64_t number) const {
    const int64_t line = problem.kept[0].size;
    const int64_t start = number % tiles_per_line_ * plan.tile_width;
    const int64_t first = number / tiles_per_line_ * line + start;
    return {problem.kept.locate(first), first, lesser(plan.tile_width, line - start)};
  }

  Offsets offsets_of(const Tile& tile, int64_t output) const {
    const Axis& across = problem.kept[0];
    return {tile.offsets.in + output * across.stride,
            tile.offsets.out + output * across.out_stride};
  }

  // Calls visit(offset from an output's first term, first position, count) for each part of
  // `terms` that lies in one run.
  template <typename Visit>
  void for_each_run(Range terms, Visit visit) const {
    const int64_t run = problem.reduced[0].size;
    for (int64_t term = terms.begin; term < terms.end;) {
      const int64_t position = term < run ? term : term % run;
      const int64_t count = lesser(run - position, terms.end - term);
      visit(problem.reduced.locate(term).in, position, count);
      term += count;
    }
  }

  // Calls visit(number of the block's first output within the tile, block). Terms that are strided
  // or need a cast pass through a small buffer.
  template <typename Element, typename Visit>
  void for_each_block(const Tile& tile, Range terms, bool casts, Visit visit) const {
    const Axis across{tile.width, problem.kept[0].stride, 0};
    for_each_run(terms, [&](int64_t offset, int64_t position, int64_t count) {
      const Axis along{count, problem.reduced[0].stride, 0};
      const Axis& inner = plan.along_rows ? along : across;
      const Axis& outer = plan.along_rows ? across : along;
      offset += tile.offsets.in;
      if (!casts && (inner.stride == 1 || inner.size == 1)) {
        const Element* data = static_cast<const Element*>(problem.in) + offset;
        return visit(0, Block<Element>{data, tile.width, count, outer.stride, position});
      }
      alignas(64) Element buffer[kBufferElements];
      const int64_t inner_step = lesser(inner.size, kBufferElements);
      const int64_t outer_step = kBufferElements / inner_step;
      for (int64_t o = 0; o < outer.size; o += outer_step) {
        for (int64_t i = 0; i < inner.size; i += inner_step) {
          const int64_t lines = lesser(outer_step, outer.size - o);
          const int64_t length = lesser(inner_step, inner.size - i);
          const int64_t joined = outer.stride == length * inner.stride ? lines : 1;
          for (int64_t line = 0; line < lines; line += joined) {
            copy_terms(offset + (o + line) * outer.stride + i * inner.stride, inner.stride,
                       joined * length, casts, buffer + line * length);
          }
          if (plan.along_rows) {
            visit(o, Block<Element>{buffer, lines, length, length, position + i});
          } else {
            visit(i, Block<Element>{buffer, length, lines, length, position + o});
          }
        }
      }
    });
  }

  // With `casts`, Element is one that cast_terms() takes; without, it is the input's.
  template <typename Element>
  TORCHOPS_OUTLINE void copy_terms(int64_t offset, int64_t stride, int64_t count, bool casts,
                                   Element* buffer) const {
    const void* source = static_cast<const char*>(problem.in) + offset * size_of(problem.in_type);
    if constexpr (requires { cast_terms(cast, source, stride, count, buffer); }) {
      if (casts) return cast_terms(cast, source, stride, count, buffer);
    }
    for (int64_t i = 0; i < count; ++i) buffer[i] = static_cast<const Element*>(source)[i * stride];
  }

  ReduceProblem problem;
  ReducePlan plan;
  TermCast cast;

 private:
  static constexpr int64_t kBufferElements = 4096;

  int64_t tiles_per_line_;
};

void reduce_sum(const Tiling& tiling);
void reduce_extreme(const Tiling& tiling);
void reduce_statistic(const Tiling& tiling);
void reduce_product(const Tiling& tiling);

}  // namespace torchops::cpu
