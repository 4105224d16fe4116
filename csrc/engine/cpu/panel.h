// A panel is a copy of a few rows of a transposed input, in which each row is adjacent. If the row
// kernel read that input in place, every element would load a cache line of its own.
#pragma once

#include <memory>

#include "../row_space.h"
#include "run.h"
#include "tuning.h"

namespace torchops::detail::cpu {

class Panel {
 public:
  // Returns whether operand `k` is read through a panel.
  static bool is_for(const RowSpace& space, int k) {
    const Operand& x = space.operand[k];
    return x.role == Role::input && space.segment[k].loop >= 0 &&
           !space.segment[k].gather_alignment && space.elements_per_entry(k) == 1 &&
           !space.in_place && space.access(k) == Access::scattered && x.stride[1] == x.size &&
           space.size[1] >= 8 && space.longest() <= kMaxPanelLength;
  }

  Panel(const RowSpace& space, int k)
      : operand_(k),
        loop_(space.segment[k].loop),
        size_(space.operand[k].size),
        // The pitch is an odd number of cache lines, so that the rows map to different cache sets.
        pitch_(round_up<i64>(space.length[loop_] * size_, 128) + 64),
        rows_(new char[kPanelRows * pitch_]) {}

  // Copies the run's rows into the panel, and points the operand's segment at the copy.
  void fill(RowRun::Segment* segments, const RowRun& run) {
    RowRun::Segment& segment = segments[operand_];
    const Transposition copy{reinterpret_cast<const char*>(segment.address),
                             segment.step,
                             rows_.get(),
                             pitch_,
                             run.rows,
                             run.lengths[loop_],
                             size_};
    with_isa([&](auto isa) { transpose(isa, copy); });
    segment = {reinterpret_cast<u64>(rows_.get()), size_, pitch_};
  }

 private:
  int operand_, loop_, size_;
  i64 pitch_;
  std::unique_ptr<char[]> rows_;
};

}  // namespace torchops::detail::cpu
