// Every cutoff between strategies, with its reason. They change speed, never result bits.
#pragma once

#include <cstdint>

namespace torchops::thresholds {

// ---- CUDA scatter strategies. Set on an H100, with `./dev sweep --family scatter`.

// Up to here, every block reading the whole index costs less than a second launch.
inline constexpr int64_t kOwnedMaxScannedUpdates = 32768;
// Less where finding an update's row takes divisions.
inline constexpr int64_t kOwnedMaxScannedUpdatesOfRows = 16384;
// A skewed index leaves every update to the blocks that own its slot. That is worth the risk for
// fewer updates if one block takes the whole of a row, or if `atomic` could run the call.
inline constexpr int64_t kOwnedMaxContestedUpdates = 20480;
// Integer cells are small, so many fit in two waves; but `atomic` need not visit them.
inline constexpr int64_t kOwnedMaxIntegerOutputs = 1 << 20;
// A segment reduction reads more elements than this faster.
inline constexpr int64_t kOwnedMaxElements = 1 << 23;
// A table costs the same for an empty cell as for a full one; more rounds of them lose to a segment
// reduction.
inline constexpr int64_t kOwnedMaxWaves = 2;
// Tiles this narrow still fill a 32-byte sector with float32, and spread a hot row over blocks.
inline constexpr int64_t kOwnedTileColumns = 8;
// A row of a per-element index is read once for each tile that it spans.
inline constexpr int64_t kOwnedMaxTilesPerRow = 4;
// Fewer rows leave most multiprocessors idle.
inline constexpr int64_t kOwnedMinRows = 32;
// A table visits every output, which a segment reduction need not.
inline constexpr int64_t kOwnedMaxKeysPerUpdate = 16;

// Atomics on the target cost least to start, and most for each element. Where a table fits, they
// are kept until it has this many elements for each of its bytes, or this many in all; in place, at
// least while they take no longer than the table's second launch.
inline constexpr int64_t kAtomicMaxElementsPerTableByte = 48;
inline constexpr int64_t kAtomicMaxElementsOfFewSlots = 9 << 17;
inline constexpr int64_t kAtomicElementsOfOneLaunch = 1 << 19;
// Elsewhere, beyond this size, for targets in which a group would find too few updates to combine.
inline constexpr int64_t kAtomicMaxElements = 3 << 20;
inline constexpr int64_t kAtomicMaxNarrowWidth = 8;
inline constexpr int64_t kAtomicMaxScalarsPerKey = 2;
inline constexpr int64_t kAtomicMaxNarrowRowsPerKey = 16;
inline constexpr int64_t kAtomicMinWideKeysPerUpdate = 4;
// Wider strips would leave a block too few rows to collect a busy one's updates.
inline constexpr int64_t kAtomicMaxStripWidth = 128;

// Each block clears and merges its own table; fewer elements than this do not repay that.
inline constexpr int64_t kTableMinBlockElements = 8192;
inline constexpr int64_t kTableMinBlockElementsPerCell = 4;

// A table is slow to merge, so it needs this many elements for each of its bytes.
inline constexpr int64_t kTableMinElementsPerByte = 2;
// Shorter rows of a full index are quicker to own, in spite of the table's replicas.
inline constexpr int64_t kTableMinRowUpdates = 4096;

// Partitioning copies every element with its cell number. Wider rows are cheaper to group.
inline constexpr int64_t kPartitionMaxRowBytes = 32;
// So are narrow ones in a larger call, unless each output gets many.
inline constexpr int64_t kPartitionMaxSparseElements = 3 << 19;
inline constexpr int64_t kPartitionMinElementsPerOutput = 8;
// The tables that an element may pay for. A new target has to be visited anyway.
inline constexpr int64_t kPartitionMaxBytesPerElement = 256;
inline constexpr int64_t kPartitionMaxBytesPerElementInPlace = 32;
// With fewer elements for each, one block can take a heavy tile about as soon as several could
// merge.
inline constexpr int64_t kMinPartElements = 4096;

// More tiles for a slab would cut its chunks into spans of a few elements.
inline constexpr int64_t kSlabWaves = 2;
// A slab's tables take as long as sorting about this many elements.
inline constexpr int64_t kSlabMinElements = 1 << 20;

// Up to here counting is as quick as partitioning, and minds a skewed index less.
inline constexpr int64_t kCountedFirstScalars = 1 << 15;
inline constexpr int64_t kCountedFirstUpdates = 3 << 15;
// Up to here one counting launch beats a sort; beyond, its random writes and hot counters cost
// more.
inline constexpr int64_t kCountedMaxUpdates = 1 << 19;

// Up to so many updates and groups, one block counts them sooner than several could agree.
inline constexpr int64_t kCountedMaxBlockItems = 5120;

// So few keys would make the counters hot, so each block first counts them in shared memory.
inline constexpr int64_t kCountedMaxLocalKeys = 8192;

// `binned` looks at every key's counter, and the radix sort does not.
inline constexpr int64_t kBinnedMaxKeysPerUpdate = 32;
// Splitting a tile takes three barriers, which a smaller one does not repay.
inline constexpr int kBinnedMinHeavyUpdates = 1 << 14;

// One thread reduces a run of sorted scalars, so longer runs leave most of its warp idle.
inline constexpr int64_t kRunsMaxUpdatesPerKey = 4;

// With more keys than this for each update, only the keys that occur become groups. Out of place
// that takes a copy first, so it starts later.
inline constexpr int64_t kSparseKeysPerUpdateInPlace = 2;
inline constexpr int64_t kSparseKeysPerUpdate = 8;

// A call waits for its longest probe sequence, so a hash table is kept a sixth full while it stays
// in the cache, and emptier still while it is small.
inline constexpr int64_t kRoomyHashEntries = 1 << 20;
inline constexpr int64_t kRoomiestHashEntries = 1 << 16;

// One thread walks a short group, so the limit grows with the time that the whole call takes.
inline constexpr int64_t kMinShortRows = 32;
inline constexpr int64_t kMaxShortRows = 256;
// A block's share of a long group, for each of its threads: enough to repay merging. Less in a
// small call, which waits for its longest thread, and more where the partial sums would not fit.
inline constexpr int64_t kMinChunkRowsPerThread = 16;
inline constexpr int64_t kChunkRowsPerThread = 64;
inline constexpr int64_t kMaxChunkRowsPerThread = 256;
// Partial sums may take this much scratch, or as much as the order of the updates.
inline constexpr int64_t kPartialBytes = 512 << 10;
// With fewer updates, a block redoes any unproved sum alone, which saves a launch.
inline constexpr int64_t kRedoMinUpdates = 1 << 15;

// Rows that are not aligned are read several columns to a thread from here. Narrower ones would
// waste most of each sector, and fewer would leave multiprocessors idle.
inline constexpr int64_t kSpacedMinWidth = 24;
inline constexpr int64_t kSpacedMinElements = 1 << 19;

// A take sorts its index if that saves reading long rows several times from beyond the cache, and
// has enough of them to repay the sort's launches.
inline constexpr int64_t kOrderedTakeMinRowBytes = 128;
inline constexpr int64_t kOrderedTakeMinUpdatesPerKey = 3;
inline constexpr int64_t kOrderedTakeMinTableBytes = 48 << 20;
inline constexpr int64_t kOrderedTakeMinUpdates = 1 << 19;

// ---- When a scatter's operands are worth rearranging.

// Memory is read in sectors of this size, so a row whose elements lie further apart wastes most
// of each one.
inline constexpr int64_t kSectorBytes = 32;
// Smaller operands stay in cache, where that waste costs less than the launch of a copy.
inline constexpr int64_t kRearrangeMinElements = 1 << 20;
// A larger table than this many times the updates is never copied for speed, so that the cost of
// a call in place follows its updates.
inline constexpr int64_t kRearrangeMaxTablePerUpdate = 2;
// A thinner matrix leaves most of each transposed tile empty.
inline constexpr int64_t kTransposeMinSide = 16;
// A GPU scatters column by column without any copy if each column's slots fit in shared memory,
// and there are enough columns to give each multiprocessor one.
inline constexpr int64_t kByColumnMaxSlots = 4096;
inline constexpr int64_t kByColumnMinColumns = 128;

// ---- The elementwise steps around a scatter.

// Fewer elements do not repay waking a CPU thread; PyTorch's own elementwise grain.
inline constexpr int64_t kElementwiseGrain = 32768;
// A block's size, and the elements that each thread takes so that several loads are in flight.
inline constexpr int kElementwiseThreads = 256;
inline constexpr int kElementwisePerThread = 4;

// ---- CPU threads. Work is counted in float32 terms of a sum; set on a 16-core Xeon.

// A parallel region costs about 8 µs, however few of the pool's threads have work.
inline constexpr int64_t kCpuParallelMinWork = 1 << 15;
// A smaller share does not repay a thread's own setup, and the lines that it takes from others.
inline constexpr int64_t kCpuWorkPerThread = 1 << 11;

// ---- CPU scatter strategies.

// The share of one thread in a loop that only copies or checks elements.
inline constexpr int64_t kCpuScatterElementsPerThread = 1 << 15;
// With more keys per update than this, visiting every key costs more than hashing or sorting.
inline constexpr int64_t kCpuDenseMaxKeysPerUpdate = 8;
// A table this small costs less than setting up a hash table, however few the updates.
inline constexpr int64_t kCpuTinyTableElements = 512;
// A wider row repays its share of a grouping, and fills whole cache lines when gathered.
inline constexpr int64_t kCpuTableMaxWidth = 15;
// A larger table misses the processor's nearer caches at every update.
inline constexpr int64_t kCpuTableMaxElements = 1 << 18;
// A thread clears and merges its own table; fewer updates do not repay that.
inline constexpr int64_t kCpuTableMinUpdatesPerKey = 2;
// A table for one range of keys fits the second-level cache.
inline constexpr int64_t kCpuRangeTableElements = 1 << 14;
// Enough ranges to balance the threads; each further one is a stream for the copy to write.
inline constexpr int64_t kCpuRangesPerThread = 8;
// An update that is first copied into its range costs this many times as much.
inline constexpr int64_t kCpuPartitionCost = 3;
// Up to here, one thread loses less to cache misses than it would by copying updates into ranges.
inline constexpr int64_t kCpuHashedWholeMaxElements = 1 << 18;
// The hash table and the lanes of this many updated elements stay in the nearer caches.
inline constexpr int64_t kCpuHashedRangeElements = 1 << 11;
// Grouping an update costs about as much as adding this many terms.
inline constexpr int64_t kCpuGroupingWork = 8;
// Short slices share a table up to this size, which fits the first-level cache.
inline constexpr int64_t kCpuSliceTableElements = 1 << 10;
// One thread can write to this many places in turn without missing its TLB.
inline constexpr int64_t kCpuPartitionBuckets = 256;
// Groups up to this long are never split: merging the pieces would cost as much as adding them.
inline constexpr int64_t kCpuUnsplitGroupUpdates = 256;
// A pool of exact accumulators this large fits the second-level cache.
inline constexpr int64_t kCpuExactPoolBytes = 1 << 19;
// A column costs BandedSums about this many times less than it costs an ExactSum.
inline constexpr int64_t kCpuBandedSpeedup = 4;

// ---- Reductions. The CUDA ones were set on an H100, with `./dev sweep --family reduce`.

// Below this, a row has too few 16-byte packs to repay a team of lanes.
inline constexpr int64_t kRowsMinBytes = 64;
// The ends of a misaligned row are read element by element, which shows up to here.
inline constexpr int64_t kMisalignedRowsMinBytes = 512;
// Staged rows are read element by element throughout, so narrow types leave them sooner.
inline constexpr int64_t kMisalignedRowsMinTerms = 128;
// A thread's share of a row, in batches of loads, before a second lane is worth its setup.
inline constexpr int64_t kRowsMinBatches = 2;
// A thread's share of a long row, in batches of loads. Longer shares leave a ragged last wave.
inline constexpr int64_t kRowsMaxBatches = 8;
// With this many waves of blocks, the last one hardly shows.
inline constexpr int64_t kRowsWaves = 8;
// A thread's share of a staged row, in bytes.
inline constexpr int64_t kShortRowsLaneBytes = 64;
// A split costs one or two more launches, which is the latency of about this many batches.
inline constexpr int64_t kUnsplitMaxBatches = 8;
// Each thread of a split block has at least this many batches to repay its merges.
inline constexpr int64_t kSplitMinBatches = 2;
// If one wave of blocks would fill less than this share of the device, take several waves.
inline constexpr int64_t kOneWaveMinPercent = 85;
inline constexpr int64_t kSplitWaves = 4;
// Shorter blocks do not repay the launches that this adds.
inline constexpr int64_t kSplitWavesMinBatches = 24;
// More outputs would need too much scratch for that.
inline constexpr int64_t kSplitWavesMaxOutputs = 1 << 15;
// One block merges this many partial results in about the time of a launch.
inline constexpr int64_t kLastBlockMaxPartials = 8192;
// One block redoes this many terms in less than ten times the call's usual time.
inline constexpr int64_t kLastBlockMaxRedoTerms = 1 << 18;
// Reading this much takes no longer than launching, so fewer launches beat more blocks.
inline constexpr int64_t kHostBoundMaxBytes = int64_t{32} << 20;
// With more terms, the strided kernel has enough loads in flight for one output a thread.
inline constexpr int64_t kShortColumnsMaxTerms = 12;
// Where few outputs are neighbours, the strided kernel also has lanes to merge.
inline constexpr int64_t kNarrowShortColumnsMaxTerms = 64;
// Four float64 sums leave a thread few registers for its loads.
inline constexpr int64_t kDoubleShortColumnsMaxTerms = 7;
// With fewer outputs, short_columns leaves most of the device idle while it loops.
inline constexpr int64_t kNarrowShortColumnsMinOutputs = 1 << 16;
// A warp across the columns reads whole cache lines.
inline constexpr int kColumnsMinWidth = 32;
// Misaligned columns share their edge sectors with the next tile, so their tiles are wider.
inline constexpr int kStridedMinWidth = 256;
// With fewer of a block's threads at work, their loads leave memory idle.
inline constexpr int kBusyBlockMinThreads = 192;
// Narrow types have the fewest bytes in flight, so they then give up the wide tile.
inline constexpr int kNarrowStridedWidth = 64;
// A tile this wide uses most of the lines that it touches.
inline constexpr int64_t kWholeLinesMinBytes = 512;
// An input this small comes from L2, where tiles one sector wide are fast enough to avoid a split.
inline constexpr int64_t kNarrowTilesMaxBytes = int64_t{8} << 20;
// Several reduced axes with a shorter innermost run are walked along their longest instead.
inline constexpr int64_t kStridedMinRun = 8;

// On the CPU, a shorter row does not repay merging its vector lanes.
inline constexpr int64_t kCpuRowsMinTerms = 16;
// The lanes of a sum, but for one in float64, are cheaper to merge; 64-bit integers that are
// searched for an extreme need none.
inline constexpr int64_t kCpuCheapRowsMinTerms = 6;
// A shorter row of such integers is searched faster one term at a time than in vectors.
inline constexpr int64_t kCpuIntegerVectorMinTerms = 48;
// Finishing an output costs about as much as adding this many terms.
inline constexpr int64_t kCpuWorkPerOutput = 8;
// Fewer elements do not repay setting up a tile, so tiles then follow the longest kept axis.
inline constexpr int64_t kCpuTileMinElements = 512;
// With this many tiles each, threads are balanced well enough without splitting any.
inline constexpr int64_t kCpuTilesPerThread = 8;
// Narrower strips of long columns are read too slowly, so their terms are split instead.
inline constexpr int64_t kCpuColumnsMinWidth = 256;
// Terms are split only if whole tiles would keep the threads less busy than this.
inline constexpr int64_t kCpuBusyMinPercent = 80;
// A shorter piece of a row does not repay the merge that follows.
inline constexpr int64_t kCpuSplitRowMinTerms = 1024;
// In the exact redo, a shorter row does not repay merging its lanes in every band.
inline constexpr int64_t kCpuRedoRowsMinTerms = 64;

// ---- ExactSum and the distributed sums.

// Each worker clears and merges its own copy of the sums; fewer terms a digit do not repay that.
inline constexpr int64_t kDepositMinTermsPerCell = 8;
// Two blocks' tables then fit in a multiprocessor of an A100 or H100.
inline constexpr int64_t kDepositMaxTableBytes = 80 * 1024;
// Tens of microseconds on one core, which repays waking another thread.
inline constexpr int64_t kDepositCpuGrain = 16384;

// ---- Permutations.

// About 15 µs of work on one core, which repays a parallel region.
inline constexpr int64_t kPermutationCpuGrain = 2048;

}  // namespace torchops::thresholds
