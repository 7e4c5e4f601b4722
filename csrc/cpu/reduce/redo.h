// Redoes the float sums of a tile that their intervals did not prove.
#pragma once

#include "cpu/reduce/tiles.h"

namespace torchops::cpu {

// Replaces each of the tile's results that is kUnproved. T is their type.
template <typename T>
void redo_unproved(const Tiling& tiling, const Tile& tile, int64_t divisor, BitsOf<T>* results);

}  // namespace torchops::cpu
