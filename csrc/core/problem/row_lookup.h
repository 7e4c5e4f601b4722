// Finds the row that an update reads.
#pragma once

#include "core/problem/scatter.h"

namespace torchops {

// rows[update], or `update` if there are no rows. A negative int32 may come out as itself + 2^32.
//
// On the device nothing here waits for a load, as extending an int32's sign would. So the lookups
// of a batch of updates are in flight together.
TORCHOPS_INLINE int64_t look_up_row(IntArray rows, int64_t update) {
#ifdef __CUDA_ARCH__
  const auto* words = static_cast<const uint32_t*>(rows.data);
  auto low = static_cast<uint32_t>(update);
  auto high = static_cast<uint32_t>(rows ? 0 : update >> 32);
  if (rows) low = __ldg(words + (update << static_cast<int>(rows.wide)));
  if (rows && rows.wide) high = __ldg(words + 2 * update + 1);
  return static_cast<int64_t>(uint64_t{high} << 32 | low);
#else
  return rows ? rows[update] : update;
#endif
}

}  // namespace torchops
