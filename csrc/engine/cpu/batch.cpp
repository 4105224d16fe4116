// Implements Batch: the entries' work is laid end to end, and each thread takes an equal range.
#include "batch.h"

#include <algorithm>

#include "tuning.h"

namespace torchops::detail::cpu {
namespace {

// Returns the outermost dimension that is long enough to be shared evenly, or else the longest.
int dim_to_cut(const IterSpace& space) {
  constexpr i64 kLongEnough = 128;
  int best = space.rank - 1;
  for (int d = best; d >= 0 && space.size[best] < kLongEnough; --d) {
    if (space.size[d] > space.size[best]) best = d;
  }
  return best;
}

}  // namespace

void Batch::add(Kernel kernel, const u64* functor, int words, const IterSpace& space, int cost) {
  const i64 begin = entries_.empty() ? 0 : entries_.back().end;
  const i64 work = (space.elements() + kBatchEntryOverhead) * cost;
  entries_.push_back({kernel, cost, words_.size(), words_.size() + words, begin, begin + work});
  words_.insert(words_.end(), functor, functor + words);
  words_.insert(words_.end(), {u64(space.rank), u64(space.count)});
  words_.insert(words_.end(), space.size, space.size + space.rank);
  for (int k = 0; k < space.count; ++k) {
    const Operand& x = space.operand[k];
    words_.insert(words_.end(), {x.address, u64(x.size), u64(x.role)});
    words_.insert(words_.end(), x.stride, x.stride + space.rank);
  }
}

void Batch::restore(const Entry& entry, IterSpace& space) const {
  const u64* word = &words_[entry.space];
  space.rank = *word++;
  space.count = *word++;
  for (int d = 0; d < space.rank; ++d) space.size[d] = *word++;
  for (int k = 0; k < space.count; ++k) {
    Operand& x = space.operand[k];
    x.address = *word++;
    x.size = *word++;
    x.role = Role(*word++);
    for (int d = 0; d < space.rank; ++d) x.stride[d] = *word++;
  }
}

// Runs the part of `entry` that lies in the range [begin, end) of the batch's work. Neighbouring
// ranges round their common boundary alike, so every element is run exactly once.
void Batch::run_part(const Entry& entry, i64 begin, i64 end) const {
  IterSpace space;
  restore(entry, space);
  const int d = dim_to_cut(space);
  const i64 size = space.size[d], unit = d == 0 ? kMaxPackSize : 1;
  const auto index_at = [&](i64 work) -> i64 {
    if (work >= entry.end) return size;
    const __int128 done = std::max<i64>(work - entry.begin, 0);
    return done * size / (entry.end - entry.begin) / unit * unit;
  };
  const i64 first = index_at(begin), extent = index_at(end) - first;
  if (extent == 0) return;
  space.narrow(d, first, extent);
  run(entry.kernel, &words_[entry.functor], space, entry.cost, /*in_batch=*/true);
}

void Batch::flush() {
  if (entries_.empty()) return;
  // The thread pool does not nest, so the `run` of each part stays on the thread that calls it.
  parallel_for(entries_.back().end, kGrainSize, [&](i64 begin, i64 end) {
    auto entry = std::partition_point(entries_.begin(), entries_.end(),
                                      [&](const Entry& x) { return x.end <= begin; });
    for (; entry != entries_.end() && entry->begin < end; ++entry) run_part(*entry, begin, end);
  });
  entries_.clear();
  words_.clear();
}

}  // namespace torchops::detail::cpu
