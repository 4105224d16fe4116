// A few rows of a transposed input, copied so that each is adjacent. Read in place, every element
// would bring a cache line of its own.
#pragma once

#include <memory>

#include "../row_loop.h"
#include "run.h"
#include "tuning.h"

namespace torchops::detail::cpu {

class Panel {
 public:
  static bool is_for(const RowLoop& loop, int k) {
    const Operand& x = loop.operand[k];
    return x.role == Role::input && loop.piece[k].sweep >= 0 && loop.per(k) == 1 &&
           !loop.in_place && loop.access(k) == Access::scattered && x.stride[1] == x.size &&
           loop.size[1] >= 8 && loop.longest() <= kLongestPanel;
  }

  Panel(const RowLoop& loop, int k)
      : operand_(k),
        sweep_(loop.piece[k].sweep),
        size_(loop.operand[k].size),
        pitch_(round_up<i64>(loop.length[sweep_] * size_, 128) + 64),  // spreads the cache's sets
        rows_(new char[kPanelRows * pitch_]) {}

  // Copies the run's rows, and turns the operand's piece to the copy.
  void fill(RowRun::Piece* pieces, const RowRun& run) {
    RowRun::Piece& piece = pieces[operand_];
    const Transposition copy{reinterpret_cast<const char*>(piece.address),
                             piece.step,
                             rows_.get(),
                             pitch_,
                             run.rows,
                             run.lengths[sweep_],
                             size_};
    with_isa([&](auto isa) { transpose(isa, copy); });
    piece = {reinterpret_cast<u64>(rows_.get()), size_, pitch_};
  }

 private:
  int operand_, sweep_, size_;
  i64 pitch_;
  std::unique_ptr<char[]> rows_;
};

}  // namespace torchops::detail::cpu
