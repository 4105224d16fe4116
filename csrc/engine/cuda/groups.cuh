// One group of a row on the GPU, for the threads of a warp that share it. Its functor sweeps and
// combines it as it would a row. All the threads of a warp come here equally often.
#pragma once

#include "../swizzle.h"
#include "combine.cuh"
#include "row_pieces.cuh"

namespace torchops::detail::cuda {

template <class Row, class F, class Hints, class Team>
class Group {
  static constexpr int N = Hints::lanes, width = Hints::group_width;
  using Column = typename Row::Column;

 public:
  // A value of the thread's one pack, from one sweep to the next.
  template <class T>
  using Carried = Pack<T, N>;

  // `own` is the thread's first column. `left` counts from there to the end of the group.
  TORCHOPS_TEAM Group(Row& row, int p, Column number, Column own, Column left)
      : row_(row), p_(p), number_(number), own_(own), left_(left) {}

  // For a row that is not held: the groups go round the teams within it.
  template <class Body>
  TORCHOPS_TEAM static void each(Row& row, Column length, const Body& body) {
    const Column size = F::group, groups = row.across() / (N * width);
    const int offset = Team::thread() % width * N;
    const Column own = (Column(row.part_) * Row::threads() + Team::thread()) / width;
    for (Column round = 0; round * size < length; round += groups) {
      const Column first = (round + own) * size;
      const Column count = row.is_active_ ? lesser(length - first, size) : 0;
      const Group group(row, 0, round + own, first + offset, count - offset);
      body(group);
    }
  }

  template <class Body>
  TORCHOPS_TEAM void sweep(const Body& body) const {
    const auto visit = [&](Column done) TORCHOPS_STEP {
      const typename Row::template Step<!Hints::holds_groups> io{
          row_, p_, own_ + done, int(lesser<Column>(left_ - done, N))};
      body(io);
    };
    if constexpr (F::group <= N * width) {
      if (left_ > 0) visit(0);
    } else {
      TORCHOPS_UNROLL_BY(2)
      for (Column done = 0; done < left_; done += N * width) visit(done);
    }
  }

  template <class... Totals>
  TORCHOPS_TEAM void combine(Totals&... totals) const {
    Combiner<Team, width, false>(0, 1).template combine<false>(totals...);
  }

  template <class T, int K>
  TORCHOPS_TEAM T fetch() const {
    if constexpr (Hints::holds_groups && !Hints::is_common(K))
      return row_.held_.template at<K>()[p_];
    else return read<T, K>();
  }

  template <class T, int K>
  TORCHOPS_TEAM T read() const {
    return left_ > 0 ? *lone<const T>(address<K>()) : T{};
  }

  template <int K, class T>
  TORCHOPS_TEAM void put(T value) const {
    if (left_ > 0 && Team::thread() % width == 0) *lone<T>(address<K>()) = value;
  }

 private:
  template <int K>
  TORCHOPS_TEAM u64 address() const {
    const i64 step = Hints::access(K) == Access::adjacent ? sizeof(typename Row::template Type<K>)
                                                          : row_.rows_.operand[K].step;
    const i64 place = Hints::access(K) == Access::swizzled ? swizzle::of_column(number_) : number_;
    return row_.template start<K>() + place * step;
  }

  Row& row_;
  int p_;
  Column number_, own_, left_;
};

}  // namespace torchops::detail::cuda
