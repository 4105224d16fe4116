// The casts' entry points. Every loop passed in is simplified and has at least one element.
#pragma once

#include <memory>

#include "../engine/cpu/run.h"
#include "rule.h"

namespace torchops::detail {

namespace cpu {

// With `first` set, it only lowers that to the position of each element that overflows.
template <class Set>
void cast(On<Set>, const CastRule& rule, const Loop& loop, u64* first);

inline void cast(const CastRule& rule, const Loop& loop, u64* first = nullptr) {
  with_isa([&](auto isa) { cast(isa, rule, loop, first); });
}

}  // namespace cpu

namespace cuda {

void cast(const CastRule& rule, const Loop& loop, Stream stream);
void find_overflow(const CastRule& rule, const Loop& loop, u64* first, Stream stream);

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
}  // namespace torchops::detail
