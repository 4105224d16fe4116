// Chooses the CPU kernel for a channel shuffle, and shares the work among threads.
#include "../engine/cpu/run.h"
#include "../engine/cpu/tuning.h"
#include "shuffle.h"

namespace torchops::detail::cpu {

void shuffle(const Shuffle& s) {
  // A plane of 1, 2, 4 or 8 aligned bytes can move as one integer.
  if (s.plane <= 8 && s.alignment() == s.plane) {
    parallel_for(
        s.rows, ceil_div(kShuffleGrainSize, s.channels * s.plane),
        [&](i64 begin, i64 end) { with_isa([&](auto isa) { shuffle_rows(isa, s, begin, end); }); });
  } else {
    parallel_for(
        s.rows * s.channels, ceil_div(kShuffleGrainSize, s.plane),
        [&](i64 begin, i64 end) { with_isa([&](auto isa) { copy_planes(isa, s, begin, end); }); });
  }
}

}  // namespace torchops::detail::cpu
