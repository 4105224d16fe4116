// The GPU's row kernel, which runs a functor that reduces along rows, across rows, or within
// quantisation groups. row_plan.h decides how threads share the rows, and defines the terms used
// here. NVRTC compiles this file with the two types that torchops/_codegen/rows.py writes: the
// functor `F`, and `Traits`, which holds the plan's RowVariant (../row_space.h) as constants.
//
// Each thread makes a `Row`, and calls the functor with it once for each row that it works on. The
// functor knows the arithmetic, and `Row` knows where the data is. The functor goes through
// *phases*: each loops over the row for some reductions, and the last stores the results. In
// outline, an RMSNorm is:
//   row.for_each_pack<0>([&](auto io) { io.reduce(sum, square(io.load(x))); });
//   row.all_reduce(sum);   // Every thread of the row gets the total.
//   row.begin_last_phase();
//   row.for_each_pack<0>([&](auto io) { io.store(y, normalise(io.load(x), sum.value)); });
//
// `io` is a cursor for one pack (row_cursor.cuh). The template argument picks a *loop*: operands of
// different lengths, such as slices of a row, are traversed by different loops.
//
// The threads of a row take its packs in turn, so that their accesses coalesce: with T threads,
// thread t has packs t, t + T, t + 2T and so on. With `partial_packs`, where a length is no
// multiple of the pack size, every pack is instead interleaved with the others of its warp, and is
// loaded one element at a time (row_pack.cuh). In a `transposed` kernel, the rows lie side by side
// in memory, as the channels of NCHW do. A warp's lanes then take the same columns of neighbouring
// rows, so their single-element accesses coalesce.
//
// A thread loads its packs before the functor runs, and holds them in registers through every
// phase. Inputs that the plan marks row-invariant, as it usually does a weight, are instead loaded
// where they are used, and a gathered row as soon as the functor has computed where it lies. A
// `streamed` kernel goes along the row in chunks, and reads it again for each phase.
//
// Without a cross-row reduction, a thread group takes one row and exits; it may first prefetch a
// later group's row into L2 (choose_prefetch_distance). With a cross-row reduction, it is a
// persistent worker: it loops over many rows, prefetches a later one of them into L2 (unless it is
// streamed), and at the end stores its partial sums for partial_sums.cuh to add up. With
// `stages_outputs`, a block takes a few consecutive rows, and transposed_stores.cuh writes them.
//
// `ThreadGroup` wraps the thread indices, warp shuffles and barriers (thread_group.cuh). It is a
// template parameter so that the tests can run this file on the host.
#pragma once

#include "all_reduce.cuh"
#include "quant_group.cuh"
#include "row_cursor.cuh"
#include "transposed_stores.cuh"

#ifdef __CUDACC__
#include "thread_group.cuh"
#endif

namespace torchops::detail::cuda {

template <class F, class Traits>
using RowParamsOf = RowParams<F::operands, max_of(F::loops, 1), Traits::rank>;

// This is the second argument of __launch_bounds__, 0 or 1. With 1 the compiler may use all the
// registers that the first argument allows; with 0 it saves registers as it sees fit.
template <class Traits>
constexpr int min_blocks_per_sm =
    Traits::reduces_across_rows || Traits::launch_bound > kMaxGroupThreads;

// One thread's view of the current row. In the templates below, K is an operand's index and L is a
// loop's; N is the elements in a pack, and P the packs that a thread holds.
template <class F, class Traits, class ThreadGroup>
class Row {
  static constexpr int N = Traits::pack_size, P = Traits::packs_per_thread,
                       warp_threads = Traits::transposed ? 1 : min_of(Traits::group_threads, 32);
  // A row that fits in registers is short enough for 32-bit column indices.
  using Column = Conditional<Traits::split || Traits::streamed, i64, int>;

  template <int K>
  using UseOf = TypeAt<K, typename F::Uses>;
  template <int K>
  using Type = typename UseOf<K>::Type;
  template <int K>
  using AccumulatorType = typename UseOf<K>::ReduceOp::Type;

  // Returns RowPack's `Spacing`: 0 for packs that are always whole, and otherwise the distance in
  // columns between a pack's elements.
  TORCHOPS_INLINE static constexpr int spacing(bool in_quant_group) {
    return in_quant_group ? Traits::partial_packs || F::quant_group_size % N != 0
                          : Traits::partial_packs * warp_threads;
  }
  template <int K, bool InQuantGroup = false, class T = Type<K>>
  using PackOf = RowPack<T, N / UseOf<K>::elements_per_entry, spacing(InQuantGroup),
                         Traits::access(K), Traits::is_row_invariant(K)>;
  template <bool InQuantGroup>
  using PackCursor = RowCursor<Row, F, Traits, InQuantGroup>;
  using Staging = TransposedStores<ThreadGroup, N, P>;
  friend PackCursor<false>;
  friend PackCursor<true>;
  friend cuda::QuantGroup<Row, F, Traits, ThreadGroup>;

 public:
  static constexpr int pack_size = N;

  using QuantGroup = cuda::QuantGroup<Row, F, Traits, ThreadGroup>;

  // A streamed row can have any length, so each thread sums it in the wider type.
  template <class ReduceOp>
  using Accumulator =
      cuda::Accumulator<ReduceOp, Conditional<Traits::streamed, typename ReduceOp::WideType,
                                              typename ReduceOp::Type>>;

  // `block` is the block index divided by the blocks per row. Its quotient selects the rows, and
  // its remainder is this block's part of them, which is also its rank in a cluster.
  TORCHOPS_COLLECTIVE Row(const RowParamsOf<F, Traits>& params, Division block)
      : params_(params),
        reducer_(block.remainder, params.blocks_per_row.divisor),
        block_in_row_(block.remainder),
        worker_(u64(block.quotient) * ThreadGroup::groups_per_block() + ThreadGroup::group_rank()) {
  }

  TORCHOPS_COLLECTIVE void run(const F& f) {
    if constexpr (Traits::stages_outputs) {
      run_tile(f);
    } else if constexpr (!Traits::reduces_across_rows) {
      select_row(worker_, worker_ < params_.workers);
      // With `checks_last_pack_only` most packs have no bounds check, so a thread group without a
      // row must exit. It may, since it shares no warp shuffle or barrier with another group.
      if (Traits::checks_last_pack_only && !is_active_) return;
      load_row();
      if (Traits::prefetches_rows && worker_ + params_.prefetch_distance < params_.workers)
        prefetch(worker_ + params_.prefetch_distance);
      // `prefetch` selects the row that it fetches, so this thread's own row is selected again.
      select_row(worker_, worker_ < params_.workers);
      // Issue every load before any arithmetic; otherwise ptxas delays the later ones. That delay
      // slows SwiGLU with float8 scales by 7% and a LayerNorm of 32768 by 5%, though an RMSNorm of
      // 4097 gains 3%. The first of two passes is exempt: for an RMSNorm it uses each value once,
      // and holding them all can take 98 registers instead of 40, and 10% longer.
      if constexpr (!Traits::streamed && !Traits::saves_reductions)
        ThreadGroup::scheduling_barrier();
      f(*this);
    } else {
      for_each_index<F::operands>([&](auto k) TORCHOPS_INLINE_LAMBDA {
        if constexpr (has_sums_in_registers<k.value>())
          partial_sums_.template at<k.value>() =
              repeat<P>(repeat<N>(UseOf<k.value>::ReduceOp::identity()));
      });
      // Of a row set's W workers, worker w takes the set's rows w, w + W, w + 2W and so on. Thread
      // groups that share a warp must all reach each warp shuffle, so they make the same number of
      // iterations, and are inactive in those that have no row.
      const bool has_rows = worker_ < params_.workers;
      const u64 row_set = params_.workers_per_set.quotient(worker_, params_.is_huge);
      const u64 end = has_rows ? (row_set + 1) * params_.rows_per_set : 0;
      // This is row_set * rows_per_set + w, since worker_ is row_set * W + w.
      u64 row = row_set * (params_.rows_per_set - params_.workers_per_set.size) + worker_;
      for (; iteration_ < params_.rows_per_worker && !(Traits::checks_last_pack_only && row >= end);
           ++iteration_) {
        select_row(row, row < end);
        load_row();
        if (Traits::prefetches_rows && row + params_.prefetch_distance < end)
          prefetch(row + params_.prefetch_distance);
        select_row(row, row < end);
        f(*this);
        row += params_.workers_per_set.size;
      }
      is_active_ = has_rows;
      if (Traits::checks_last_pack_only && !has_rows) return;
      for_each_index<F::operands>([&](auto k)
                                      TORCHOPS_INLINE_LAMBDA { store_partial_sums<k.value>(); });
    }
  }

  // The functor calls the remaining public methods.
  //
  // Loads one element of operand K's row, or gives 0 for a negative column. An operand that is not
  // in memory gives its "address", which is a position or an immediate value.
  template <class T, int K>
  TORCHOPS_COLLECTIVE T load_scalar(i64 column) const {
    if (column < 0) return T{};
    const u64 address = row_address<K>() + column * params_.operand[K].column_stride;
    if constexpr (UseOf<K>::in_memory) return *scalar_pointer<const T>(address);
    else return address;
  }

  // Moves operand K's row by `offset` bytes, and loads this thread's packs of it.
  template <int K>
  TORCHOPS_COLLECTIVE void gather_row(i64 offset) {
    gather_offsets_[K] = offset;
    if constexpr (!Traits::streamed) {
      visit_packs<UseOf<K>::loop>(first_column(),
                                  [&](const PackCursor<false>& io) TORCHOPS_INLINE_LAMBDA {
                                    inputs_.template at<K>()[io.p] = io.template pack<K>().load();
                                  });
    }
  }

  // Calls `body(cursor)` for each of this thread's packs in loop L.
  template <int L, class Body>
  TORCHOPS_COLLECTIVE void for_each_pack(const Body& body) {
    if (skips_phase()) return;
    if constexpr (Traits::streamed) {
      const Column chunk = Column(P) * pack_stride();
      for (Column first = first_column(); first < length<L>(); first += chunk) {
        load_packs<L>(first);
        visit_packs<L>(first, body);
      }
    } else {
      discard_derived_values();
      visit_packs<L>(first_column(), body);
    }
  }

  // Calls `body(quant_group)` for each quantisation group of loop L in which this thread has a
  // share.
  template <int L, class Body>
  TORCHOPS_COLLECTIVE void for_each_quant_group(const Body& body) {
    if (skips_phase()) return;
    if constexpr (!Traits::quant_groups_in_registers) {
      QuantGroup::for_each(*this, params_.length[L], body);
    } else if constexpr (Traits::streamed) {
      // The plan makes sure that a row ends with a whole warp. A bounds check on each pass of the
      // group would keep the last iteration's values alive, and so spill registers.
      static_assert(P == 1);
      for (Column column = first_column(); column < length<L>(); column += pack_stride()) {
        const PackCursor<false> io{*this, 0, column, N};
        load_pack<L>(io);
        ThreadGroup::scheduling_barrier();
        const QuantGroup quant_group = quant_group_of(io);
        body(quant_group);
      }
    } else {
      discard_derived_values();
      TORCHOPS_STATIC_FOR(p, P) {
        const QuantGroup quant_group = quant_group_of(cursor_at<L>(first_column(), p));
        body(quant_group);
      }
    }
  }

  // Reduces each accumulator over the row, and leaves the result in its `value` in every thread.
  // The first of two passes also saves the results, and the second loads them instead.
  template <class... Accumulators>
  TORCHOPS_COLLECTIVE void all_reduce(Accumulators&... accumulators) {
    u64* at = scalar_pointer<u64>(params_.saved_reductions) + row_ * params_.reductions +
              reductions_done_;
    reductions_done_ += sizeof...(Accumulators);
    if constexpr (Traits::loads_reductions)
      ((accumulators.value = from_word<decltype(accumulators.value)>(*at++)), ...);
    else reducer_.template all_reduce<true>(accumulators...);
    if (Traits::saves_reductions && is_leader()) ((*at++ = word_of(accumulators.value)), ...);
  }

  // Begins the last phase. If an output overwrites what another thread reads, no thread may store
  // until all the row's threads have come this far.
  TORCHOPS_COLLECTIVE void begin_last_phase() {
    is_last_phase_ = true;
    if constexpr (Traits::syncs_before_stores) reducer_.sync();
  }

  // Stores a result that has one value for each row.
  template <int K, class T>
  TORCHOPS_COLLECTIVE void store_scalar(T value) const {
    if (!Traits::saves_reductions && is_leader()) *scalar_pointer<T>(row_address<K>()) = value;
  }

  // Adds a value that each row has once to a scalar cross-row reduction.
  template <int K, class T>
  TORCHOPS_COLLECTIVE void reduce_across_rows(T value) {
    if (!Traits::saves_reductions && is_leader()) partial_sums_.template at<K>().add(value);
  }

 private:
  // Runs this block's rows of its cluster's tile, and then writes its share of the staged outputs.
  // Here `worker_` starts from the tile's number. Prefetching the next row sped up one of four
  // norms, and slowed a gate's backward by 10 to 19%.
  TORCHOPS_COLLECTIVE void run_tile(const F& f) {
    const u32 groups = ThreadGroup::groups_per_block(), block_rows = Staging::rows_in_block();
    const u64 tile = worker_ / groups * kMaxClusterSize * block_rows, rows = params_.workers;
    const u64 first = tile + ThreadGroup::block_index() % kMaxClusterSize * block_rows;
    TORCHOPS_UNROLL_BY(1)
    for (iteration_ = ThreadGroup::group_rank(); iteration_ < block_rows; iteration_ += groups) {
      const u64 row = first + iteration_;
      if (Traits::checks_last_pack_only && row >= rows) break;
      select_row(row, row < rows);
      load_row();
      ThreadGroup::scheduling_barrier();
      f(*this);
    }
    ThreadGroup::sync_cluster();
    const auto column_of = [&](int p, int t) TORCHOPS_INLINE_LAMBDA {
      return (i64(block_in_row_) * threads() + t) * N + i64(p) * pack_stride();
    };
    for_each_index<F::operands>([&](auto k) TORCHOPS_INLINE_LAMBDA {
      constexpr int K = decltype(k)::value;
      if constexpr (Traits::access(K) == Access::staged) {
        const auto& x = params_.operand[K];
        Staging::write(staged_slot<K>(), x.address + tile, x.column_stride, rows - tile,
                       params_.length[UseOf<K>::loop], column_of);
      }
    });
    // A block must not exit while another still reads its shared memory.
    ThreadGroup::sync_warp(), ThreadGroup::cluster_arrive(), ThreadGroup::cluster_wait();
  }

  // Returns the number of staged outputs before operand K.
  template <int K>
  TORCHOPS_INLINE static constexpr int staged_slot() {
    if constexpr (K == 0) return 0;
    else return staged_slot<K - 1>() + (Traits::access(K - 1) == Access::staged);
  }

  // Returns whether operand K is loaded into `inputs_`.
  template <int K>
  TORCHOPS_INLINE static constexpr bool is_in_registers() {
    return UseOf<K>::is_read && UseOf<K>::loop >= 0 && !Traits::is_row_invariant(K) &&
           (UseOf<K>::granularity == Granularity::element || Traits::quant_groups_in_registers);
  }
  // Returns whether `load_packs` does that. It runs before the functor, unless the row is streamed.
  template <int K>
  TORCHOPS_INLINE static constexpr bool is_loaded_ahead() {
    return is_in_registers<K>() && (Traits::streamed || !UseOf<K>::gathers_row);
  }
  // A streamed kernel keeps its per-column partial sums in global memory instead.
  template <int K>
  TORCHOPS_INLINE static constexpr bool has_sums_in_registers() {
    return UseOf<K>::cross_row == CrossRow::per_column && !Traits::streamed;
  }

  // These are the types of a thread's registers for operand K; u8 is a placeholder for none.
  template <int K>
  using Entry = Conditional<UseOf<K>::granularity == Granularity::quant_group, Type<K>,
                            typename PackOf<K>::Registers>;
  template <int K>
  using InputRegisters = Conditional<is_in_registers<K>(), Pack<Entry<K>, P>, u8>;
  template <int K>
  using CachedRegisters = Pack<Pack<TypeAt<K, typename F::CachedTypes>, N>, P>;
  template <int K>
  using PartialSumRegisters = Conditional<
      UseOf<K>::cross_row == CrossRow::scalar,
      cuda::Accumulator<typename UseOf<K>::ReduceOp, typename UseOf<K>::ReduceOp::WideType>,
      Conditional<has_sums_in_registers<K>(), Pack<Pack<AccumulatorType<K>, N>, P>, u8>>;

  TORCHOPS_COLLECTIVE static int threads() {
    return Traits::group_threads == kRuntimeGroupSize ? ThreadGroup::num_threads()
                                                      : Traits::group_threads;
  }
  // Returns the distance in columns from one of a thread's packs to its next.
  TORCHOPS_COLLECTIVE Column pack_stride() const {
    return Column(Traits::split || Traits::clustered ? params_.blocks_per_row.divisor : 1) * N *
           threads();
  }
  // One thread of each row is its leader, and stores what the row has only once.
  TORCHOPS_COLLECTIVE bool is_leader() const {
    return is_active_ && block_in_row_ == 0 && ThreadGroup::thread_rank() == 0;
  }

  // Of two passes, the first skips the last phase, and the second skips all the others.
  TORCHOPS_COLLECTIVE bool skips_phase() const {
    return is_last_phase_ ? Traits::saves_reductions : Traits::loads_reductions;
  }

  // Returns the column at which this thread's first pack starts. With `partial_packs`, the packs of
  // a warp's lanes are interleaved element by element (row_pack.cuh).
  TORCHOPS_COLLECTIVE Column first_column() const {
    const int t = ThreadGroup::thread_rank();
    const int offset =
        Traits::partial_packs ? t / warp_threads * warp_threads * N + t % warp_threads : t * N;
    return Column(block_in_row_) * N * threads() + offset;
  }

  // A thread group without a row sees a length of 0. It touches no memory in its loops, but still
  // takes part in warp shuffles and barriers.
  template <int L>
  TORCHOPS_COLLECTIVE Column length() const {
    return Traits::checks_last_pack_only || is_active_ ? params_.length[L] : 0;
  }

  // Makes `row` the current row, and splits its number into an index for each outer dimension.
  TORCHOPS_COLLECTIVE void select_row(u64 row, bool is_active) {
    is_active_ = is_active, is_last_phase_ = false, reductions_done_ = 0;
    row_ = row = is_active ? row : 0;
    TORCHOPS_STATIC_FOR(d, Traits::rank - 1) {
      const u64 outer = params_.dim[d].quotient(row, params_.is_huge);
      index_[d] = row - outer * params_.dim[d].size, row = outer;
    }
    index_[Traits::rank - 1] = row;
  }

  template <int K>
  TORCHOPS_COLLECTIVE u64 row_address() const {
    u64 address = params_.operand[K].address;
    if constexpr (UseOf<K>::gathers_row) address += gather_offsets_[K];
    if (Traits::is_row_invariant(K)) {
      // A worker's invariant input can differ between row sets. The innermost dimension of rows,
      // index_[0], always lies within a set, so its stride is skipped.
      TORCHOPS_STATIC_FOR(d, Traits::reduces_across_rows ? Traits::rank - 1 : 0)
        address += index_[d + 1] * params_.operand[K].stride[d + 1];
      return optimisation_barrier(address);
    }
    if (Traits::access(K) == Access::swizzled)
      return address +
             swizzle::of_row(row_, params_.operand[K].column_stride, params_.operand[K].stride[0]);
    TORCHOPS_STATIC_FOR(d, Traits::rank) address += index_[d] * params_.operand[K].stride[d];
    return address;
  }

  // Returns the cursor for this thread's pack `p`, where pack 0 starts at column `first`. Its
  // `remaining` counts the columns left in the row, up to the most that a pack can span, and is not
  // positive for a pack past the end.
  template <int L>
  TORCHOPS_COLLECTIVE PackCursor<false> cursor_at(Column first, int p) {
    const Column column = first + p * pack_stride();
    const Column remaining =
        Traits::checks_last_pack_only && p < P - 1 ? N * warp_threads : length<L>() - column;
    return {*this, p, column, int(min_of<Column>(remaining, N * warp_threads))};
  }

  TORCHOPS_COLLECTIVE QuantGroup quant_group_of(const PackCursor<false>& io) {
    return {*this, io.p, Column(Unsigned<sizeof(Column)>(io.column) / F::quant_group_size),
            io.column, io.remaining};
  }

  template <int L, class Body>
  TORCHOPS_COLLECTIVE void visit_packs(Column first, const Body& body) {
    TORCHOPS_STATIC_FOR(p, P) {
      const PackCursor<false> io = cursor_at<L>(first, p);
      if (io.remaining > 0) body(io);
    }
  }

  template <int L>
  TORCHOPS_COLLECTIVE void load_pack(const PackCursor<false>& io) {
    for_each_index<F::operands>([&](auto k) TORCHOPS_INLINE_LAMBDA {
      constexpr int K = decltype(k)::value;
      if constexpr (is_loaded_ahead<K>() && UseOf<K>::loop == L) {
        auto& input = inputs_.template at<K>()[io.p];
        if constexpr (UseOf<K>::granularity == Granularity::quant_group)
          input = quant_group_of(io).template load_entry<Type<K>, K>();
        else input = io.template pack<K>().load();
      }
    });
  }

  template <int L>
  TORCHOPS_COLLECTIVE void load_packs(Column first) {
    visit_packs<L>(first,
                   [&](const PackCursor<false>& io) TORCHOPS_INLINE_LAMBDA { load_pack<L>(io); });
  }

  // Makes the compiler forget what it has computed from the inputs: the empty asm statement claims
  // to change their registers. Otherwise it keeps those values for the next phase, and runs out of
  // registers. It applies only with `checks_last_pack_only` and whole packs.
  TORCHOPS_COLLECTIVE void discard_derived_values() {
    for_each_index<F::operands>([&](auto k) TORCHOPS_INLINE_LAMBDA {
      constexpr int K = decltype(k)::value;
      if constexpr (Traits::checks_last_pack_only && !Traits::partial_packs &&
                    is_in_registers<K>() && sizeof(Entry<K>) % 4 == 0) {
        auto words = bit_cast<Raw<sizeof(InputRegisters<K>)>>(inputs_.template at<K>());
        TORCHOPS_STATIC_FOR(w, int(sizeof(words) / 4)) asm volatile("" : "+r"(words[w]));
        inputs_.template at<K>() = bit_cast<InputRegisters<K>>(words);
      }
    });
  }

  TORCHOPS_COLLECTIVE void load_row() {
    if constexpr (!Traits::streamed)
      for_each_index<F::loops>([&](auto l)
                                   TORCHOPS_INLINE_LAMBDA { load_packs<l.value>(first_column()); });
  }

  // Prefetches this thread's packs of `row` into L2, and leaves that row selected. Call it after
  // the current row's loads, which would otherwise queue behind it. Copying the row to shared
  // memory asynchronously was slower on the H100, by 3 to 20%.
  TORCHOPS_COLLECTIVE void prefetch(u64 row) {
    select_row(row, true);
    for_each_index<F::operands>([&](auto k) TORCHOPS_INLINE_LAMBDA {
      constexpr int K = decltype(k)::value;
      if constexpr (is_loaded_ahead<K>() && (PackOf<K>::is_adjacent || Traits::transposed) &&
                    UseOf<K>::granularity != Granularity::quant_group) {
        visit_packs<UseOf<K>::loop>(
            first_column(), [&](const PackCursor<false>& io) TORCHOPS_INLINE_LAMBDA {
              const auto pack = io.template pack<K>();
              // Interleaved or transposed packs start side by side, so lanes pick different
              // elements to cover all that the warp reads.
              const int e = Traits::transposed      ? ThreadGroup::group_rank() % N
                            : Traits::partial_packs ? ThreadGroup::thread_rank() % N
                                                    : 0;
              if (pack.has(e)) prefetch_to_l2(pack.address_of(e));
            });
      }
    });
  }

  // Stores this worker's partial sums of operand K in scratch memory: one for each column, or for a
  // scalar reduction one for each of the row's blocks.
  template <int K>
  TORCHOPS_COLLECTIVE void store_partial_sums() {
    [[maybe_unused]] auto& sums = partial_sums_.template at<K>();
    if constexpr (has_sums_in_registers<K>()) {
      visit_packs<UseOf<K>::loop>(first_column(),
                                  [&](const PackCursor<false>& io) TORCHOPS_INLINE_LAMBDA {
                                    io.template partial_sum_pack<K>().store(sums[io.p]);
                                  });
    } else if constexpr (UseOf<K>::cross_row == CrossRow::scalar) {
      reducer_.template all_reduce<false>(sums);
      auto* partial = scalar_pointer<decltype(sums.value)>(params_.operand[K].address);
      if (is_active_ && ThreadGroup::thread_rank() == 0)
        partial[worker_ * params_.blocks_per_row.divisor + block_in_row_] = sums.value;
    }
  }

  const RowParamsOf<F, Traits>& params_;
  Conditional<Traits::transposed, TransposedReducer<ThreadGroup>,
              GroupReducer<ThreadGroup, Traits::group_threads, Traits::clustered>>
      reducer_;
  u32 block_in_row_;
  // Without a cross-row reduction, `worker_` is the number of the thread group's one row.
  u64 worker_, iteration_ = 0, row_, index_[Traits::rank];
  int reductions_done_;  // The current row has had this many reductions so far.
  bool is_active_, is_last_phase_;
  IndexedTuple<InputRegisters, F::operands> inputs_;
  // `cached_` holds costly values that one phase computes and a later one reuses.
  IndexedTuple<CachedRegisters, F::CachedTypes::count> cached_;
  IndexedTuple<PartialSumRegisters, F::operands> partial_sums_;
  i64 gather_offsets_[F::operands];
};

// In a transposed kernel, threadIdx.x selects the row, and threadIdx.y the thread within it.
template <class ThreadGroup>
struct TransposedGroup : ThreadGroup {
  TORCHOPS_COLLECTIVE static u32 groups_per_block() { return ThreadGroup::num_threads(); }
  TORCHOPS_COLLECTIVE static u32 group_rank() { return ThreadGroup::thread_rank(); }
  TORCHOPS_COLLECTIVE static u32 num_threads() { return ThreadGroup::groups_per_block(); }
  TORCHOPS_COLLECTIVE static u32 thread_rank() { return ThreadGroup::group_rank(); }
};

// This is the body of a generated row kernel. `index` counts the blocks of this iteration space, of
// which consecutive ones share a row. With `stages_outputs`, consecutive clusters do.
template <class Traits, class ThreadGroup, class F>
TORCHOPS_COLLECTIVE void run_rows(const F& f, const RowParamsOf<F, Traits>& params,
                                  u32 index = ThreadGroup::block_index()) {
  constexpr bool spans_blocks = Traits::split || Traits::clustered;
  if constexpr (Traits::stages_outputs) index /= kMaxClusterSize;
  const Division block = spans_blocks ? params.blocks_per_row.divide(index) : Division{index, 0};
  using Group = Conditional<Traits::transposed, TransposedGroup<ThreadGroup>, ThreadGroup>;
  Row<F, Traits, Group>(params, block).run(f);
}

}  // namespace torchops::detail::cuda
