// The casts' entry points. Every iteration space passed in is simplified and has at least one
// element.
#pragma once

#include <memory>

#include "../engine/cpu/run.h"
#include "rule.h"

namespace torchops::detail {

namespace cpu {

// With `first` set, it only lowers that to the position of each element that overflows.
template <class Set>
void cast(IsaTag<Set>, const CastRule& rule, const IterSpace& space, u64* first);

inline void cast(const CastRule& rule, const IterSpace& space, u64* first = nullptr) {
  with_isa([&](auto isa) { cast(isa, rule, space, first); });
}

}  // namespace cpu

namespace cuda {

void cast(const CastRule& rule, const IterSpace& space, Stream stream);
void find_overflow(const CastRule& rule, const IterSpace& space, u64* first, Stream stream);

// Gathers casts that differ only in their iteration spaces and source dtypes into few launches.
class CastBatch {
 public:
  explicit CastBatch(Stream stream);
  ~CastBatch();
  void add(const CastRule& rule, const IterSpace& space);
  void finish();

 private:
  struct Queues;
  std::unique_ptr<Queues> queues_;
};

}  // namespace cuda
}  // namespace torchops::detail
