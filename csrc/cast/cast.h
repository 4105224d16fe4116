// The entry points of the casts, on both devices. Every iteration space passed in must be
// simplified and have at least one element.
#pragma once

#include <memory>

#include "../engine/cpu/run.h"
#include "rule.h"

namespace torchops::detail {

namespace cpu {

// If `first` is not null, nothing is cast. Instead, the position of each element that overflows is
// merged into `*first` by an atomic min.
template <class Set>
void cast(IsaTag<Set>, const CastRule& rule, const IterSpace& space, u64* first);

inline void cast(const CastRule& rule, const IterSpace& space, u64* first = nullptr) {
  with_isa([&](auto isa) { cast(isa, rule, space, first); });
}

}  // namespace cpu

namespace cuda {

void cast(const CastRule& rule, const IterSpace& space, Stream stream);
// Merges the position of each overflowing element into `*first`, in device memory, by atomic min.
void find_overflow(const CastRule& rule, const IterSpace& space, u64* first, Stream stream);

// Gathers many casts into few launches. Their rules may differ only in the source dtype and in the
// kind and dtype of the scale. `finish` launches what is still queued.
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
