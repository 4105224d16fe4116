// A few rows of a transposed input, copied so that each is adjacent. Read in place, every element
// would bring a cache line of its own.
#pragma once

#include <memory>

#include "../row_loop.h"
#include "packs.h"
#include "row_run.h"
#include "square.h"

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
    with_size(size_, [&](auto tag) {
      copy<typename decltype(tag)::type>(piece, run.rows, run.lengths[sweep_]);
    });
    piece = {reinterpret_cast<u64>(rows_.get()), size_, pitch_};
  }

 private:
  template <class T>
  void copy(const RowRun::Piece& from, i64 rows, i64 length) {
    constexpr int side = 16 / sizeof(T);
    const auto source = [&](i64 r, i64 c) {
      return reinterpret_cast<const T*>(from.address + c * from.step) + r;
    };
    const auto target = [&](i64 r, i64 c) {
      return reinterpret_cast<T*>(rows_.get() + r * pitch_) + c;
    };
    const i64 whole_rows = rows / side * side, whole_columns = length / side * side;
    for (i64 c = 0; c < whole_columns; c += side) {
      for (int e = 0; e < side; ++e) {
        const u64 ahead = from.address + (c + e + 2 * kColumnsAhead) * from.step;
        prefetch<kPanelRows * sizeof(T), 0>(reinterpret_cast<const void*>(ahead));
      }
      for (i64 r = 0; r < whole_rows; r += side)
        transpose(source(r, c), from.step, target(r, c), pitch_);
    }
    for (i64 c = 0; c < length; ++c) {
      for (i64 r = c < whole_columns ? whole_rows : 0; r < rows; ++r) *target(r, c) = *source(r, c);
    }
  }

  int operand_, sweep_, size_;
  i64 pitch_;
  std::unique_ptr<char[]> rows_;
};

}  // namespace torchops::detail::cpu
