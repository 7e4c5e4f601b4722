// The cutoffs of the reduction planner. They change speed, never result bits.
// `./dev sweep --family reduce` times every strategy on the GPU at hand.
#pragma once

#include <cstdint>

namespace torchops::thresholds {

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
// The lanes of a sum, but for one in float64, are cheaper to merge.
inline constexpr int64_t kCpuSumRowsMinTerms = 6;
// Fewer elements do not repay setting up a tile, so tiles then follow the longest kept axis.
inline constexpr int64_t kCpuTileMinElements = 512;
// With this many tiles each, threads are balanced well enough without splitting any.
inline constexpr int64_t kCpuTilesPerThread = 8;

}  // namespace torchops::thresholds
