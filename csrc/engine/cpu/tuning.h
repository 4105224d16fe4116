// The constants that set the CPU kernels' speed, and none of their results. REASONS
#pragma once

#include "../../numeric/base.h"

namespace torchops::detail::cpu {

// Elements that a kernel handles in one step: one 32-byte register of the narrowest type.
constexpr int kLanes = 32;

// Elements that pass through the buffers of a scattered loop at a time.
constexpr i64 kBlock = 2048;

// The width of such a block in a transpose.
constexpr i64 kTileColumns = 64;

// How many columns on a transpose asks for memory. Each is on a page of its own.
constexpr i64 kColumnsAhead = 16;

// Elements of cost 1 that pay for waking a thread.
constexpr i64 kGrain = 32768;

// Bytes that a shuffle gives a thread at least.
constexpr i64 kShuffleGrain = 64 << 10;

// Bytes moved, past which results are stored around the cache.
constexpr i64 kStreamAbove = 64 << 20;

// Packs in a run, from which on it asks for memory ahead; the hardware stops at each page's end.
constexpr i64 kPrefetchFrom = 8192;

// How far ahead it then reads and writes, in bytes.
constexpr int kLoadAhead = 4096;
constexpr int kStoreAhead = 2048;

}  // namespace torchops::detail::cpu
