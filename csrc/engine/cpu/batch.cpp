#include "batch.h"

#include <algorithm>

#include "tuning.h"

namespace torchops::detail::cpu {
namespace {

// The outermost dimension that is long enough to be shared evenly, or else the longest.
int dim_to_cut(const Loop& loop) {
  constexpr i64 kLongEnough = 128;
  int best = loop.rank - 1;
  for (int d = best; d >= 0 && loop.size[best] < kLongEnough; --d) {
    if (loop.size[d] > loop.size[best]) best = d;
  }
  return best;
}

}  // namespace

void Batch::add(Kernel kernel, const u64* functor, int words, const Loop& loop, int cost) {
  const i64 begin = entries_.empty() ? 0 : entries_.back().end;
  const i64 work = (loop.elements() + kLoopOverhead) * cost;
  entries_.push_back({kernel, cost, words_.size(), words_.size() + words, begin, begin + work});
  words_.insert(words_.end(), functor, functor + words);
  words_.insert(words_.end(), {u64(loop.rank), u64(loop.count)});
  words_.insert(words_.end(), loop.size, loop.size + loop.rank);
  for (int k = 0; k < loop.count; ++k) {
    const Operand& x = loop.operand[k];
    words_.insert(words_.end(), {x.address, u64(x.size), u64(x.role)});
    words_.insert(words_.end(), x.stride, x.stride + loop.rank);
  }
}

void Batch::restore(const Entry& entry, Loop& loop) const {
  const u64* word = &words_[entry.loop];
  loop.rank = *word++;
  loop.count = *word++;
  for (int d = 0; d < loop.rank; ++d) loop.size[d] = *word++;
  for (int k = 0; k < loop.count; ++k) {
    Operand& x = loop.operand[k];
    x.address = *word++;
    x.size = *word++;
    x.role = Role(*word++);
    for (int d = 0; d < loop.rank; ++d) x.stride[d] = *word++;
  }
}

void Batch::run_part(const Entry& entry, i64 begin, i64 end) const {
  Loop loop;
  restore(entry, loop);
  const int d = dim_to_cut(loop);
  const i64 size = loop.size[d], unit = d == 0 ? kMostLanes : 1;
  const auto index_at = [&](i64 work) -> i64 {
    if (work >= entry.end) return size;
    const __int128 done = std::max<i64>(work - entry.begin, 0);
    return done * size / (entry.end - entry.begin) / unit * unit;
  };
  const i64 first = index_at(begin), extent = index_at(end) - first;
  if (extent == 0) return;
  loop.narrow(d, first, extent);
  run(entry.kernel, &words_[entry.functor], loop, entry.cost, /*in_batch=*/true);
}

void Batch::flush() {
  if (entries_.empty()) return;
  // The pool does not nest, so each part stays on its thread.
  parallel_for(entries_.back().end, kGrain, [&](i64 begin, i64 end) {
    auto entry = std::partition_point(entries_.begin(), entries_.end(),
                                      [&](const Entry& x) { return x.end <= begin; });
    for (; entry != entries_.end() && entry->begin < end; ++entry) run_part(*entry, begin, end);
  });
  entries_.clear();
  words_.clear();
}

}  // namespace torchops::detail::cpu
