// The constants that set the GPU kernels' speed, and none of their results.
// A percentage is how the time changed with another value, on an H100 (tuning/sweep.py).
#pragma once

#include "../../numeric/base.h"

namespace torchops::detail::cuda {

// Threads in a block, as a power of two.
// 128 and 512 are within 2% on dense casts, transposes and shuffles.
constexpr int kThreadBits = 8;
constexpr int kThreads = 1 << kThreadBits;

// What a thread moves of the widest operand.
// Dense casts: 8 bytes +6 to 9%, 32 bytes +1 to 5%.
constexpr int kPackBytes = 16;

// A flat kernel takes single elements until its stores are aligned to this.
// An output 16 bytes off a line, left so: +1%.
constexpr u64 kLineBytes = 128;

// Elements past which a run that has no flat kernel gives its odd ends launches of their own.
// Misaligned scaled casts: 2^27 elements unsplit +117%, 2^18 elements split +201%.
constexpr i64 kSplitEndsAbove = 1 << 20;

// A tile holds at most these elements and bytes of shared memory.
// Images to NCHW: 2048 elements +22%, 32768 +2%. Half or twice the bytes are within 1%.
constexpr i64 kTileElements = 8192;
constexpr i64 kTileBytes = 20 << 10;

// Its rows; twice as many for operands of one byte.
// A large transpose: 32 rows +2%, 128 rows +1%.
constexpr i64 kTileRows = 64;

// Two dimensions with fewer elements than this are not tiled.
// 7x7 transposes in tiles, against the strided kernel: +643%.
constexpr i64 kMinTiledElements = 256;

// Along a dimension shorter than this, such as the 3 channels of an image, packs do not lie.
// Images to NHWC with packs along the channels: +1128%.
constexpr i64 kShortRow = 16;

// The boxed kernel. The figures are shares of a copy's bandwidth (`python -m torchops bench
// layouts`); the sweep's is the geometric mean of its random views, which is 70%.

// Tiles of fewer elements give way to boxes. Transposes of 24x13: 96% in boxes, 22% in tiles.
constexpr i64 kFullTile = 4096;

// A box holds at most these elements and bytes of shared memory, before its halo.
// Transposes of 24x13 bytes: 88%; with 8192 elements, 75%. The sweep: 67% with half the bytes.
constexpr i64 kBoxElements = 16384;
constexpr i64 kBoxBytes = 26 << 10;

// How many times as long as an input's runs a box makes those of the output, in bytes.
// 15 dimensions reversed: 44%; with 1, 23%. An odd transpose of float32: 84%; with 4, 78%.
constexpr i64 kBoxOutputWeight = 2;

// Boxes meet at multiples of this in the output, if their halo then adds a half at most.
// An odd transpose of uint8 to float16: 84%; with 16 bytes, 70%; without a halo, 51%.
constexpr i64 kSeamBytes = 32;
constexpr i64 kStepsForHalo = 2;

// Elements in a run of the output: that a box needs, and past which it lists no more dimensions.
constexpr i64 kMinBoxRun = 16;
constexpr i64 kLongBoxRun = 512;

// An input is staged in boxes from so many elements on.
constexpr i64 kMinBoxedElements = 1 << 14;

// If it is adjacent, its rows must be shorter than this; or than that, for bytes in partial packs.
// Crops of 224 bytes: 92%, and 88% in boxes. Of 299 bytes: 68%, and 82% in boxes.
constexpr i64 kShortRunBytes = 128;
constexpr i64 kPartialPackRunBytes = 512;

// Elements of this size are never staged for their gaps alone. 3 floats of 13: 32%, staged 28%.
constexpr i64 kWideElement = 4;

// What a thread takes of those. With twice as much, every third int64 +3%, and every fifth +9%.
// Every third float32, in a bare kernel on an H200: twice +10%, half +0%, a quarter +15%.
constexpr int kSteppedBytes = 16;

// Packs that a thread of a batch handles, to spread the cost of finding its iteration space.
// 300 tensors of 2^17 elements: 1 pack -5%, 16 packs +6%.
constexpr int kBatchRepeats = 4;

// Bytes of iteration spaces in a batch's arguments: the GPU starts on one while the host fills the
// next. 300 tensors, with no host work but planning: 3 KiB +22 to 72%, 28 KiB -10 to -25%.
constexpr int kBatchBytes = 10 << 10;
// Where parameters are limited to 4 KiB, this leaves room for the batch's header and the functor.
constexpr int kSmallBatchBytes = 2560;

// Elements past which a strided tensor of a list gets a tuned launch of its own.
// Transposes: 2048x2048 ones in a batch +176%, 256x256 ones alone +1020%.
constexpr i64 kLaunchAloneAbove = 1 << 21;

// Bytes of a tile of the shuffle of short channels. A small tensor is cut into as many as wanted.
// Of 116 channels: at most 8 KiB +14%, 40 KiB +1%; at least 1 KiB +7%, 24 KiB +2%. On 32 images,
// 64 tiles -9% (but +3% on 4 images), and 4096 tiles +73%.
constexpr i64 kMaxShuffleTileBytes = 24 << 10;
constexpr i64 kMinShuffleTileBytes = 4 << 10;
constexpr i64 kShuffleTilesWanted = 512;

// The row kernel. These also decide the order in which a row is summed. The figures are shares
// of a copy's bandwidth, for bfloat16 (`python -m torchops bench rows`).

constexpr int kMaxRowPackSize = 8;

// Packs that a thread holds. A LayerNorm's backward at 4096: 92% with 4, and 85% with 2.
// A worker that reduces nothing has no use for so many.
constexpr int kPacksPerThread = 4;
constexpr int kPacksWithoutRowReduction = 2;

// Bytes that a thread reads of a row, which must fit its registers; and the most for a long row.
// A LayerNorm of 262144: 80% held, 67% streamed.
constexpr int kThreadReadBytes = 256;
constexpr int kMaxThreadReadBytes = 384;

// Threads in a block: of thread groups within a warp; of one thread group; of a forward's cluster,
// so that several share an SM; and of a part that reduces nothing.
constexpr int kShortRowThreads = 128;
constexpr int kLongRowThreads = 512;
constexpr int kClusterThreads = 256;
constexpr int kSplitThreads = 128;

// Threads on an SM, for workers that reduce. A LayerNorm's backward at 4096: 76% with 512.
// At 8192: 81% as one block, and 88% as two of a third of these.
constexpr int kWorkerThreadsPerSm = 384;

// How many bytes on a forward asks for rows, if it is clustered and if its long rows end in partial
// packs. RMSNorm of 50257: 77% without, 84% with 2 MiB, 90% with 8. Of 32768: 99.5%, 100% and 92%.
constexpr i64 kClusterPrefetchBytes = 2 << 20;
constexpr i64 kPartialPackPrefetchBytes = 8 << 20;

// Longer rows get kernels that gain a little by knowing more. Shorter ones share few kernels.
constexpr i64 kWideRow = 4096;

// For groups in a row that is not reduced: the packs; and the elements, to quantise two-byte
// elements. MXFP4: 101%; with 8 elements 90%; with 1 or 4 packs 98%. SwiGLU with 1x128 blocks: 85%
// with 4 packs.
constexpr int kQuantGroupPacks = 2;
constexpr int kQuantGroupPackSize = 16;

// Bounds on the partial sums: a row's parts that have a total each, and the rows that pay for one.
constexpr int kMaxSummedBlocksPerRow = 1024;
constexpr i64 kMinRowsPerWorker = 4;

// From this many partial sums of a column on, they are added up in two launches.
constexpr i64 kTwoStageReductionFrom = 2048;
constexpr i64 kSecondStageTerms = 64;

// The block-quantisation kernel, counted in its thread tiles of 8 x 8 elements.

// The side of a tile, where its blocks allow. Transposed MXFP8: 85%; with 8, 83%; with 32, 81%.
constexpr int kThreadTilesPerSide = 16;

// Side by side in a warp that transposes; half as many for float4, and in the tallest tiles.
// Transposed 1x128 blocks: 88%; with 4, 85%; with 16, 59%. MXFP4: 88% with 4, and 66% with 8.
constexpr int kTransposingThreadsAlongU = 8;

// The height past which a cluster takes a tile. Transposed rows of 4096: 1% slower with 128.
constexpr int kMaxTileHeight = 64;

}  // namespace torchops::detail::cuda
