// The entry points of the casts, on both devices. Every iteration space passed in must be
// simplified and have at least one element.
#pragma once

#include <memory>

#include "../engine/cpu/run.h"
#include "rule.h"

namespace torchops::detail {

namespace cpu {

// If `first` is not null, nothing is cast: `*first` is lowered to the least position of an element
// that overflows.
template <class Set>
void cast(IsaTag<Set>, const CastRule& rule, const IterSpace& space, u64* first);

inline void cast(const CastRule& rule, const IterSpace& space, u64* first = nullptr) {
  with_isa([&](auto isa) { cast(isa, rule, space, first); });
}

}  // namespace cpu

namespace cuda {

void cast(const CastRule& rule, const IterSpace& space, Stream stream);
// Lowers `*first`, in device memory, to the least position of an element that overflows.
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
