// Many iteration spaces as one job for the caller's threads, which share them out by their work.
#pragma once

#include <vector>

#include "run.h"

namespace torchops::detail::cpu {

class Batch {
 public:
  // As `run`, but for later. It copies the functor, which is so many words.
  void add(Kernel kernel, const u64* functor, int words, const IterSpace& space, int cost);
  void flush();

 private:
  struct Entry {
    Kernel kernel;
    int cost;
    size_t functor, space;  // where they are in `words_`
    i64 begin, end;         // in the work of the whole batch
  };

  void restore(const Entry& entry, IterSpace& space) const;
  void run_part(const Entry& entry, i64 begin, i64 end) const;

  std::vector<Entry> entries_;
  std::vector<u64> words_;
};

}  // namespace torchops::detail::cpu
