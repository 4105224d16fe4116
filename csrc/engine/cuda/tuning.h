// The tuning constants of the GPU kernels. A signed percentage is how the time changed with another
// value, on an H100 (benchmarks/tuning/sweep.py).
//
// Most of them change only speed. The following also set the order in which the row kernel adds
// floating-point terms, and so can change how a sum is rounded:
// - Sums along a row: kPackBytes, kMaxRowPackSize, kPacksPerThread, kThreadReadBytes,
//   kMaxThreadReadBytes, kLongRowThreads, kClusterThreads, kWorkerThreadsPerSm, kTransposedThreads
//   and kMinTransposedRows.
// - Sums across rows: all of those, and kPacksWithoutRowReduction, kShortRowThreads,
//   kQuantGroupPacks, kMaxSummedBlocksPerRow, kMinRowsPerWorker, kTwoStageReductionFrom and
//   kSecondStageTerms.
#pragma once

#include "../../numeric/base.h"

namespace torchops::detail::cuda {

// A block of an elementwise kernel has 2^kThreadBits threads. 128 and 512 are within 2% on dense
// casts, transposes and shuffles.
constexpr int kThreadBits = 8;
constexpr int kThreads = 1 << kThreadBits;

// A pack has this many bytes of the widest operand (in the row kernel, of the narrowest). Dense
// casts: 8 bytes +6 to 9%, 32 bytes +1 to 5%.
constexpr int kPackBytes = 16;

// The flat kernel takes single elements until its stores are aligned to this many bytes. Leaving an
// output 16 bytes off a cache line: +1%.
constexpr u64 kLineBytes = 128;

// If a functor has no flat kernel, a contiguous output of more elements than this gets separate
// launches for its misaligned ends. Misaligned scaled casts: 2^27 elements unsplit +117%, 2^18
// elements split +201%.
constexpr i64 kSplitEndsAbove = 1 << 20;

// A tile holds at most this many elements, and this many bytes of shared memory. Images to NCHW:
// 2048 elements +22%, 32768 +2%. Half or twice the bytes are within 1%.
constexpr i64 kTileElements = 8192;
constexpr i64 kTileBytes = 20 << 10;

// A tile has at most this many rows, or twice as many if a staged operand has one-byte elements. A
// large transpose: 32 rows +2%, 128 rows +1%.
constexpr i64 kTileRows = 64;

// Two dimensions with fewer elements than this are not tiled.
// 7x7 transposes in tiles, against the strided kernel: +643%.
constexpr i64 kMinTiledElements = 256;

// Packs do not lie along a dimension shorter than this, such as the 3 channels of an image. Images
// to NHWC with packs along the channels: +1128%.
constexpr i64 kShortRow = 16;

// The next constants are for the boxed kernel. Their figures are shares of a copy's bandwidth
// (`python -m torchops bench layouts`). That benchmark's random views have a geometric mean of 70%.

// Boxes replace tiles of fewer elements than this. Transposes of 24x13: 96% in boxes, 22% in tiles.
constexpr i64 kFullTile = 4096;

// A box holds at most this many elements and bytes of shared memory, not counting its halo.
// Transposes of 24x13 bytes: 88%; with 8192 elements, 75%. The random views: 67% with half the
// bytes.
constexpr i64 kBoxElements = 16384;
constexpr i64 kBoxBytes = 26 << 10;

// A box aims for output runs of this many times the bytes of its input runs. 15 dimensions
// reversed: 44%; with 1, 23%. An odd transpose of float32: 84%; with 4, 78%.
constexpr i64 kBoxOutputWeight = 2;

// Boxes meet at multiples of kSeamBytes in the output, if the halo that this needs adds at most 1 /
// kStepsForHalo to a box. An odd transpose of uint8 to float16: 84%; with 16 bytes, 70%; without a
// halo, 51%.
constexpr i64 kSeamBytes = 32;
constexpr i64 kStepsForHalo = 2;

// A box needs output runs of at least kMinBoxRun elements. A run that has kLongBoxRun elements
// takes in no further dimension.
constexpr i64 kMinBoxRun = 16;
constexpr i64 kLongBoxRun = 512;

// An input is staged in boxes only if it has at least this many elements.
constexpr i64 kMinBoxedElements = 1 << 14;

// An input with contiguous rows is staged only if they are shorter than kShortRunBytes or, for
// one-byte elements in partial packs, than kPartialPackRunBytes. Crops of 224 bytes: 92%, and 88%
// in boxes. Of 299 bytes: 68%, and 82% in boxes.
constexpr i64 kShortRunBytes = 128;
constexpr i64 kPartialPackRunBytes = 512;

// Elements of at least this many bytes are never staged merely because they have gaps between them.
// 3 floats of 13: 32%, staged 28%.
constexpr i64 kWideElement = 4;

// A thread of a cast reads this many bytes from a slice with a step (cast/stepped.h). With twice as
// much, every third int64 +3%, and every fifth +9%. Every third float32, in a bare kernel on an
// H200: twice +10%, half +0%, a quarter +15%.
constexpr int kSteppedBytes = 16;

// A thread of a batch handles this many packs, to spread the cost of finding its iteration space.
// 300 tensors of 2^17 elements: 1 pack -5%, 16 packs +6%.
constexpr int kBatchRepeats = 4;

// A batch's parameters hold this many bytes of iteration spaces. The GPU starts on one batch while
// the host fills the next. 300 tensors, with no host work but planning: 3 KiB +22 to 72%, 28 KiB
// -10 to -25%.
constexpr int kBatchBytes = 10 << 10;
// The row kernel's entries are larger. This leaves 8 KiB of the 32 for the largest functor.
// AdamW8bit's step of 272 tensors takes 3% longer with 10 KiB than with 29.
constexpr int kRowBatchBytes = 22 << 10;
// Where parameters are limited to 4 KiB, this leaves room for the batch's header and the functor.
constexpr int kSmallBatchBytes = 2560;

// In cast_many, a strided tensor of more elements than this gets a launch of its own. Transposes:
// 2048x2048 ones in a batch +176%, 256x256 ones alone +1020%.
constexpr i64 kLaunchAloneAbove = 1 << 21;

// These bound the bytes in a tile of the shuffle of short channels. Within the bounds, a tensor is
// cut into kShuffleTilesWanted tiles. With 116 channels: at most 8 KiB +14%, 40 KiB +1%; at least 1
// KiB +7%, 24 KiB +2%. On 32 images, 64 tiles -9% (but +3% on 4 images), and 4096 tiles +73%.
constexpr i64 kMaxShuffleTileBytes = 24 << 10;
constexpr i64 kMinShuffleTileBytes = 4 << 10;
constexpr i64 kShuffleTilesWanted = 512;

// The next constants are for the row kernel (row_plan.h). Their figures are shares of a copy's
// bandwidth, for bfloat16 (`python -m torchops bench rows`).

// A pack has at most this many elements, except where kQuantGroupPackSize applies.
constexpr int kMaxRowPackSize = 8;

// A thread usually holds kPacksPerThread packs. A LayerNorm's backward at 4096: 92% with 4, and 85%
// with 2. The norm of 135M gradients: 115 us, and 148 with 2. A worker that sums columns, and
// reduces nothing along its rows, has no use for so many.
constexpr int kPacksPerThread = 4;
constexpr int kPacksWithoutRowReduction = 2;

// A thread holds at most kThreadReadBytes of a row's inputs in registers, or kMaxThreadReadBytes
// where a long row doubles its packs. A LayerNorm of 262144: 80% held, 67% streamed.
constexpr int kThreadReadBytes = 256;
constexpr int kMaxThreadReadBytes = 384;

// These limit the threads in a block.
constexpr int kShortRowThreads = 128;  // The block holds thread groups that lie within a warp.
constexpr int kLongRowThreads = 512;   // The block takes a long row, or holds workers.
constexpr int kClusterThreads = 256;   // The block is in a cluster, and small so as to share an SM.
constexpr int kSplitThreads = 128;     // The block takes part of a row, and reduces nothing.

// A transposed block has about kTransposedThreads threads, and at least kMinTransposedRows rows. A
// softmax of 21 to 256 channels is within 4% with 128 threads.
constexpr int kTransposedThreads = 256;
constexpr int kMinTransposedRows = 8;

// An SM runs this many threads of workers that also reduce along their rows. A LayerNorm's backward
// at 4096: 76% with 512. At 8192: 81% as one block, and 88% as a cluster of two blocks with a third
// of these threads each.
constexpr int kWorkerThreadsPerSm = 384;

// A forward prefetches this many bytes ahead: the first if a cluster takes its rows, the second if
// its long rows end in partial packs. RMSNorm of 50257: 77% without, 84% with 2 MiB, 90% with 8. Of
// 32768: 99.5%, 100% and 92%.
constexpr i64 kClusterPrefetchBytes = 2 << 20;
constexpr i64 kPartialPackPrefetchBytes = 8 << 20;

// A worker that only sums columns prefetches this many of its rows ahead. A sum of the leading
// dimensions: 91%; with 1, 88%; with 3, 90%. One that also stores its rows is 7 to 21% slower
// with 2.
constexpr int kColumnSumPrefetchRows = 2;

// Rows of more elements than this get more specialised kernels, which are a little faster. Shorter
// rows share few kernels, which saves compilations.
constexpr i64 kWideRow = 4096;

// If a row has quantisation groups and no reduction along it, a thread holds kQuantGroupPacks
// packs. If it only quantises two-byte elements, a pack has kQuantGroupPackSize of them. MXFP4:
// 101%; with 8 elements 90%; with 1 or 4 packs 98%. SwiGLU with 1x128 blocks: 85% with 4 packs.
constexpr int kQuantGroupPacks = 2;
constexpr int kQuantGroupPackSize = 16;

// Such a pack is *costly* if each group has more reductions than this. A thread then holds only
// one: with two, AdamW8bit's step, which has three reductions, spills 208 bytes. It takes
// kCostlyPacksPerThread of them in a grid-stride loop, since its scalars and its item's look-up are
// a fifth of the instructions for one. That step's kernels take 4.63 ms for 1.2B values; with 4
// packs, 4.72; with 16, 4.68. For 135M values they take 0.65, 0.63 and 0.71 ms.
constexpr int kMaxQuantGroupReductions = 2;
constexpr int kCostlyPacksPerThread = 8;

// With up to this many reductions, a costly pack's registers are limited so that an SM runs
// kQuantGroupThreadsPerSm threads. With 768, that step spills and takes 5% longer. With amsgrad it
// has five reductions, and is left all its registers.
constexpr int kMaxLimitedQuantGroupReductions = 3;
constexpr int kQuantGroupThreadsPerSm = 640;

// A one-byte output counts as transposed from this many rows on. A block stages at most
// kMaxStagedBytes of such outputs, so that an SM still holds two blocks.
constexpr i64 kMinTransposedOutputRows = 32;
constexpr i64 kMaxStagedBytes = 100 << 10;

// These bound the number of partial sums. The first limits the blocks of a split row, each of which
// has its own sum for a scalar reduction. A sum of 2^27 elements: 87 us; with 1024 blocks, 88; with
// 128, 91. The second is the rows that justify another worker.
constexpr int kMaxSummedBlocksPerRow = 256;
constexpr i64 kMinRowsPerWorker = 4;

// From kTwoStageReductionFrom partial sums of a column on, they are added up in two launches, of
// which the first leaves kSecondStageTerms.
constexpr i64 kTwoStageReductionFrom = 2048;
constexpr i64 kSecondStageTerms = 64;

// The next constants are for the block-quantisation kernel. They count thread tiles, the 8 x 8
// elements that one thread holds.

// A tile has this many thread tiles on each side, where its quantisation blocks allow. Transposed
// MXFP8: 85%; with 8, 83%; with 32, 81%.
constexpr int kThreadTilesPerSide = 16;

// In a warp that transposes, this many threads lie side by side along the input; half as many for
// float4, and in the tallest tiles. Transposed 1x128 blocks: 88%; with 4, 85%; with 16, 59%. MXFP4:
// 88% with 4, and 66% with 8.
constexpr int kTransposingThreadsAlongU = 8;

// A tile taller than this is shared by a cluster. Transposed rows of 4096: 1% slower with 128.
constexpr int kMaxTileHeight = 64;

}  // namespace torchops::detail::cuda
