// The cursor that the row kernel (row_kernel.cuh) hands to its functor. It stands for one pack of
// one thread, and loads, stores and reduces that pack of any operand K.
#pragma once

#include "../row_functor.h"
#include "row_pack.cuh"

namespace torchops::detail::cuda {

// With `InQuantGroup`, the pack belongs to a quantisation group that is not held in registers. Its
// elements are then adjacent, are loaded on use, and may be cut short by the group's end.
template <class Row, class F, class Traits, bool InQuantGroup>
struct RowCursor {
  static constexpr int N = Traits::pack_size, spacing = Row::spacing(InQuantGroup);
  template <int K>
  using UseOf = TypeAt<K, typename F::Uses>;
  template <int K, class T = typename UseOf<K>::Type>
  using PackOf = typename Row::template PackOf<K, InQuantGroup, T>;

  Row& row;
  int p;                        // The pack has this index among the thread's packs.
  typename Row::Column column;  // The pack starts at this column.
  int remaining;                // This many columns are left from `column` on.

  template <class T, int K>
  TORCHOPS_COLLECTIVE auto load() const {
    using Values = Pack<T, N / UseOf<K>::elements_per_entry>;
    if constexpr (InQuantGroup || Traits::is_row_invariant(K))
      return bit_cast<Values>(pack<K>().load());
    else return bit_cast<Values>(row.inputs_.template at<K>()[p]);
  }

  // Returns the elements' positions, from which their random bits follow.
  template <int K>
  TORCHOPS_COLLECTIVE Pack<u64, N> positions() const {
    const auto where = pack<K, u8>();
    Pack<u64, N> result;
    // An aligned pack cannot carry into the upper 32 bits. Written this way, the compiler sees that
    // its elements share them.
    TORCHOPS_STATIC_FOR(e, N) {
      const u64 within = where.address >> 32 << 32 | (u32(where.address) + e);
      result[e] = Traits::access(K) == Access::aligned ? within : where.address_of(e);
    }
    return result;
  }

  template <int K, class Values>
  TORCHOPS_COLLECTIVE void store(const Values& values) const {
    if constexpr (Traits::access(K) == Access::staged)
      Row::Staging::stage(Row::template staged_slot<K>(), row.iteration_, p, values);
    else pack<K>().store(values);
  }

  // Adds the pack to a reduction. Elements past the end of the row count as the identity.
  template <class Accumulator, class T>
  TORCHOPS_COLLECTIVE void reduce(Accumulator& accumulator, Pack<T, N> values) const {
    const RowPack<T, N, spacing, Access::adjacent> bounds{0, 0, remaining};
    TORCHOPS_STATIC_FOR(e, N) values[e] = bounds.has(e) ? values[e] : Accumulator::identity();
    accumulator.add(values);
  }

  // Adds the pack to this worker's partial sums of output K.
  template <int K, class T>
  TORCHOPS_COLLECTIVE void reduce_across_rows(const Pack<T, N>& values) const {
    using ReduceOp = typename UseOf<K>::ReduceOp;
    if constexpr (UseOf<K>::cross_row == CrossRow::scalar) {
      reduce(row.partial_sums_.template at<K>(), values);
    } else if constexpr (Traits::streamed) {
      // The sums are in scratch memory, which is uninitialised until the worker's first row.
      auto sums = row.iteration_ ? bit_cast<Pack<T, N>>(partial_sum_pack<K>().load())
                                 : repeat<N>(ReduceOp::identity());
      TORCHOPS_STATIC_FOR(e, N) sums[e] = ReduceOp::merge(sums[e], values[e]);
      partial_sum_pack<K>().store(sums);
    } else {
      auto& sums = row.partial_sums_.template at<K>()[p];
      TORCHOPS_STATIC_FOR(e, N) sums[e] = ReduceOp::merge(sums[e], values[e]);
    }
  }

  // Keeps values in slot I for a later phase, which reads them with `cached`.
  template <int I, class T>
  TORCHOPS_COLLECTIVE void cache(const Pack<T, N>& values) const {
    cached<I>() = values;
  }

  template <int I>
  TORCHOPS_COLLECTIVE auto& cached() const {
    return row.cached_.template at<I>()[p];
  }

  // On the GPU, a quantisation group's cached value is just the functor's variable for one pack.
  template <class T>
  TORCHOPS_COLLECTIVE Pack<T, N>& cached_in_group(Pack<T, N>& values) const {
    return values;
  }

  // Locates this pack of operand K in global memory.
  template <int K, class T = typename UseOf<K>::Type>
  TORCHOPS_COLLECTIVE PackOf<K, T> pack() const {
    // An entry of a float4 operand holds two columns.
    constexpr int shift = UseOf<K>::elements_per_entry - 1;
    const i64 column_stride =
        PackOf<K>::is_adjacent ? sizeof(T) : row.params_.operand[K].column_stride;
    return {row.template row_address<K>() + (column >> shift) * column_stride, column_stride,
            remaining >> shift};
  }

  // Locates this pack of the worker's partial sums, in an array [workers][columns].
  template <int K, class T = typename UseOf<K>::ReduceOp::Type>
  TORCHOPS_COLLECTIVE RowPack<T, N, spacing, Access::aligned> partial_sum_pack() const {
    const u64 first = row.worker_ * row.params_.length[UseOf<K>::loop] + column;
    return {row.params_.operand[K].address + first * sizeof(T), sizeof(T), remaining};
  }
};

}  // namespace torchops::detail::cuda
