// The cursor through which a functor of rows reaches a thread's pack `p` of a sweep.
#pragma once

#include "../uses.h"
#include "row_pieces.cuh"

namespace torchops::detail::cuda {

// A *loose* pack is one of a group that is not held. It is adjacent elements, and may be cut short.
template <class Row, class F, class Hints, bool Loose>
struct RowStep {
  static constexpr int N = Hints::lanes, spacing = Row::spacing(Loose);
  template <int K>
  using UseOf = At<K, typename F::Uses>;
  template <int K, class T = typename UseOf<K>::Type>
  using PackOf = typename Row::template PackOf<K, Loose, T>;

  Row& row;
  int p;
  typename Row::Column column;
  int left;

  template <class T, int K>
  TORCHOPS_TEAM auto load() const {
    using Values = Pack<T, N / UseOf<K>::lanes_in_entry>;
    if constexpr (Loose || Hints::is_common(K)) return bit_cast<Values>(pack<K>().load());
    else return bit_cast<Values>(row.held_.template at<K>()[p]);
  }

  template <int K>
  TORCHOPS_TEAM Pack<u64, N> positions() const {
    const auto places = pack<K, u8>();
    Pack<u64, N> result;
    // The compiler then sees that the lanes share their upper word.
    TORCHOPS_EACH_LANE(e, N) {
      const u64 within = places.address >> 32 << 32 | (u32(places.address) + e);
      result[e] = Hints::access(K) == Access::aligned ? within : places.lane(e);
    }
    return result;
  }

  template <int K, class Values>
  TORCHOPS_TEAM void store(const Values& values) const {
    pack<K>().store(values);
  }

  template <class Total, class T>
  TORCHOPS_TEAM void reduce(Total& total, Pack<T, N> values) const {
    const PackAt<T, N, spacing, Access::adjacent> lanes{0, 0, left};
    TORCHOPS_EACH_LANE(e, N) values[e] = lanes.has(e) ? values[e] : Total::neutral();
    total.add(values);
  }

  template <int K, class T>
  TORCHOPS_TEAM void fold(const Pack<T, N>& values) const {
    using Rule = typename UseOf<K>::Rule;
    if constexpr (UseOf<K>::fold == Fold::total) {
      reduce(row.sums_.template at<K>(), values);
    } else if constexpr (Hints::streamed) {
      auto sums = row.round_ ? bit_cast<Pack<T, N>>(partial<K>().load()) : repeat<N>(T(0));
      TORCHOPS_EACH_LANE(e, N) sums[e] = Rule::merge(sums[e], values[e]);
      partial<K>().store(sums);
    } else {
      auto& sums = row.sums_.template at<K>()[p];
      TORCHOPS_EACH_LANE(e, N) sums[e] = Rule::merge(sums[e], values[e]);
    }
  }

  template <int I, class T>
  TORCHOPS_TEAM void keep(const Pack<T, N>& values) const {
    kept<I>() = values;
  }

  template <int I>
  TORCHOPS_TEAM auto& kept() const {
    return row.kept_.template at<I>()[p];
  }

  template <class T>
  TORCHOPS_TEAM Pack<T, N>& carried(Pack<T, N>& values) const {
    return values;
  }

  template <int K, class T = typename UseOf<K>::Type>
  TORCHOPS_TEAM PackOf<K, T> pack() const {
    constexpr int shift = UseOf<K>::lanes_in_entry - 1;
    const i64 step = PackOf<K>::is_adjacent ? sizeof(T) : row.rows_.operand[K].step;
    return {row.template start<K>() + (column >> shift) * step, step, left >> shift};
  }

  // Of this worker's partial sums.
  template <int K, class T = typename UseOf<K>::Rule::Type>
  TORCHOPS_TEAM PackAt<T, N, spacing, Access::aligned> partial() const {
    const u64 first = row.worker_ * row.rows_.length[UseOf<K>::sweep] + column;
    return {row.rows_.operand[K].address + first * sizeof(T), sizeof(T), left};
  }
};

}  // namespace torchops::detail::cuda
