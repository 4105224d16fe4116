// The GPU's walk over rows. row_plan.h says how threads share them.
//
// A thread reads its packs of a row at the start, and holds them through every phase. A `streamed`
// kernel goes along the row in chunks instead, and reads it again for each phase. A worker
// asks for its next row before it computes this one; a team that `looks_ahead`, for another's.
#pragma once

#include "combine.cuh"
#include "groups.cuh"
#include "row_step.cuh"

#ifdef __CUDACC__
#include "team.cuh"
#endif

namespace torchops::detail::cuda {

template <class F, class Hints>
using RowsOf = Rows<F::operands, greater(F::sweeps, 1), Hints::rank>;

// As a launch bound's least number of blocks. With 0, the compiler spares registers as it sees fit.
template <class Hints>
constexpr int fills_registers = Hints::folds || Hints::most_threads > kMostTeamThreads;

template <class F, class Hints, class Team>
class Row {
  static constexpr int N = Hints::lanes, P = Hints::packs, warp = lesser(Hints::width, 32);
  using Column = Choose<Hints::split || Hints::streamed, i64, int>;

  template <int K>
  using UseOf = At<K, typename F::Uses>;
  template <int K>
  using Type = typename UseOf<K>::Type;
  template <int K>
  using Summand = typename UseOf<K>::Rule::Type;

  TORCHOPS_INLINE static constexpr int spacing(bool loose) {
    return loose ? Hints::ragged || F::group % N != 0 : Hints::ragged * warp;
  }
  template <int K, bool Loose = false, class T = Type<K>>
  using PackOf = PackAt<T, N / UseOf<K>::lanes_in_entry, spacing(Loose), Hints::access(K),
                        Hints::is_common(K)>;
  template <bool Loose>
  using Step = RowStep<Row, F, Hints, Loose>;
  friend Step<false>;
  friend Step<true>;
  friend cuda::Group<Row, F, Hints, Team>;

 public:
  static constexpr int lanes = N;

  using Group = cuda::Group<Row, F, Hints, Team>;

  template <class Rule>
  using Total =
      cuda::Total<Rule, Choose<Hints::streamed, typename Rule::Long, typename Rule::Type>>;

  TORCHOPS_TEAM Row(const RowsOf<F, Hints>& rows, Division block)
      : rows_(rows),
        combiner_(block.remainder, rows.parts.divisor),
        part_(block.remainder),
        worker_(u64(block.quotient) * Team::teams() + Team::team()) {}

  TORCHOPS_TEAM void run(const F& f) {
    if constexpr (!Hints::folds) {
      go_to(worker_, worker_ < rows_.workers);
      if (Hints::tight && !is_active_) return;
      read_row();
      if (Hints::looks_ahead && worker_ + rows_.ahead < rows_.workers)
        prefetch(worker_ + rows_.ahead);
      go_to(worker_, worker_ < rows_.workers);
      // Or the compiler puts off the later loads into the arithmetic. That costs SwiGLU with float8
      // scales 7%, and a LayerNorm of 32768 5%, though it saves an RMSNorm of 4097 3%. A first pass
      // of an RMSNorm needs no value twice: holding them all can take 98 registers for 40, and 10%
      // longer.
      if constexpr (!Hints::streamed && !Hints::saves_totals) Team::start_loads();
      f(*this);
    } else {
      each_index<F::operands>([&](auto k) TORCHOPS_STEP {
        if constexpr (holds_sums<k.value>())
          sums_.template at<k.value>() = repeat<P>(repeat<N>(Summand<k.value>(0)));
      });
      // A slice takes every so many rows of its batch. Teams that share a warp go round equally
      // often.
      const bool works = worker_ < rows_.workers;
      const u64 batch = rows_.slices.quotient(worker_, rows_.is_huge);
      const u64 end = works ? (batch + 1) * rows_.batch_rows : 0;
      u64 row = batch * (rows_.batch_rows - rows_.slices.size) + worker_;
      for (; round_ < rows_.rounds && !(Hints::tight && row >= end); ++round_) {
        const u64 next = row + rows_.slices.size;
        go_to(row, row < end);
        read_row();
        if (!Hints::streamed && next < end) prefetch(next);
        go_to(row, row < end);
        f(*this);
        row = next;
      }
      is_active_ = works;
      if (Hints::tight && !works) return;
      each_index<F::operands>([&](auto k) TORCHOPS_STEP { write_sums<k.value>(); });
    }
  }

  template <class T, int K>
  TORCHOPS_TEAM T fetch(i64 column) const {
    if (column < 0) return T{};
    const u64 address = start<K>() + column * rows_.operand[K].step;
    if constexpr (UseOf<K>::in_memory) return *lone<const T>(address);
    else return address;
  }

  template <int S, class Body>
  TORCHOPS_TEAM void sweep(const Body& body) {
    if (skips_phase()) return;
    if constexpr (Hints::streamed) {
      const Column chunk = Column(P) * across();
      for (Column first = first_column(); first < length<S>(); first += chunk) {
        read<S>(first);
        each_pack<S>(first, body);
      }
    } else {
      forget();
      each_pack<S>(first_column(), body);
    }
  }

  template <int S, class Body>
  TORCHOPS_TEAM void groups(const Body& body) {
    if (skips_phase()) return;
    if constexpr (Hints::holds_groups) {
      forget();
      TORCHOPS_EACH_LANE(p, P) {
        const Group group = group_of(step<S>(first_column(), p));
        body(group);
      }
    } else {
      Group::each(*this, rows_.length[S], body);
    }
  }

  template <class... Totals>
  TORCHOPS_TEAM void combine(Totals&... totals) {
    u64* at = lone<u64>(rows_.totals) + row_ * rows_.reductions + totals_;
    totals_ += sizeof...(Totals);
    if constexpr (Hints::loads_totals)
      ((totals.value = from_word<decltype(totals.value)>(*at++)), ...);
    else combiner_.template combine<true>(totals...);
    if (Hints::saves_totals && leads()) ((*at++ = word_of(totals.value)), ...);
  }

  TORCHOPS_TEAM void finish_reading() {
    is_last_phase_ = true;
    if constexpr (Hints::in_place) combiner_.meet();
  }

  template <int K, class T>
  TORCHOPS_TEAM void put(T value) const {
    if (!Hints::saves_totals && leads()) *lone<T>(start<K>()) = value;
  }

  template <int K, class T>
  TORCHOPS_TEAM void fold(T value) {
    if (!Hints::saves_totals && leads()) sums_.template at<K>().add(value);
  }

 private:
  template <int K>
  TORCHOPS_INLINE static constexpr bool is_held() {
    return UseOf<K>::is_read && UseOf<K>::sweep >= 0 && !Hints::is_common(K) &&
           (UseOf<K>::grain == Grain::element || Hints::holds_groups);
  }
  template <int K>
  TORCHOPS_INLINE static constexpr bool holds_sums() {
    return UseOf<K>::fold == Fold::columns && !Hints::streamed;
  }

  template <int K>
  using Entry = Choose<UseOf<K>::grain == Grain::group, Type<K>, typename PackOf<K>::Held>;
  template <int K>
  using Held = Choose<is_held<K>(), Pack<Entry<K>, P>, u8>;
  template <int K>
  using Kept = Pack<Pack<At<K, typename F::Kept>, N>, P>;
  template <int K>
  using Sums = Choose<UseOf<K>::fold == Fold::total,
                      cuda::Total<typename UseOf<K>::Rule, typename UseOf<K>::Rule::Long>,
                      Choose<holds_sums<K>(), Pack<Pack<Summand<K>, N>, P>, u8>>;

  TORCHOPS_TEAM static int threads() {
    return Hints::width == kWarps ? Team::threads() : Hints::width;
  }
  // The columns from one of a thread's packs to the next.
  TORCHOPS_TEAM Column across() const {
    return Column(Hints::split || Hints::clustered ? rows_.parts.divisor : 1) * N * threads();
  }
  TORCHOPS_TEAM bool leads() const { return is_active_ && part_ == 0 && Team::thread() == 0; }

  TORCHOPS_TEAM bool skips_phase() const {
    return is_last_phase_ ? Hints::saves_totals : Hints::loads_totals;
  }

  TORCHOPS_TEAM Column first_column() const {
    const int t = Team::thread(), own = Hints::ragged ? t / warp * warp * N + t % warp : t * N;
    return Column(part_) * N * threads() + own;
  }

  // A team without a row still meets the others, with no columns.
  template <int S>
  TORCHOPS_TEAM Column length() const {
    return Hints::tight || is_active_ ? rows_.length[S] : 0;
  }

  TORCHOPS_TEAM void go_to(u64 row, bool is_active) {
    is_active_ = is_active, is_last_phase_ = false, totals_ = 0;
    row_ = row = is_active ? row : 0;
    TORCHOPS_EACH_LANE(d, Hints::rank - 1) {
      const u64 outer = rows_.dim[d].quotient(row, rows_.is_huge);
      index_[d] = row - outer * rows_.dim[d].size, row = outer;
    }
    index_[Hints::rank - 1] = row;
  }

  template <int K>
  TORCHOPS_TEAM u64 start() const {
    u64 address = rows_.operand[K].address;
    if (Hints::is_common(K)) return veiled(address);
    if (Hints::access(K) == Access::swizzled)
      return address + swizzle::of_row(row_, rows_.operand[K].step, rows_.operand[K].stride[0]);
    TORCHOPS_EACH_LANE(d, Hints::rank) address += index_[d] * rows_.operand[K].stride[d];
    return address;
  }

  // Past the end of the row, its `left` is not positive.
  template <int S>
  TORCHOPS_TEAM Step<false> step(Column first, int p) {
    const Column column = first + p * across();
    const Column left = Hints::tight && p < P - 1 ? N * warp : length<S>() - column;
    return {*this, p, column, int(lesser<Column>(left, N * warp))};
  }

  TORCHOPS_TEAM Group group_of(const Step<false>& io) {
    return {*this, io.p, Column(Unsigned<sizeof(Column)>(io.column) / F::group), io.column,
            io.left};
  }

  template <int S, class Body>
  TORCHOPS_TEAM void each_pack(Column first, const Body& body) {
    TORCHOPS_EACH_LANE(p, P) {
      const Step<false> io = step<S>(first, p);
      if (io.left > 0) body(io);
    }
  }

  template <int S>
  TORCHOPS_TEAM void read(Column first) {
    each_pack<S>(first, [&](const Step<false>& io) TORCHOPS_STEP {
      each_index<F::operands>([&](auto k) TORCHOPS_STEP {
        constexpr int K = decltype(k)::value;
        if constexpr (is_held<K>() && UseOf<K>::sweep == S) {
          auto& held = held_.template at<K>()[io.p];
          if constexpr (UseOf<K>::grain == Grain::group)
            held = group_of(io).template read<Type<K>, K>();
          else held = io.template pack<K>().load();
        }
      });
    });
  }

  // Or the compiler keeps all that it has computed from the packs, and runs out of registers.
  TORCHOPS_TEAM void forget() {
    each_index<F::operands>([&](auto k) TORCHOPS_STEP {
      constexpr int K = decltype(k)::value;
      if constexpr (Hints::tight && !Hints::ragged && is_held<K>() && sizeof(Entry<K>) % 4 == 0) {
        auto words = bit_cast<Raw<sizeof(Held<K>)>>(held_.template at<K>());
        TORCHOPS_EACH_LANE(w, int(sizeof(words) / 4)) asm volatile("" : "+r"(words[w]));
        held_.template at<K>() = bit_cast<Held<K>>(words);
      }
    });
  }

  TORCHOPS_TEAM void read_row() {
    if constexpr (!Hints::streamed)
      each_index<F::sweeps>([&](auto s) TORCHOPS_STEP { read<s.value>(first_column()); });
  }

  // After the present row's loads, which would otherwise queue behind it. Copying the row to shared
  // memory in the background was slower on the H100, by 3 to 20%.
  TORCHOPS_TEAM void prefetch(u64 row) {
    go_to(row, true);
    each_index<F::operands>([&](auto k) TORCHOPS_STEP {
      constexpr int K = decltype(k)::value;
      if constexpr (is_held<K>() && PackOf<K>::is_adjacent && UseOf<K>::grain != Grain::group) {
        each_pack<UseOf<K>::sweep>(first_column(), [&](const Step<false>& io) TORCHOPS_STEP {
          const auto pack = io.template pack<K>();
          const int e = Hints::ragged ? Team::thread() % N : 0;
          if (pack.has(e)) prefetch_to_l2(pack.lane(e));
        });
      }
    });
  }

  template <int K>
  TORCHOPS_TEAM void write_sums() {
    [[maybe_unused]] auto& sums = sums_.template at<K>();
    if constexpr (holds_sums<K>()) {
      each_pack<UseOf<K>::sweep>(first_column(), [&](const Step<false>& io) TORCHOPS_STEP {
        io.template partial<K>().store(sums[io.p]);
      });
    } else if constexpr (UseOf<K>::fold == Fold::total) {
      combiner_.template combine<false>(sums);
      auto* partial = lone<decltype(sums.value)>(rows_.operand[K].address);
      if (is_active_ && Team::thread() == 0)
        partial[worker_ * rows_.parts.divisor + part_] = sums.value;
    }
  }

  const RowsOf<F, Hints>& rows_;
  Combiner<Team, Hints::width, Hints::clustered> combiner_;
  u32 part_;
  u64 worker_, round_ = 0, row_, index_[Hints::rank];
  int totals_;  // that the row has had so far
  bool is_active_, is_last_phase_;
  Each<Held, F::operands> held_;
  Each<Kept, F::Kept::count> kept_;
  Each<Sums, F::operands> sums_;
};

template <class Hints, class Team, class F>
TORCHOPS_TEAM void row_step(const F& f, const RowsOf<F, Hints>& rows) {
  constexpr bool in_parts = Hints::split || Hints::clustered;
  const Division block = in_parts ? rows.parts.divide(Team::block()) : Division{Team::block(), 0};
  Row<F, Hints, Team>(rows, block).run(f);
}

}  // namespace torchops::detail::cuda
