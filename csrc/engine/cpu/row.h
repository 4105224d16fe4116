// The CPU's walk over rows that lie a fixed distance apart. rows.cpp does the rest.
//
// A sweep's last pack ends where the row does, and so overlaps the one before. A `ragged` kernel
// pads it instead where that cannot be: in a row shorter than a pack, and when it writes in place.
#pragma once

#include "../uses.h"
#include "group.h"
#include "packs.h"
#include "row_run.h"
#include "total.h"

namespace torchops::detail::cpu {
inline namespace TORCHOPS_ISA {

template <class F, class Hints>
class Row {
  template <int K>
  using UseOf = At<K, typename F::Uses>;
  friend cpu::Group<Row, F, Hints>;

 public:
  static constexpr int lanes = Hints::lanes;

  using Group = cpu::Group<Row, F, Hints>;

  template <class Rule>
  using Total = cpu::Total<Rule>;

  // One pack of a sweep. Only the lanes from `from` up to `to` are new.
  struct Step {
    Row& row;
    i64 column, pack;
    int from, to;
    i64 in_group = 0;  // the packs before it

    template <class T, int K>
    TORCHOPS_HOST decltype(auto) load() const {
      constexpr int per = UseOf<K>::lanes_in_entry, count = lanes / per;
      using Values = Pack<T, count>;
      const T* first = reinterpret_cast<const T*>(row.template at<K, T>(u64(column) / per));
      if constexpr (Hints::access(K) == Access::repeated) {
        return repeat<count>(*first);
      } else if constexpr (Hints::access(K) == Access::adjacent && !Hints::ragged) {
        const u64 later = reinterpret_cast<u64>(first) + row.pieces_[K].ahead;
        if (row.prefetches_) prefetch<sizeof(Values), 0>(reinterpret_cast<const void*>(later));
        return *reinterpret_cast<const Values*>(first);
      } else {
        Values values;
        if (Hints::access(K) == Access::adjacent && is_whole()) {
          values = *reinterpret_cast<const Values*>(first);
        } else {
          const i64 step = row.template step<K, T>() / i64(sizeof(T));
          TORCHOPS_EACH_LANE(e, count) values[e] = first[is_whole() || e * per < to ? e * step : 0];
        }
        return values;
      }
    }

    template <int K>
    TORCHOPS_HOST Pack<u64, lanes> positions() const {
      Pack<u64, lanes> result;
      TORCHOPS_EACH_LANE(e, lanes) result[e] = row.template at<K, u8>(column + e);
      return result;
    }

    template <int K, class T, int Count>
    TORCHOPS_HOST void store(const Pack<T, Count>& values) const {
      constexpr int per = lanes / Count;
      T* first = reinterpret_cast<T*>(row.template at<K, T>(u64(column) / per));
      if (Hints::access(K) == Access::adjacent && is_whole()) {
        if (row.prefetches_) prefetch<sizeof(values), kStoreAhead>(first);
        *reinterpret_cast<Pack<T, Count>*>(first) = values;
      } else {
        const i64 step = row.template step<K, T>() / i64(sizeof(T));
        TORCHOPS_EACH_LANE(e, Count) {
          if (is_whole() || e * per < to) first[e * step] = values[e];
        }
      }
    }

    template <class Total, class T>
    TORCHOPS_HOST void reduce(Total& total, const Pack<T, lanes>& values) const {
      if (from == 0 && is_whole()) total.add(values);
      else total.add(only_new(values, Total::neutral()));
      if (pack % kPacksInOneSum == kPacksInOneSum - 1) total.settle();
    }

    template <int K, class T>
    TORCHOPS_HOST void fold(const Pack<T, lanes>& values) const {
      if constexpr (UseOf<K>::fold == Fold::total) {
        reduce(row.totals_.template at<K>(), values);
      } else {  // the sums have room for whole packs
        auto& sums = *reinterpret_cast<Pack<T, lanes>*>(row.template at<K, T>(column));
        const Pack<T, lanes> terms = from == 0 && is_whole() ? values : only_new(values, T(0));
        TORCHOPS_EACH_LANE(e, lanes) sums[e] = UseOf<K>::Rule::merge(sums[e], terms[e]);
      }
    }

    template <int I, class T>
    TORCHOPS_HOST void keep(const Pack<T, lanes>& values) const {
      kept<I>() = values;
      if (I == 0 && row.prefetches_)
        each_index<F::operands>([&](auto k) TORCHOPS_STEP { ask_ahead<k.value>(); });
    }

    template <int I>
    TORCHOPS_HOST auto& kept() const {
      using Values = Pack<At<I, typename F::Kept>, lanes>;
      return *reinterpret_cast<Values*>(row.kept_ + I * row.kept_bytes_ +
                                        column * sizeof(Values) / lanes);
    }

    template <class T>
    TORCHOPS_HOST Pack<T, lanes>& carried(Pack<T, lanes>* values) const {
      return values[in_group];
    }

   private:
    // A phase that keeps values is busy computing, so memory has time for this row's results and
    // the next row.
    template <int K, class T = typename UseOf<K>::Type>
    TORCHOPS_HOST void ask_ahead() const {
      using Use = UseOf<K>;
      if constexpr (Use::in_memory && Use::sweep >= 0 && Use::fold == Fold::none &&
                    Hints::access(K) == Access::adjacent) {
        const u64 address = row.template at<K, T>(column) + Use::is_read * row.pieces_[K].stride;
        prefetch<sizeof(T) * lanes, 0>(reinterpret_cast<const void*>(address));
      }
    }

    TORCHOPS_HOST bool is_whole() const { return !Hints::ragged || to == lanes; }

    template <class T>
    TORCHOPS_HOST Pack<T, lanes> only_new(const Pack<T, lanes>& values, T neutral) const {
      Pack<T, lanes> result;
      TORCHOPS_EACH_LANE(e, lanes) {
        const T value = values[e];
        result[e] = (e >= from) & (e < to) ? value : neutral;
      }
      return result;
    }
  };

  TORCHOPS_HOST explicit Row(const RowRun& run)
      : kept_(run.kept),
        kept_bytes_(run.kept_bytes),
        is_first_part_(run.is_first_part),
        in_place_(run.in_place),
        prefetches_(run.prefetches) {
    for (int k = 0; k < F::operands; ++k) pieces_[k] = run.pieces[k];
    for (int s = 0; s < F::sweeps; ++s) lengths_[s] = run.lengths[s];
  }

  TORCHOPS_HOST void advance() {
    for (RowRun::Piece& x : pieces_) x.address += x.stride;
    writes_in_place_ = false;
  }

  TORCHOPS_HOST void finish() {
    each_index<F::operands>([&](auto k) TORCHOPS_STEP {
      if constexpr (UseOf<k.value>::fold == Fold::total) {
        auto& total = totals_.template at<k.value>();
        total.settle();
        auto& sum = *reinterpret_cast<decltype(total.value)*>(pieces_[k.value].address);
        sum = UseOf<k.value>::Rule::merge(sum, total.value);
      }
    });
  }

  template <class T, int K>
  TORCHOPS_HOST T fetch(i64 column) const {
    if (column < 0) return T{};
    const u64 address = pieces_[K].address + column * pieces_[K].step;
    if constexpr (UseOf<K>::in_memory) return *reinterpret_cast<const T*>(address);
    else return address;
  }

  template <int S, class Body>
  TORCHOPS_HOST void sweep(const Body& body) {
    const i64 length = lengths_[S];
    const bool pads = Hints::ragged && (length < lanes || writes_in_place_);
    i64 next = 0;
    if constexpr (!Hints::ragged) {
      for (; next + lanes <= length; next += lanes) {
        const Step io{*this, next, i64(u64(next) / lanes), 0, lanes};
        body(io);
      }
    }
    for (; next < length; next += lanes) {
      const int left = lesser<i64>(length - next, lanes), back = pads ? 0 : lanes - left;
      const Step io{*this, next - back, i64(u64(next) / lanes), back, back + left};
      body(io);
    }
  }

  template <int S, class Body>
  TORCHOPS_HOST void groups(const Body& body) {
    Group::each(*this, lengths_[S], body);
  }

  template <class... Totals>
  TORCHOPS_HOST void combine(Totals&... totals) const {
    (totals.settle(), ...);
  }

  TORCHOPS_HOST void finish_reading() { writes_in_place_ = in_place_; }

  template <int K, class T>
  TORCHOPS_HOST void put(T value) const {
    if (is_first_part_) *reinterpret_cast<T*>(pieces_[K].address) = value;
  }

  template <int K, class T>
  TORCHOPS_HOST void fold(T value) {
    if (is_first_part_) totals_.template at<K>().add(value);
  }

 private:
  template <int K>
  using TotalOf = Choose<UseOf<K>::fold == Fold::total, Total<typename UseOf<K>::Rule>, u8>;

  template <int K, class T>
  TORCHOPS_HOST i64 step() const {
    return Hints::access(K) == Access::adjacent ? sizeof(T) : pieces_[K].step;
  }

  template <int K, class T>
  TORCHOPS_HOST u64 at(i64 column) const {
    return pieces_[K].address + column * step<K, T>();
  }

  RowRun::Piece pieces_[F::operands];
  i64 lengths_[greater(F::sweeps, 1)];
  Each<TotalOf, F::operands> totals_;
  char* kept_;
  i64 kept_bytes_;
  bool is_first_part_, in_place_, prefetches_, writes_in_place_ = false;
};

template <class F, class Hints>
void run_rows(const void* functor, const RowRun& run) {
  // Local copies, which the stores cannot alias, stay in registers.
  const F local = *static_cast<const F*>(functor);
  Row<F, Hints> row(run);
  for (i64 left = run.rows; left > 0; --left, row.advance()) local(row);
  row.finish();
}

}  // namespace TORCHOPS_ISA
}  // namespace torchops::detail::cpu
