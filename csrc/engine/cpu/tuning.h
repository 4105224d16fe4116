// The constants that set the CPU kernels' speed, and none of their results.
// A percentage is how the time changed with another value, on two cores of an AMD EPYC (Zen 5), in
// two runs of tuning/sweep.py. There, times beyond the L2 cache move by up to 25% on their own.
#pragma once

#include "../../numeric/base.h"

namespace torchops::detail::cpu {

// Elements in a pack of a row. An elementwise kernel takes more if a register holds more bytes.
constexpr int kRowPackSize = 32;
constexpr int kMaxPackSize = 64;

// Elements that pass through the buffers of a scattered iteration space at a time.
// A cast of x[::2]: 512 elements +50 to 70%, 8192 +14 to 18% (but -10 to -16% for a transpose).
constexpr i64 kBlockElements = 2048;

// Such a block in a transpose: its elements, and the bytes that it takes of each column. On a Xeon
// (Sapphire Rapids): 256 bytes +9%; four times the elements +13%. A Zen 3 gains 9% by 256 bytes.
constexpr i64 kTileElements = 8192;
constexpr i64 kTileColumnBytes = 128;

// Two dimensions with fewer elements than this do not make a block alone.
constexpr i64 kSmallPlane = 200;

// Runs with gaps between them are not packed together, if their last packs repeat no more than this
// share of their elements.
constexpr i64 kRepeatOneIn = 4;

// Packs that a cast with options takes through each of its steps at a time.
constexpr i64 kComposedCastPacks = 8;

// How many columns on a transpose asks for memory. Each is on a page of its own.
// On the Xeon and the Zen 3: 0 +7 to 18%; 4 and 64 are within the noise.
constexpr i64 kPrefetchColumns = 16;

// Elements of cost 1 that pay for waking a thread.
// 4096 costs a cast of 2^13 elements +180%; 262144 costs one of 2^17 +35%.
constexpr i64 kGrainSize = 32768;

// What starting an iteration space of a batch is taken to cost, in its elements.
constexpr i64 kBatchEntryOverhead = 256;

// Bytes that a shuffle gives a thread at least.
// 4 KiB costs a shuffle of 11 KiB +142 to 148%; 1 MiB costs one of 710 KiB +88 to 97%.
constexpr i64 kShuffleGrainSize = 64 << 10;

// Bytes moved, past which any processor's results are stored around the cache.
// 12 MiB stored around it: +77 to 94%. 192 MiB stored through it: +50 to 84%.
constexpr i64 kNonTemporalAbove = 64 << 20;

// Elements in a run, from which on it asks for memory ahead; the hardware stops at each page's end.
// Casts of 2^17 elements that ask: +11%. On the Xeon, casts of 2^21 that do not: +9 to 10%.
constexpr i64 kPrefetchFrom = 1 << 18;

// The L3 cache of an AMD processor. An iteration space that moves less does not ask: the cache
// keeps up alone. Casts of 2 to 24 MiB that ask: up to +15%. Casts of 32 to 64 MiB that do not: +8
// to 37%. From here on, it also stores around the cache. In a bare kernel, a cast then takes 13 to
// 53% less time; between two other operations, 7 to 20% less; before a sum, from 24% less to 26%
// more.
constexpr i64 kFastCacheBytes = 32 << 20;

// How far ahead it then reads and writes, in bytes.
// Casts of 2^21 elements: reads at 512 -1 to -3%, at 16384 +6%; writes at 256 or 16384 +3 to 8%.
constexpr int kLoadPrefetchBytes = 4096;
constexpr int kStorePrefetchBytes = 2048;

// Rows. Unlike the others, the last five of these set the order of a sum, and so its last bits.

// Rows up to this length keep costly values between their phases, in the cache.
constexpr i64 kMaxCachedRowLength = 1 << 18;

// And groups up to this length, on the stack.
constexpr i64 kMaxCachedQuantGroupSize = 1024;

// Rows of a transposed input that are copied together, and the longest that are.
constexpr i64 kPanelRows = 32;
constexpr i64 kMaxPanelLength = 1 << 16;

// The lanes for rows that are shorter than a pack: one register of float32.
constexpr int kShortRowPackSize = 8;

// Packs of a row, and rows of a cross-row reduction, that are added in float32 before they go into
// a float64.
constexpr i64 kPacksPerPartialSum = 64;
constexpr i64 kRowsPerPartialSum = 256;

// Partial sums of a cross-row reduction, which also bounds its threads; and the rows that pay for
// one.
constexpr i64 kMaxSlices = 64;
constexpr i64 kMinRowsPerSlice = 64;

// The least columns of a part, for a row without reductions.
constexpr i64 kPartColumns = 8192;

}  // namespace torchops::detail::cpu
