// The reducers of cuda/reduce: what differs between reductions, so that they share every strategy.
//
//   Element              what a load yields
//   State                a partial result; State{} is the identity
//   add(state, element, position), add_pack(state, pack, position)
//                        positions count from the block's first term, and ascend within a thread;
//                        a pack is 16 bytes of a run
//   merge(state, other)  in any order
//   settle(state, run)   after add_pack, before the state leaves the block
//   finish(job, state, offset of the output's first term) -> Outcome
//   shift_of(job, offsets)   with kShifts: what an output's terms are measured from. A state gets
//   it
//                        before add and finish, and merge leaves it alone.
//
// Integers go by width, and whatever is uniform and cheap is a run-time flag: there are few types.
#pragma once

#include "cuda/reduce/job.cuh"

namespace torchops::cuda {

using Pack = uint4;

// Repeats a narrow value across a word.
template <typename Bits>
inline constexpr uint32_t kEach = sizeof(Bits) == 1 ? 0x01010101U : 0x00010001U;

// Makes each byte 0 or 1. A bool is true for any byte but 0.
__device__ inline Pack as_truths(Pack pack) {
  const auto truths = [](uint32_t word) {
    return ((word | ((word & 0x7f7f7f7fU) + 0x7f7f7f7fU)) >> 7) & kEach<uint8_t>;
  };
  return {truths(pack.x), truths(pack.y), truths(pack.z), truths(pack.w)};
}

struct Outcome {
  uint64_t bits;
  int64_t position = 0;
  bool proved = true;
};

// The Element of a reducer that casts: any real type, zero-extended.
struct RawElement {
  uint64_t bits;
};

template <typename ElementType>
struct ReducerBase {
  using Element = ElementType;
  static constexpr bool kCasts = std::is_same_v<Element, RawElement>;
  static constexpr bool kHasPosition = false;
  static constexpr bool kShifts = false;
  static constexpr bool kShiftsByMaximum = false;  // which its member `maximum` finds
  static constexpr int kRedoBytes = 0;             // of shared memory; 0 if every outcome is proved
  static constexpr int kPackElements = kPackBytes / sizeof(Element);

  using PackElements = Adjacent<Element, kPackElements>;

  template <typename State>
  __device__ void settle(State&, const Element*) const {}
};

}  // namespace torchops::cuda
