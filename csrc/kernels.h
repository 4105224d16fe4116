// The entry points of the kernels: addresses, sizes and a stream. Nothing behind them sees torch.
// Every loop passed in is simplified and has at least one element.
#pragma once

#include <functional>
#include <memory>

#include "cast_rule.h"
#include "loop.h"
#include "shuffle.h"

struct CUstream_st;

namespace torchops::detail {

namespace cpu {

// Runs a functor over `packs` whole packs of adjacent elements. `streaming` asks for stores that
// bypass the cache; the outputs are then 32-byte aligned.
using Kernel = void (*)(const void* functor, char* const* data, i64 packs, bool streaming);

// Supplied by the caller's thread pool: calls `body(begin, end)` on parts of [0, count).
void parallel_for(i64 count, i64 grain, const std::function<void(i64, i64)>& body);

// "avx2" or "portable".
const char* instruction_set();

// `cost` is the work for one element, where a cast is 1. It decides when threads pay off.
void run(Kernel kernel, const void* functor, const Loop& loop, int cost = 1);
void cast(const CastRule& rule, const Loop& loop);
void find_overflow(const CastRule& rule, const Loop& loop, u64* first);
void shuffle(const Shuffle& shuffle);

}  // namespace cpu

namespace cuda {

using Stream = CUstream_st*;

void cast(const CastRule& rule, const Loop& loop, Stream stream);
void find_overflow(const CastRule& rule, const Loop& loop, u64* first, Stream stream);

// Returns false, having done nothing, for a shape that the tuned kernels do not take.
bool shuffle(const Shuffle& shuffle, Stream stream);

// Gathers casts that differ only in their loops and source dtypes into few launches.
class CastBatch {
 public:
  explicit CastBatch(Stream stream);
  ~CastBatch();
  void add(const CastRule& rule, const Loop& loop);
  void finish();

 private:
  struct Queues;
  std::unique_ptr<Queues> queues_;
};

}  // namespace cuda

// The plain kernels. They run on the CPU unless `on_cuda` is set.
namespace reference {

struct Place {
  bool on_cuda;
  cuda::Stream stream;
};

void cast(Place place, const i64* x, i32* y, i64 count);
void cast(Place place, const i32* x, i64* y, i64 count);
void convert_halfs(Place place, const f16* x, void* y, DType to, i64 count);
void shuffle_channel(Place place, const void* x, void* y, int element_size, i64 images,
                     i64 channels, i64 pixels, i64 groups);

}  // namespace reference
}  // namespace torchops::detail
