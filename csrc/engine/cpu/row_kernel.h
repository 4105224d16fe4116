// The CPU's row kernel, which runs a row functor over rows that lie a fixed distance apart.
// rows.cpp divides an iteration space into such runs of rows, and shares them among threads.
//
// A loop's last pack ends where the row does, and so overlaps the one before it. That is impossible
// in a row shorter than a pack, and wrong when writing in place, so there a kernel with
// `partial_packs` pads the last pack instead.
#pragma once

#include "../row_functor.h"
#include "accumulator.h"
#include "packs.h"
#include "quant_group.h"
#include "row_run.h"

namespace torchops::detail::cpu {
inline namespace TORCHOPS_ISA {

// The current row, as the functor F sees it. engine/row_functor.h has what the two devices share.
template <class F, class Traits>
class Row {
  template <int K>
  using UseOf = TypeAt<K, typename F::Uses>;
  friend cpu::QuantGroup<Row, F, Traits>;

 public:
  static constexpr int pack_size = Traits::pack_size;

  using QuantGroup = cpu::QuantGroup<Row, F, Traits>;

  template <class ReduceOp>
  using Accumulator = cpu::Accumulator<ReduceOp>;

  // The cursor for one pack of a loop. Only its elements [from, to) are new: earlier ones overlap
  // the previous pack, and later ones are padding.
  struct PackCursor {
    Row& row;
    i64 column, pack;
    int from, to;
    i64 in_group = 0;  // This is the pack's index within its quantisation group.

    template <class T, int K>
    TORCHOPS_HOST decltype(auto) load() const {
      constexpr int per = UseOf<K>::elements_per_entry, count = pack_size / per;
      using Values = Pack<T, count>;
      const T* first = reinterpret_cast<const T*>(row.template at<K, T>(u64(column) / per));
      if constexpr (Traits::access(K) == Access::broadcast) {
        return repeat<count>(*first);
      } else if constexpr (Traits::access(K) == Access::adjacent && !Traits::partial_packs) {
        const u64 later = reinterpret_cast<u64>(first) + row.segments_[K].prefetch_distance;
        if (row.prefetches_) prefetch<sizeof(Values), 0>(reinterpret_cast<const void*>(later));
        return *reinterpret_cast<const Values*>(first);
      } else {
        Values values;
        if (Traits::access(K) == Access::adjacent && is_whole()) {
          values = *reinterpret_cast<const Values*>(first);
        } else {
          const i64 step = row.template step<K, T>() / i64(sizeof(T));
          // Padding repeats the first element, so nothing past the row's end is read.
          TORCHOPS_STATIC_FOR(e, count)
            values[e] = first[is_whole() || e * per < to ? e * step : 0];
        }
        return values;
      }
    }

    template <int K>
    TORCHOPS_HOST Pack<u64, pack_size> positions() const {
      Pack<u64, pack_size> result;
      TORCHOPS_STATIC_FOR(e, pack_size) result[e] = row.template at<K, u8>(column + e);
      return result;
    }

    template <int K, class T, int Count>
    TORCHOPS_HOST void store(const Pack<T, Count>& values) const {
      constexpr int per = pack_size / Count;
      T* first = reinterpret_cast<T*>(row.template at<K, T>(u64(column) / per));
      if (Traits::access(K) == Access::adjacent && is_whole()) {
        if (row.prefetches_) prefetch<sizeof(values), kStorePrefetchBytes>(first);
        *reinterpret_cast<Pack<T, Count>*>(first) = values;
      } else {
        const i64 step = row.template step<K, T>() / i64(sizeof(T));
        TORCHOPS_STATIC_FOR(e, Count) {
          if (is_whole() || e * per < to) first[e * step] = values[e];
        }
      }
    }

    template <class Accumulator, class T>
    TORCHOPS_HOST void reduce(Accumulator& accumulator, const Pack<T, pack_size>& values) const {
      if (from == 0 && is_whole()) accumulator.add(values);
      else accumulator.add(only_new(values, Accumulator::identity()));
      if (pack % kPacksPerPartialSum == kPacksPerPartialSum - 1) accumulator.flush();
    }

    template <int K, class T>
    TORCHOPS_HOST void reduce_across_rows(const Pack<T, pack_size>& values) const {
      if constexpr (UseOf<K>::cross_row == CrossRow::scalar) {
        reduce(row.cross_row_accumulators_.template at<K>(), values);
      } else {  // The buffer of sums is padded to whole packs.
        auto& sums = *reinterpret_cast<Pack<T, pack_size>*>(row.template at<K, T>(column));
        const Pack<T, pack_size> terms =
            from == 0 && is_whole() ? values : only_new(values, UseOf<K>::ReduceOp::identity());
        TORCHOPS_STATIC_FOR(e, pack_size) sums[e] = UseOf<K>::ReduceOp::merge(sums[e], terms[e]);
      }
    }

    // Saves the pack of cached value I, which a later phase reads with `cached`.
    template <int I, class T>
    TORCHOPS_HOST void cache(const Pack<T, pack_size>& values) const {
      cached<I>() = values;
      if (I == 0 && row.prefetches_)
        for_each_index<F::operands>([&](auto k)
                                        TORCHOPS_INLINE_LAMBDA { prefetch_next_row<k.value>(); });
    }

    template <int I>
    TORCHOPS_HOST auto& cached() const {
      using Values = Pack<TypeAt<I, typename F::CachedTypes>, pack_size>;
      return *reinterpret_cast<Values*>(row.cached_ + I * row.cached_bytes_ +
                                        column * sizeof(Values) / pack_size);
    }

    template <class T>
    TORCHOPS_HOST Pack<T, pack_size>& cached_in_group(Pack<T, pack_size>* values) const {
      return values[in_group];
    }

   private:
    // A phase that caches values is compute-bound, so it has spare bandwidth to prefetch this row
    // of each output and the next row of each input.
    template <int K, class T = typename UseOf<K>::Type>
    TORCHOPS_HOST void prefetch_next_row() const {
      using Use = UseOf<K>;
      if constexpr (Use::in_memory && Use::loop >= 0 && Use::cross_row == CrossRow::none &&
                    !Use::gathers_row && Traits::access(K) == Access::adjacent) {
        const u64 address = row.template at<K, T>(column) + Use::is_read * row.segments_[K].stride;
        prefetch<sizeof(T) * pack_size, 0>(reinterpret_cast<const void*>(address));
      }
    }

    TORCHOPS_HOST bool is_whole() const { return !Traits::partial_packs || to == pack_size; }

    // Replaces the elements that are not new by the reduction's identity.
    template <class T>
    TORCHOPS_HOST Pack<T, pack_size> only_new(const Pack<T, pack_size>& values, T identity) const {
      Pack<T, pack_size> result;
      TORCHOPS_STATIC_FOR(e, pack_size) {
        const T value = values[e];
        result[e] = (e >= from) & (e < to) ? value : identity;
      }
      return result;
    }
  };

  TORCHOPS_HOST explicit Row(const RowRun& run)
      : cached_(run.cached),
        cached_bytes_(run.cached_bytes),
        is_first_part_(run.is_first_part),
        in_place_(run.in_place),
        prefetches_(run.prefetches) {
    for (int k = 0; k < F::operands; ++k) segments_[k] = run.segments[k];
    for (int s = 0; s < F::loops; ++s) lengths_[s] = run.lengths[s];
  }

  TORCHOPS_HOST void advance() {
    for (RowRun::Segment& x : segments_) x.address += x.stride;
    writes_in_place_ = false;
  }

  // Merges the scalar cross-row reductions of this run of rows into their partial sums.
  TORCHOPS_HOST void finish() {
    for_each_index<F::operands>([&](auto k) TORCHOPS_INLINE_LAMBDA {
      if constexpr (UseOf<k.value>::cross_row == CrossRow::scalar) {
        auto& accumulator = cross_row_accumulators_.template at<k.value>();
        accumulator.flush();
        auto& sum = *reinterpret_cast<decltype(accumulator.value)*>(segments_[k.value].address);
        sum = UseOf<k.value>::ReduceOp::merge(sum, accumulator.value);
      }
    });
  }

  // Loads operand K at one column; a negative column gives zero. For positions, the address is the
  // value.
  template <class T, int K>
  TORCHOPS_HOST T load_scalar(i64 column) const {
    if (column < 0) return T{};
    const u64 address = segments_[K].address + column * segments_[K].step;
    if constexpr (UseOf<K>::in_memory) return *reinterpret_cast<const T*>(address);
    else return address;
  }

  // Moves operand K's row by `offset` bytes, for the current row.
  template <int K>
  TORCHOPS_HOST void gather_row(i64 offset) {
    gather_offsets_[K] = offset;
  }

  template <int L, class Body>
  TORCHOPS_HOST void for_each_pack(const Body& body) {
    const i64 length = lengths_[L];
    const bool pads = Traits::partial_packs && (length < pack_size || writes_in_place_);
    i64 next = 0;
    if constexpr (!Traits::partial_packs) {
      for (; next + pack_size <= length; next += pack_size) {
        const PackCursor io{*this, next, i64(u64(next) / pack_size), 0, pack_size};
        body(io);
      }
    }
    for (; next < length; next += pack_size) {
      const int left = min_of<i64>(length - next, pack_size), back = pads ? 0 : pack_size - left;
      const PackCursor io{*this, next - back, i64(u64(next) / pack_size), back, back + left};
      body(io);
    }
  }

  template <int L, class Body>
  TORCHOPS_HOST void for_each_quant_group(const Body& body) {
    QuantGroup::for_each(*this, lengths_[L], body);
  }

  // One thread has the whole row, so a reduction is complete once it is flushed.
  template <class... Accumulators>
  TORCHOPS_HOST void all_reduce(Accumulators&... accumulators) const {
    (accumulators.flush(), ...);
  }

  // After this the functor stores results. In place, an overlapping pack would read them as inputs.
  TORCHOPS_HOST void begin_last_phase() { writes_in_place_ = in_place_; }

  template <int K, class T>
  TORCHOPS_HOST void store_scalar(T value) const {
    if (is_first_part_) *reinterpret_cast<T*>(segments_[K].address) = value;
  }

  template <int K, class T>
  TORCHOPS_HOST void reduce_across_rows(T value) {
    if (is_first_part_) cross_row_accumulators_.template at<K>().add(value);
  }

 private:
  template <int K>
  using AccumulatorOf = Conditional<UseOf<K>::cross_row == CrossRow::scalar,
                                    Accumulator<typename UseOf<K>::ReduceOp>, u8>;

  template <int K, class T>
  TORCHOPS_HOST i64 step() const {
    return Traits::access(K) == Access::adjacent ? sizeof(T) : segments_[K].step;
  }

  template <int K, class T>
  TORCHOPS_HOST u64 at(i64 column) const {
    const u64 address = segments_[K].address + column * step<K, T>();
    if constexpr (UseOf<K>::gathers_row) return address + gather_offsets_[K];
    else return address;
  }

  RowRun::Segment segments_[F::operands];
  i64 lengths_[max_of(F::loops, 1)];
  IndexedTuple<AccumulatorOf, F::operands> cross_row_accumulators_;
  char* cached_;
  i64 cached_bytes_;
  bool is_first_part_, in_place_, prefetches_, writes_in_place_ = false;
  i64 gather_offsets_[F::operands];
};

template <class F, class Traits>
void run_rows(const void* functor, const RowRun& run) {
  // The functor and the run are copied to locals, which the stores cannot alias, so that they stay
  // in registers.
  const F local = *static_cast<const F*>(functor);
  Row<F, Traits> row(run);
  for (i64 left = run.rows; left > 0; --left, row.advance()) local(row);
  row.finish();
}

}  // namespace TORCHOPS_ISA
}  // namespace torchops::detail::cpu
