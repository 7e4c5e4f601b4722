// These change speed, never result bits.
#pragma once

#include <cstdint>

namespace torchops::thresholds {

// Up to here, every block reading the whole index costs less than a second launch.
inline constexpr int64_t kOwnedMaxScannedUpdates = 32768;
// Less where finding an update's row takes divisions.
inline constexpr int64_t kOwnedMaxScannedUpdatesOfRows = 16384;
// Beyond this, a skewed index leaves too much of a call to the few blocks that own its slots.
inline constexpr int64_t kOwnedMaxElements = 1 << 21;
// A table costs the same for an empty cell as for a full one; more rounds of them lose to a gather.
inline constexpr int64_t kOwnedMaxWaves = 2;
// Tiles this narrow still fill a 32-byte sector with float32, and spread a hot row over blocks.
inline constexpr int64_t kOwnedTileColumns = 8;
// A row of a per-element index is read once for each tile that it spans.
inline constexpr int64_t kOwnedMaxTilesPerRow = 3;

// Each block clears and merges its own table; fewer elements than this do not repay that.
inline constexpr int64_t kTableMinBlockElements = 8192;
inline constexpr int64_t kTableMinBlockElementsPerCell = 4;

// Larger tables have few replicas and are slow to merge, so they need this many elements for each
// of their bytes to beat partitioning.
inline constexpr int64_t kSmallTableBytes = 24 << 10;
inline constexpr int64_t kLargeTableMinElementsPerByte = 12;

// Partitioning copies every element with its cell number. Wider rows are cheaper to gather.
inline constexpr int64_t kPartitionMaxRowBytes = 32;
// With fewer elements, one block can take them all about as soon as several could merge.
inline constexpr int64_t kPartitionMinSplitElements = 1 << 16;
inline constexpr int64_t kPartitionMinPartElements = 8192;

// More tiles for a slab would cut its chunks into segments of a few elements.
inline constexpr int64_t kSlabWaves = 2;
// A slab's tables take as long as sorting about this many elements.
inline constexpr int64_t kSlabMinElements = 1 << 20;

// Tables visit every output, so they suit only targets with an update for every few cells.
inline constexpr int64_t kTableMaxKeysPerUpdate = 16;

// Up to here one counting launch beats the radix sort's many; beyond, its random writes and hot
// counters cost more.
inline constexpr int64_t kCountedMaxUpdates = 1 << 19;

// Few keys make the counters hot, which costs more than the sort sooner.
inline constexpr int64_t kCountedFewKeys = 1024;
inline constexpr int64_t kCountedMaxUpdatesOfFewKeys = 1 << 18;
// What a block can fetch into the cache in the shadow of its counting.
inline constexpr int64_t kPrefetchedBytesPerBlock = 192 << 10;

// With more keys than this for each update, only the keys that occur become groups. Out of place
// that takes a copy first, so it starts later.
inline constexpr int64_t kSparseKeysPerUpdateInPlace = 2;
inline constexpr int64_t kSparseKeysPerUpdate = 8;

// A call waits for its longest probe sequence, so a hash table is kept nearly empty up to this
// size.
inline constexpr int64_t kRoomyHashEntries = 1 << 16;

// One thread walks a short group, so the limit grows with the time that the whole call takes.
inline constexpr int64_t kMinShortRows = 32;
inline constexpr int64_t kMaxShortRows = 256;
// A block's share of a long group, for each of its threads: enough to repay merging.
inline constexpr int64_t kMinChunkRowsPerThread = 64;
inline constexpr int64_t kMaxChunkRowsPerThread = 256;
// Partial sums may take this much scratch, or as much as the order of the updates.
inline constexpr int64_t kPartialBytes = 512 << 10;
// With fewer updates, a block redoes any unproved sum alone, which saves a launch.
inline constexpr int64_t kRedoMinUpdates = 1 << 15;

}  // namespace torchops::thresholds
