// The tuning constants of the CPU kernels.
//
// None of them changes an elementwise result. Some set the order in which floats are summed, and so
// the last bits of a sum. For every sum, those are kRowPackSize, kShortRowPackSize and
// kPacksPerPartialSum. For cross-row sums, so do kRowsPerPartialSum, kMaxSlices, kMinRowsPerSlice
// and kPartColumns; kGrainSize and kBlockElements, which size the slices; and, for a scalar sum
// over a transposed input, kPanelRows and kMaxPanelLength. The others change only the speed.
//
// A percentage is how the time changed with another value, in two runs of
// benchmarks/tuning/sweep.py on two cores of an AMD EPYC (Zen 5), unless another CPU is named.
// There, times beyond the L2 cache vary by up to 25% on their own.
#pragma once

#include "../../numeric/base.h"

namespace torchops::detail::cpu {

// A row kernel's pack has kRowPackSize elements. An elementwise kernel's has more if a register has
// more bytes than that, up to kMaxPackSize.
constexpr int kRowPackSize = 32;
constexpr int kMaxPackSize = 64;

// This many elements of a strided iteration space pass through the buffers at a time. For a cast of
// x[::2], 512 costs +50 to 70%, and 8192 +14 to 18% (but -10 to -16% for a transpose).
constexpr i64 kBlockElements = 2048;

// A tile of a transpose has this many elements, and takes this many bytes of each column. On a Xeon
// (Sapphire Rapids), 256 bytes cost +9%, and four times the elements +13%. A Zen 3 gains 9% with
// 256 bytes.
constexpr i64 kTileElements = 8192;
constexpr i64 kTileColumnBytes = 128;

// Two dimensions with fewer elements than this are too small for a block, and are flattened with
// further ones.
constexpr i64 kSmallPlane = 200;

// Runs with gaps between them are processed where they lie, not gathered, if their overlapping last
// packs recompute at most one element in this many.
constexpr i64 kRepeatOneIn = 4;

// A ComposedCast takes this many packs through each of its three loops at a time.
constexpr i64 kComposedCastPacks = 8;

// A transpose prefetches this many columns ahead, each of which is on a page of its own. On the
// Xeon and the Zen 3, 0 costs +7 to 18%; 4 and 64 are within the measurement noise.
constexpr i64 kPrefetchColumns = 16;

// This many elements of cost 1 pay for waking a thread. 4096 costs a cast of 2^13 elements +180%;
// 262144 costs one of 2^17 +35%.
constexpr i64 kGrainSize = 32768;

// Starting an iteration space of a batch is assumed to cost as much as this many of its elements.
constexpr i64 kBatchEntryOverhead = 256;

// A channel shuffle gives each thread at least this many bytes. 4 KiB costs a shuffle of 11 KiB
// +142 to 148%; 1 MiB costs one of 710 KiB +88 to 97%.
constexpr i64 kShuffleGrainSize = 64 << 10;

// A flat job that moves more bytes than this uses non-temporal stores on any CPU. At 12 MiB they
// cost +77 to 94%; at 192 MiB ordinary stores cost +50 to 84%.
constexpr i64 kNonTemporalAbove = 64 << 20;

// Runs of at least this many elements use software prefetch, because the hardware prefetcher stops
// at the end of each page. Prefetching costs casts of 2^17 elements +11%. On the Xeon, not
// prefetching costs casts of 2^21 +9 to 10%.
constexpr i64 kPrefetchFrom = 1 << 18;

// This is the L3 cache of an AMD CPU. There, an iteration space that moves fewer bytes does not
// prefetch, because the cache keeps up alone. Prefetching costs casts of 2 to 24 MiB up to +15%;
// not prefetching costs casts of 32 to 64 MiB +8 to 37%.
//
// From this size on, an AMD CPU also uses non-temporal stores. With them a cast takes 13 to 53%
// less time as a bare kernel, 7 to 20% less between two other operations, and from 24% less to 26%
// more before a sum.
constexpr i64 kFastCacheBytes = 32 << 20;

// Loads and stores prefetch this many bytes ahead. For casts of 2^21 elements, loads at 512 give -1
// to -3%, and at 16384 +6%; stores at 256 or 16384 cost +3 to 8%.
constexpr int kLoadPrefetchBytes = 4096;
constexpr int kStorePrefetchBytes = 2048;

// The remaining constants are for the row kernel.

// Rows up to this length save costly values in a buffer for later phases, instead of recomputing
// them.
constexpr i64 kMaxCachedRowLength = 1 << 18;

// Quantisation groups up to this length save such values between their passes, on the stack.
constexpr i64 kMaxCachedQuantGroupSize = 1024;

// A panel holds this many rows of a transposed input. Rows longer than kMaxPanelLength get no
// panel.
constexpr i64 kPanelRows = 32;
constexpr i64 kMaxPanelLength = 1 << 16;

// Rows shorter than kRowPackSize use packs of this many elements: one AVX2 register of float32.
constexpr int kShortRowPackSize = 8;

// This many packs of a row, or rows of a cross-row reduction, are added in float32 before their sum
// is added to a float64.
constexpr i64 kPacksPerPartialSum = 64;
constexpr i64 kRowsPerPartialSum = 256;

// A cross-row reduction's rows are cut into slices only as far as gives kMaxSlices tasks, which
// also bounds its threads. Each slice has its own partial sums, which it takes kMinRowsPerSlice
// rows to pay for.
constexpr i64 kMaxSlices = 64;
constexpr i64 kMinRowsPerSlice = 64;

// A row without reductions along it may be cut into parts of at least this many columns.
constexpr i64 kPartColumns = 8192;

}  // namespace torchops::detail::cpu
