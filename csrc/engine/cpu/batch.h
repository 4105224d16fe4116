// Runs many iteration spaces in one parallel region, divided among the threads by their work.
#pragma once

#include <vector>

#include "run.h"

namespace torchops::detail::cpu {

class Batch {
 public:
  // Queues a call of `run` until `flush`. The functor, of `words` 8-byte words, is copied.
  void add(Kernel kernel, const u64* functor, int words, const IterSpace& space, int cost);
  void flush();

 private:
  struct Entry {
    Kernel kernel;
    int cost;
    size_t functor, space;  // These are offsets into `words_`.
    i64 begin, end;         // This is the entry's range in the work of the whole batch.
  };

  void restore(const Entry& entry, IterSpace& space) const;
  void run_part(const Entry& entry, i64 begin, i64 end) const;

  std::vector<Entry> entries_;
  // The functors and iteration spaces are serialised here, without their unused dimensions and
  // operands.
  std::vector<u64> words_;
};

}  // namespace torchops::detail::cpu
