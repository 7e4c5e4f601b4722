// Runs a reducer over the tiles of a problem, with a lane for each output of a tile.
//
// A reducer has the types Element and Lane, whose identity is Lane{}, and
//   Arithmetic                          a guard that lives while lanes are added and merged
//   add(lane, element, position)        positions ascend
//   reduce_run(data, count, position)   the Lane of contiguous terms
//   merge(lane, other)                  in any order
//   finish(tiling, tile, lanes)         stores the tile's results
// If its Lane has a `position`, that is the winning term's.
//
// A statistic measures each output's terms from a shift, which its Lane carries. It has
//   empty_lane(problem, offsets)        an output's identity, as lane.emptied() is
//   add_run(lane, data, count)          in place of reduce_run
//   kTermsPerRound                      optional: the most terms to add before a merge
#pragma once

#include "cpu/common/lanes.h"
#include "cpu/reduce/tiles.h"

namespace torchops::cpu {

template <typename Lane>
concept Shifted = requires(Lane lane) { lane.emptied(); };

// Lanes on the stack, uninitialized.
template <typename Lane>
struct TileLanes {
  static_assert(sizeof(Lane) <= kMaxLaneBytes);
  alignas(64) typename Lane::Word words[Lanes<Lane>::words_for(kMaxTileWidth)];

  Lanes<Lane> cleared(int64_t count) {
    const Lanes<Lane> lanes{words, Lanes<Lane>::stride_for(count)};
    lanes.fill(count, Lane{});
    return lanes;
  }

  // The identity of each of `width` lanes, `copies` times over.
  Lanes<Lane> cleared_like(Lanes<Lane> others, int64_t width, int64_t copies) {
    const Lanes<Lane> lanes = cleared(width * copies);
    if constexpr (Shifted<Lane>) {
      for (int64_t i = 0; i < width * copies; ++i) lanes.store(i, others.load(i % width).emptied());
    }
    return lanes;
  }

  template <typename Reducer>
  Lanes<Lane> cleared_for(const Tiling& tiling, const Reducer& reducer, const Tile& tile) {
    const Lanes<Lane> lanes = cleared(tile.width);
    if constexpr (Shifted<Lane>) {
      for (int64_t i = 0; i < tile.width; ++i) {
        lanes.store(i, reducer.empty_lane(tiling.problem, tiling.offsets_of(tile, i)));
      }
    }
    return lanes;
  }
};

template <typename Reducer, typename Lane = typename Reducer::Lane>
TORCHOPS_WIDE_LANE_KERNEL void add_rows(const Reducer reducer, Lanes<Lane> lanes,
                                        const Block<typename Reducer::Element> block) {
  for (int64_t i = 0; i < block.outputs; ++i) {
    Lane lane = lanes.load(i);
    const auto* run = block.data + i * block.stride;
    if constexpr (Shifted<Lane>) {
      reducer.add_run(lane, run, block.terms);
    } else {
      reducer.merge(lane, reducer.reduce_run(run, block.terms, block.first_position));
    }
    lanes.store(i, lane);
  }
}

// Adds kTerms terms to each lane while it is in a register.
template <int kTerms, typename Reducer, typename Lane, typename Element>
TORCHOPS_INLINE void add_to_each_lane(const Reducer& reducer, Lanes<Lane> lanes,
                                      const Block<Element>& block, int64_t term) {
  const Element* data = block.data + term * block.stride;
  TORCHOPS_INDEPENDENT
  for (int64_t i = 0; i < block.outputs; ++i) {
    Lane lane = lanes.load(i);
#pragma GCC unroll 4
    for (int k = 0; k < kTerms; ++k) {
      reducer.add(lane, data[k * block.stride + i], block.first_position + term + k);
    }
    lanes.store(i, lane);
  }
}

template <typename Reducer, typename Lane = typename Reducer::Lane>
TORCHOPS_WIDE_LANE_KERNEL void add_columns(const Reducer reducer, Lanes<Lane> lanes,
                                           const Block<typename Reducer::Element> block) {
  constexpr int kTerms = 4;
  constexpr int64_t kCacheLineBytes = 64;
  constexpr int64_t kPrefetchedRowBytes = 2048;
  int64_t term = 0;
  // Short rows that are read side by side look like no stream to the processor.
  const auto row_bytes = static_cast<int64_t>(block.outputs * sizeof(*block.data));
  const bool prefetches = row_bytes <= kPrefetchedRowBytes && block.terms > 2 * kTerms;
  for (; term + kTerms <= block.terms; term += kTerms) {
    const int64_t ahead = lesser(term + 4 * kTerms, block.terms);
    for (int64_t row = term + 3 * kTerms; prefetches && row < ahead; ++row) {
      const auto* start = reinterpret_cast<const char*>(block.data + row * block.stride);
      for (int64_t byte = 0; byte < row_bytes; byte += kCacheLineBytes)
        __builtin_prefetch(start + byte);
    }
    add_to_each_lane<kTerms>(reducer, lanes, block, term);
  }
  for (; term < block.terms; ++term) add_to_each_lane<1>(reducer, lanes, block, term);
}

template <typename Reducer, typename Lane = typename Reducer::Lane>
TORCHOPS_OUTLINE void merge_lanes(const Reducer& reducer, Lanes<Lane> lanes, Lanes<Lane> others,
                                  int64_t count) {
  for (int64_t i = 0; i < count; ++i) {
    Lane lane = lanes.load(i);
    reducer.merge(lane, others.load(i));
    lanes.store(i, lane);
  }
}

// A few dense columns fill no vector, so kFold of their rows are taken as one wide row.
template <typename Reducer, typename Lane, typename Element>
void add_any_columns(const Reducer& reducer, Lanes<Lane> lanes, Block<Element> block) {
  constexpr int64_t kFold = 32;
  constexpr int64_t kMinFoldedTerms = 8;
  const int64_t width = block.outputs;
  const int64_t folded_terms = block.terms / kFold;
  if (width * kFold <= kMaxTileWidth && block.stride == width && folded_terms >= kMinFoldedTerms) {
    TileLanes<Lane> memory;
    const Lanes<Lane> folded = memory.cleared_like(lanes, width, kFold);
    add_columns(reducer, folded, {block.data, width * kFold, folded_terms, width * kFold, 0});
    if constexpr (requires(Lane lane) { lane.position; }) {
      for (int64_t i = 0; i < width * kFold; ++i) {
        Lane lane = folded.load(i);
        lane.position = block.first_position + lane.position * kFold + i / width;
        folded.store(i, lane);
      }
    }
    for (int64_t row = 0; row < kFold; ++row) {
      merge_lanes(reducer, lanes, folded.from(row * width), width);
    }
    const int64_t done = folded_terms * kFold;
    block = {block.data + done * width, width, block.terms - done, width,
             block.first_position + done};
  }
  add_columns(reducer, lanes, block);
}

template <typename Reducer, typename Lane>
void add_terms(const Tiling& tiling, const Reducer& reducer, const Tile& tile, Range terms,
               bool casts, Lanes<Lane> lanes) {
  using Element = typename Reducer::Element;
  if constexpr (requires { Reducer::kTermsPerRound; }) {
    if (terms.size() > Reducer::kTermsPerRound) {
      TileLanes<Lane> memory;
      for (int64_t begin = terms.begin; begin < terms.end; begin += Reducer::kTermsPerRound) {
        const Lanes<Lane> round = memory.cleared_like(lanes, tile.width, 1);
        const Range part{begin, lesser(begin + Reducer::kTermsPerRound, terms.end)};
        add_terms(tiling, reducer, tile, part, casts, round);
        merge_lanes(reducer, lanes, round, tile.width);
      }
      return;
    }
  }
  tiling.for_each_block<Element>(tile, terms, casts, [&](int64_t first, Block<Element> block) {
    [[maybe_unused]] const typename Reducer::Arithmetic arithmetic{};
    if (tiling.plan.along_rows) return add_rows(reducer, lanes.from(first), block);
    add_any_columns(reducer, lanes.from(first), block);
  });
}

// With `casts`, the input is not of the reducer's Element type.
template <typename Reducer>
void run_reducer(const Tiling& tiling, const Reducer& reducer, bool casts) {
  using Lane = typename Reducer::Lane;
  const int64_t splits = tiling.plan.splits;
  const int64_t outputs = tiling.problem.outputs;
  const int64_t terms = tiling.problem.terms;
  Buffer<typename Lane::Word> partials;
  const auto partials_of = [&](int64_t split, const Tile& tile) {
    return Lanes<Lane>{partials.data(), splits * outputs}.from(split * outputs + tile.first);
  };
  if (splits > 1) {
    partials = Buffer<typename Lane::Word>(Lanes<Lane>::kWords * splits * outputs);
    run_workers(static_cast<int>(splits), [&](int split) {
      TileLanes<Lane> memory;
      for (int64_t number = 0; number < tiling.tiles(); ++number) {
        const Tile tile = tiling.tile(number);
        const Lanes<Lane> lanes = memory.cleared_for(tiling, reducer, tile);
        add_terms(tiling, reducer, tile, share_of(terms, splits, split), casts, lanes);
        for (int64_t i = 0; i < tile.width; ++i) partials_of(split, tile).store(i, lanes.load(i));
      }
    });
  }
  // After a split one thread goes on, so that the others are free for an exact redo.
  const int64_t grain = splits > 1 ? tiling.tiles() : tiling.grain();
  parallel_for(tiling.tiles(), grain, [&](int64_t begin, int64_t end) {
    TileLanes<Lane> memory;
    for (int64_t number = begin; number < end; ++number) {
      const Tile tile = tiling.tile(number);
      const Lanes<Lane> lanes = memory.cleared_for(tiling, reducer, tile);
      if (splits == 1) {
        add_terms(tiling, reducer, tile, {0, terms}, casts, lanes);
      } else {
        [[maybe_unused]] const typename Reducer::Arithmetic arithmetic{};
        for (int64_t split = 0; split < splits; ++split) {
          merge_lanes(reducer, lanes, partials_of(split, tile), tile.width);
        }
      }
      reducer.finish(tiling, tile, lanes);
    }
  });
}

}  // namespace torchops::cpu
