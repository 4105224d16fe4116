// One quantisation group (a run of a row's elements that share a scale) in the row kernel. A few
// neighbouring threads of a warp share it, and the functor loops over it and reduces it as it would
// a row. Its reductions are warp shuffles, so all the threads of a warp must visit equally many
// groups, even if some of those are empty.
#pragma once

#include "../swizzle.h"
#include "all_reduce.cuh"
#include "row_pack.cuh"

namespace torchops::detail::cuda {

template <class Row, class F, class Traits, class ThreadGroup>
class QuantGroup {
  static constexpr int N = Traits::pack_size, threads = Traits::quant_group_threads;
  using Column = typename Row::Column;

 public:
  // The functor keeps a value of the thread's one pack in this type, from one loop to the next.
  template <class T>
  using Cached = Pack<T, N>;

  // `index` is the group's number in the row, and `p` is its pack's index in the row's registers.
  // `column` is the thread's first column, and `remaining` counts from there to the group's end.
  TORCHOPS_COLLECTIVE QuantGroup(Row& row, int p, Column index, Column column, Column remaining)
      : row_(row), p_(p), index_(index), column_(column), remaining_(remaining) {}

  // Visits the groups of a row whose groups are not held in registers. The row's threads form sets
  // of `threads`, which take the groups in turn.
  template <class Body>
  TORCHOPS_COLLECTIVE static void for_each(Row& row, Column length, const Body& body) {
    const Column size = F::quant_group_size, groups_at_once = row.pack_stride() / (N * threads);
    const int offset = ThreadGroup::thread_rank() % threads * N;
    const Column own_group =
        (Column(row.block_in_row_) * Row::threads() + ThreadGroup::thread_rank()) / threads;
    for (Column first_group = 0; first_group * size < length; first_group += groups_at_once) {
      const Column first = (first_group + own_group) * size;
      const Column count = row.is_active_ ? min_of(length - first, size) : 0;
      const QuantGroup quant_group(row, 0, first_group + own_group, first + offset, count - offset);
      body(quant_group);
    }
  }

  template <class Body>
  TORCHOPS_COLLECTIVE void for_each_pack(const Body& body) const {
    const auto visit = [&](Column done) TORCHOPS_INLINE_LAMBDA {
      const typename Row::template PackCursor<!Traits::quant_groups_in_registers> io{
          row_, p_, column_ + done, int(min_of<Column>(remaining_ - done, N))};
      body(io);
    };
    if constexpr (F::quant_group_size <= N * threads) {
      if (remaining_ > 0) visit(0);
    } else {
      TORCHOPS_UNROLL_BY(2)
      for (Column done = 0; done < remaining_; done += N * threads) visit(done);
    }
  }

  template <class... Accumulators>
  TORCHOPS_COLLECTIVE void all_reduce(Accumulators&... accumulators) const {
    GroupReducer<ThreadGroup, threads, false>(0, 1).template all_reduce<false>(accumulators...);
  }

  // Returns this group's entry of an input that has one for each group, such as a scale.
  template <class T, int K>
  TORCHOPS_COLLECTIVE T load_scalar() const {
    if constexpr (Traits::quant_groups_in_registers && !Traits::is_row_invariant(K))
      return row_.inputs_.template at<K>()[p_];
    else return load_entry<T, K>();
  }

  // Loads that entry from global memory.
  template <class T, int K>
  TORCHOPS_COLLECTIVE T load_entry() const {
    return remaining_ > 0 ? *scalar_pointer<const T>(address<K>()) : T{};
  }

  template <int K, class T>
  TORCHOPS_COLLECTIVE void store_scalar(T value) const {
    // In place, the group's other threads must first have loaded the entry that this replaces.
    if constexpr (Traits::in_place) ThreadGroup::sync_warp();
    if (remaining_ > 0 && ThreadGroup::thread_rank() % threads == 0)
      *scalar_pointer<T>(address<K>()) = value;
  }

 private:
  template <int K>
  TORCHOPS_COLLECTIVE u64 address() const {
    const i64 column_stride = Traits::access(K) == Access::adjacent
                                  ? sizeof(typename Row::template Type<K>)
                                  : row_.params_.operand[K].column_stride;
    const i64 entry_offset =
        Traits::access(K) == Access::swizzled ? swizzle::of_column(index_) : index_;
    return row_.template row_address<K>() + entry_offset * column_stride;
  }

  Row& row_;
  int p_;
  Column index_, column_, remaining_;
};

}  // namespace torchops::detail::cuda
