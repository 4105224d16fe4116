// Plans the launches of the row kernel (row_kernel.cuh): which threads take each row, and what the
// kernel is compiled for. It reads a RowSpace (../row_space.h) and gives RowPlans, which
// row_workspace.h turns into kernel parameters. This is host code that needs no GPU. Its constants
// are in tuning.h and params.h.
//
// A row is cut into *packs*, the few elements that a thread loads together. The threads of a block
// that share a row are a *thread group*, and each thread holds a few packs in registers. A thread
// group is
// - a warp or part of one, for a short row;
// - a block, for a longer row, which may share that row with the other blocks of a cluster;
// - or, if nothing is reduced along the row, any number of threads that never synchronise. Several
//   such groups may take a part of the row each. The kernel is then *split*, even if one covers it.
// If the rows lie side by side in memory, the block is *transposed* instead: threadIdx.x picks the
// row, and a thread group is the threads that have the same one.
//
// For example, a bfloat16 RMSNorm has packs of 8. On an H100, a row of 4096 takes 128 threads with
// 4 packs each, and one of 131072 takes a cluster of 8 x 256 threads with 8 packs each.
//
// A *streamed* row is read again for each phase (each round of reductions, and the final stores).
// That happens if it is too long for its threads' registers, if one pack of all the inputs exceeds
// kThreadReadBytes, or if a worker cannot hold its quantisation groups in registers. A row of
// costly packs is streamed by choice; it has a single phase.
//
// The choice of threads fixes the order of a sum along a row. It may therefore depend on the
// program, the row's lengths and dtypes, and the GPU, but never on strides, addresses or the number
// of rows. A row then gives the same bits in any batch. The planner (torchops/_program/plan) makes
// three exceptions: a kernel that also reduces along another axis than a tensor's last
// (`may_transpose`), slices with a step, which it may merge into wider operands, and rows of over
// 2^20 elements, which it turns into cross-row reductions.
//
// A *cross-row reduction*, such as a weight's gradient, sums the rows of a *row set* into the same
// outputs. (A weight that all rows share has one set; a weight for each head has a set for each.)
// Without a cross-row reduction, a thread group takes a single row. With one, it is a persistent
// *worker*: it takes many rows of one row set and keeps its own partial sums, which
// partial_sums.cuh adds up afterwards. There are about as many workers as the GPU runs at once.
// Below, a "backward" is a kernel with `plans_as_backward`: one of an autograd backward, whether or
// not it sums a gradient, or any with a cross-row reduction. A "forward" is any other.
//
// Rows go to workers by index, and partial sums are added in a fixed order without atomics, so a
// repeated call gives the same bits. Unlike those of a sum along a row, they can change with the
// number of rows, their order in memory and the number of SMs.
//
// Where a row and its partial sums are too much for a cluster's registers, this kernel is launched
// twice, in two *passes*. The first saves the results of each row's reductions. The second loads
// them and does the rest; it reduces nothing along the row, and so can be split. With one pass or
// two, adding up the partial sums takes a further launch, or two *stages* if there are very many.
//
// A one-byte output whose rows lie side by side in memory is *staged* where that is possible: a
// cluster then takes a tile of consecutive rows, and writes it through shared memory
// (transposed_stores.cuh).
//
// The entry point is plan_rows, at the end. For each pass, plan_pass makes a chain of decisions,
// each a pure function of the earlier ones:
//   choose_packing -> choose_threads -> choose_quant_groups -> classify_operands
//   -> choose_prefetch_distance, choose_launch_bound -> choose_grid -> stage_transposed_outputs
#pragma once

#include "../row_space.h"
#include "device_info.h"

namespace torchops::detail::cuda {

enum class RowPass { only, first, second };

// The reductions that one pass carries out.
struct PassReductions {
  bool along_rows, across_rows;
};

inline PassReductions reductions_in(const RowSpace& space, RowPass pass) {
  return {space.reductions && pass != RowPass::second,
          space.reduces_across_rows() && pass != RowPass::first};
}

// How a row is cut into packs, and how many of them a thread's registers can hold.
struct RowPacking {
  int pack_size;
  i64 packs_in_row;      // The longest loop has this many.
  int packs_per_thread;  // choose_threads starts from this, and may settle on another number.
  int read_bytes;        // One pack of every input takes this many bytes, weights included.
  bool partial_packs;    // Some loop's length is not a multiple of the pack size.
  bool writes_bytes;     // Some output has one-byte elements.
  bool is_costly;        // A pack takes so many instructions that they set the speed.
  bool is_grid_strided;  // A grid-stride loop spreads a thread's scalar work over costly packs.

  bool exceeds_registers() const { return read_bytes > kThreadReadBytes; }
};

// A pack is kPackBytes of the narrowest operand, up to kMaxRowPackSize elements; or
// kQuantGroupPackSize elements if the kernel only quantises. A thread starts from a tuned number of
// packs, which is halved until its inputs fit kThreadReadBytes or one pack is left.
inline RowPacking choose_packing(const RowSpace& space, PassReductions reduces) {
  int narrowest = 8, widest = 1, input_bytes = 0;
  bool writes_bytes = false;
  for (int k = 0; k < space.count; ++k) {
    const Operand& x = space.operand[k];
    if (!space.is_packed(k) || !x.in_memory()) continue;
    narrowest = std::min(narrowest, x.size);
    widest = std::max(widest, x.size);
    writes_bytes |= x.role == Role::output && x.size == 1;
    if (x.role == Role::input) input_bytes += x.size;
  }
  const auto divides_rows = [&](int size) {
    return std::all_of(space.length, space.length + space.loops,
                       [&](i64 length) { return length % size == 0; });
  };
  const bool only_quantises =
      space.quant_group_reductions && !space.reductions && !reduces.across_rows && widest <= 2 &&
      space.quant_group_size % kQuantGroupPackSize == 0 && divides_rows(kQuantGroupPackSize);
  const int pack_size =
      only_quantises ? kQuantGroupPackSize : std::min(kPackBytes / narrowest, kMaxRowPackSize);
  const int read_bytes = input_bytes * pack_size;

  const bool sums_columns = reduces.across_rows && space.has(CrossRow::per_column);
  int packs = space.quant_group_size && !space.reductions ? kQuantGroupPacks
              : sums_columns && !reduces.along_rows       ? kPacksWithoutRowReduction
                                                          : kPacksPerThread;
  const bool is_costly = only_quantises && space.quant_group_reductions > kMaxQuantGroupReductions;
  if (is_costly) packs = 1;
  while (packs > 1 && packs * read_bytes > kThreadReadBytes) packs /= 2;
  const bool is_grid_strided = is_costly && divides_rows(32 * pack_size);
  const i64 packs_in_row = ceil_div<i64>(space.longest(), pack_size);
  return {pack_size,    packs_in_row, packs,          read_bytes, !divides_rows(pack_size),
          writes_bytes, is_costly,    is_grid_strided};
}

// The threads that take one row: `blocks_per_row` thread groups, each in a different block.
struct RowThreads {
  enum Kind {
    within_warp,         // A warp or a part of one takes the row.
    independent_blocks,  // Blocks take parts of the row, and never synchronise.
    block_or_cluster,    // One block or one cluster takes the row.
    transposed,          // The threads of a block with one threadIdx.x take the row.
  } kind;
  int packs_per_thread;
  u32 threads;  // A thread group has this many threads.
  // A block holds `groups_per_block` thread groups, which take different rows.
  u32 groups_per_block, blocks_per_row;
  bool row_fits;  // The threads can hold all the row's packs at once.

  u32 block_x() const { return kind == transposed ? groups_per_block : threads; }
  u32 block_y() const { return kind == transposed ? threads : groups_per_block; }
  bool is_clustered() const { return kind == block_or_cluster && blocks_per_row > 1; }
  u32 cluster_size() const { return is_clustered() ? blocks_per_row : 1; }
  // The kernel is compiled for the exact size of a thread group only if that lies within a warp.
  int group_threads() const { return kind == within_warp ? threads : kRuntimeGroupSize; }

  // A wide row is worth a more specialised kernel.
  bool is_wide(const RowPacking& packing) const {
    return threads * blocks_per_row * packs_per_thread * packing.pack_size > kWideRow;
  }
};

// Spreads a row evenly over the fewest blocks, each with a multiple of `multiple` threads. If
// `max_blocks` blocks of `max_threads` threads cannot hold the row, `row_fits` is false.
inline RowThreads spread_over_blocks(RowThreads::Kind kind, i64 packs_in_row, int packs_per_thread,
                                     i64 max_threads, i64 max_blocks, i64 multiple = 32) {
  const i64 needed = std::max<i64>(ceil_div<i64>(packs_in_row, packs_per_thread), 1);
  const u32 blocks = std::min(ceil_div(needed, max_threads), max_blocks);
  const u32 threads = std::min(round_up<i64>(ceil_div<i64>(needed, blocks), multiple), max_threads);
  return {kind, packs_per_thread, threads, 1, blocks, needed <= max_blocks * max_threads};
}

// A short row takes a power of two of threads, so that warp shuffles can reduce it.
inline RowThreads threads_within_warp(const RowSpace& space, const RowPacking& packing) {
  const i64 packs = packing.packs_in_row;
  // A backward also holds partial sums for each pack, so its threads take no more packs than the
  // row needs.
  const bool trims_packs = space.plans_as_backward && packs > 4;
  const int wanted = packs <= 4 ? 1 : packs > 64 ? kPacksPerThread : trims_packs ? 3 : 2;
  const int max_packs = std::min(packing.packs_per_thread, wanted);
  u32 threads = packs == 1 ? 1 : 4;
  while (threads * max_packs < packs) threads *= 2;
  const int packs_per_thread = trims_packs ? ceil_div<i64>(packs, threads) : max_packs;
  return {RowThreads::within_warp, packs_per_thread, threads, kShortRowThreads / threads, 1, true};
}

// This stands for no limit on the blocks that share a row.
constexpr i64 kAnyBlocksPerRow = 1 << 30;

// A row with no reduction along it can be split among any number of blocks. Each block keeps its
// own partial sum of a scalar cross-row reduction, so their number is then limited.
inline RowThreads threads_in_independent_blocks(const RowSpace& space, PassReductions reduces,
                                                const RowPacking& packing) {
  const i64 max_threads = reduces.across_rows ? kLongRowThreads : kSplitThreads;
  const i64 max_blocks = space.has(CrossRow::scalar) ? kMaxSummedBlocksPerRow
                         : packing.is_grid_strided
                             ? ceil_div(packing.packs_in_row, max_threads * kCostlyPacksPerThread)
                             : kAnyBlocksPerRow;
  return spread_over_blocks(RowThreads::independent_blocks, packing.packs_in_row,
                            packing.packs_per_thread, max_threads, max_blocks);
}

// Chooses the threads for workers that only sum columns. They never synchronise, so they need not
// have a block to themselves, nor be whole warps. An SM runs one block, and a row needs
// `blocks_per_row` of them, so some SMs may be left idle. This tries each size of thread group, and
// prefers one whose estimated throughput is over 4% better.
inline RowThreads threads_for_column_sums(const RowPacking& packing, DeviceInfo device) {
  const auto candidate = [&](i64 max_threads, int packs_per_thread) {
    const bool fits = packing.packs_in_row <= max_threads * packs_per_thread;
    const i64 multiple = packing.partial_packs ? 32 : fits ? 1 : 8;
    RowThreads made = spread_over_blocks(RowThreads::independent_blocks, packing.packs_in_row,
                                         packs_per_thread, max_threads, kAnyBlocksPerRow, multiple);
    made.groups_per_block = kLongRowThreads / made.threads;
    return made;
  };
  // The estimate is the number of rows in flight, divided by a thread's work for each row.
  const auto throughput = [&](const RowThreads& x) {
    return f64(device.sm_count / x.blocks_per_row * x.groups_per_block) / x.packs_per_thread;
  };
  const int usual = packing.packs_per_thread;
  const int max_packs = usual + (packing.partial_packs && usual == kPacksWithoutRowReduction);
  RowThreads best = candidate(kLongRowThreads, usual);
  for (int packs = usual; packs <= max_packs; ++packs) {
    for (i64 max_threads = kLongRowThreads; max_threads >= 32; max_threads /= 2) {
      const RowThreads other = candidate(max_threads, packs);
      if (throughput(other) > 1.04 * throughput(best)) best = other;
    }
  }
  return best;
}

// Returns whether one block of a backward would leave an SM's registers too full for a second
// block, so that the SM would idle whenever that block waits. The row then goes to a cluster of
// small blocks instead, which lets three rows share the SM.
inline bool would_run_alone(const RowSpace& space, const RowPacking& packing, int packs_per_thread,
                            DeviceInfo device) {
  if (!space.plans_as_backward || device.max_cluster_size < 4 || packing.partial_packs ||
      packs_per_thread != kPacksPerThread)
    return false;
  const auto is_output = [](const Operand& x) { return x.role == Role::output; };
  const bool has_many_outputs =
      std::count_if(space.operand, space.operand + space.count, is_output) > 2;
  const i64 needed = ceil_div<i64>(packing.packs_in_row, kPacksPerThread);
  return (kWorkerThreadsPerSm < needed && needed <= kLongRowThreads) ||
         (has_many_outputs && kWorkerThreadsPerSm / 2 < needed && needed <= kLongRowThreads / 2);
}

// Chooses the threads for a long row whose threads must synchronise: one block, or one cluster.
inline RowThreads threads_in_block_or_cluster(const RowSpace& space, const RowPacking& packing,
                                              DeviceInfo device) {
  const i64 packs = packing.packs_in_row, max_blocks = device.max_cluster_size;
  const bool has_partial_sums = space.plans_as_backward;

  // A thread takes twice the packs if that keeps a row from being streamed. A forward also does so
  // to keep a cluster's blocks small; a backward has no registers to spare for that.
  const int usual = packing.packs_per_thread;
  const i64 preferred = max_blocks * (has_partial_sums ? kLongRowThreads : kClusterThreads);
  const bool doubles = packs > std::max<i64>(preferred, kLongRowThreads) * usual &&
                       packs <= 2 * max_blocks * kLongRowThreads * usual &&
                       2 * usual * packing.read_bytes <= kMaxThreadReadBytes;
  const int packs_per_thread = doubles ? 2 * usual : usual;

  const auto fits_in = [&](i64 threads) { return packs <= threads * packs_per_thread; };
  const bool takes_small_blocks = !fits_in(kLongRowThreads) &&
                                  fits_in(max_blocks * kClusterThreads) &&
                                  (!has_partial_sums || packing.partial_packs);
  const i64 max_threads = would_run_alone(space, packing, packs_per_thread, device)
                              ? kWorkerThreadsPerSm / 3
                          : takes_small_blocks ? kClusterThreads
                                               : kLongRowThreads;
  RowThreads made = spread_over_blocks(RowThreads::block_or_cluster, packs, packs_per_thread,
                                       max_threads, max_blocks);
  // A backward's cluster size is rounded up to a power of two. With any other size, fewer clusters
  // run at once than choose_grid counts on.
  while (has_partial_sums && (made.blocks_per_row & (made.blocks_per_row - 1))) {
    ++made.blocks_per_row;
    made.threads = round_up<i64>(ceil_div<i64>(packs, made.blocks_per_row * packs_per_thread), 32);
  }
  return made;
}

// Returns whether some input's rows lie side by side, so that a warp should run across them.
inline bool suits_transposed_block(const RowSpace& space) {
  for (int k = 0; k < space.count && space.may_transpose && !space.quant_group_size; ++k) {
    const Operand& x = space.operand[k];
    if (x.role == Role::input && space.access(k) == Access::scattered && x.stride[1] == x.size)
      return true;
  }
  return false;
}

// Each element is loaded singly and takes a register, so a worker, which also holds partial sums,
// takes half the packs. Other threads take twice the packs if that leaves the block more rows,
// since a warp then reads and writes longer runs. A row that is still too long gets more threads.
inline RowThreads threads_in_transposed_block(const RowSpace& space, PassReductions reduces,
                                              const RowPacking& packing) {
  int bytes = 0;          // One pack of every input but the weights takes this many.
  bool are_words = true;  // Narrower elements were slower with twice the packs.
  for (int k = 0; k < space.count; ++k) {
    const Operand& x = space.operand[k];
    if (x.role != Role::input || !space.is_packed(k) || !x.stride[1]) continue;
    bytes += x.size * packing.pack_size, are_words &= x.size >= 4;
  }
  const int usual = packing.packs_per_thread;
  const bool doubles = are_words && 2 * usual * bytes <= kThreadReadBytes &&
                       packing.packs_in_row > usual * kTransposedThreads / 32;
  const i64 max_packs = reduces.across_rows ? std::max(usual / 2, 1) : doubles ? 2 * usual : usual;
  const i64 needed = ceil_div(packing.packs_in_row, max_packs);
  const u32 threads = std::min<i64>(needed, kMaxGroupThreads / kMinTransposedRows);
  u32 rows = kMaxGroupThreads;
  while (rows * threads > (rows > 32 ? kTransposedThreads : kMaxGroupThreads)) rows /= 2;
  const int packs = std::min(ceil_div<i64>(packing.packs_in_row, threads), max_packs);
  return {RowThreads::transposed, packs, threads, rows, 1, needed == threads};
}

inline RowThreads choose_threads(const RowSpace& space, PassReductions reduces,
                                 const RowPacking& packing, DeviceInfo device) {
  if (reduces.along_rows && suits_transposed_block(space))
    return threads_in_transposed_block(space, reduces, packing);
  // Threads must synchronise to reduce along a row, and to finish reading a value that one of them
  // overwrites.
  const bool may_split = !reduces.along_rows && !space.syncs_before_stores;
  const bool only_sums_columns =
      may_split && reduces.across_rows && !space.has(CrossRow::scalar) && !space.quant_group_size;
  const bool fits_warp = packing.packs_in_row <= 32 * packing.packs_per_thread;
  if (fits_warp && (!only_sums_columns || packing.partial_packs))
    return threads_within_warp(space, packing);
  if (only_sums_columns) return threads_for_column_sums(packing, device);
  if (may_split) return threads_in_independent_blocks(space, reduces, packing);
  return threads_in_block_or_cluster(space, packing, device);
}

// How neighbouring threads of a warp share a quantisation group, which is a run of a row's elements
// with one scale. All fields are zero for a row without such groups.
struct QuantGroupThreads {
  int threads = 0;
  bool is_one_pack_each = false;  // No thread has more than one pack of a group.
  bool in_registers = false;      // A group is exactly the packs that those threads hold anyway.
};

inline QuantGroupThreads choose_quant_groups(const RowSpace& space, int pack_size,
                                             const RowThreads& row, bool holds_whole_packs) {
  const i64 size = space.quant_group_size;
  if (size == 0) return {};
  int threads = 1;
  while (threads < std::min(row.group_threads(), 32) && threads * pack_size < size) threads *= 2;
  return {threads, size <= threads * pack_size, size == threads * pack_size && holds_whole_packs};
}

// Returns whether only the last of a thread's packs can lie past the end of a row, so that the
// kernel can omit the other bounds checks. That doubles the kernels to compile, and a forward on
// short rows gains too little from it, unless it moves so few bytes that instructions limit it.
inline bool can_check_last_pack_only(const RowSpace& space, PassReductions reduces,
                                     const RowPacking& packing, const RowThreads& row) {
  const i64 shortest = *std::min_element(space.length, space.length + std::max(space.loops, 1));
  const i64 before_last =
      i64(row.packs_per_thread - 1) * packing.pack_size * row.threads * row.blocks_per_row;
  return row.kind != RowThreads::transposed && row.group_threads() >= 32 &&
         shortest >= before_last &&
         (reduces.across_rows || row.is_wide(packing) || packing.writes_bytes);
}

// How each operand is accessed. An input is row-invariant if every row, or every row of a worker,
// reads the same memory, as with a weight. The two sizes count only the other inputs.
struct RowOperands {
  std::array<Access, kMaxOperands> accesses{};
  std::bitset<kMaxOperands> row_invariant;
  int register_bytes = 0;     // One element of each takes this much of a thread's registers.
  i64 row_bytes = 0;          // One row of each takes this much memory.
  bool stores_packs = false;  // Some output has an element for each of the row's.
};

inline RowOperands classify_operands(const RowSpace& space, PassReductions reduces, int pack_size,
                                     bool partial_packs) {
  RowOperands operands;
  for (int k = 0; k < space.count; ++k) {
    const Operand& x = space.operand[k];
    operands.accesses[k] = space.access(k);
    if (!space.is_packed(k) || space.is_cross_row(k)) continue;
    // A gathered row moves from one row to the next, as if by a stride.
    u64 strides = space.segment[k].gather_alignment, strides_in_set = strides;
    for (int d = 1; d < space.rank; ++d) {
      strides |= x.stride[d];
      if (d == 1 || !reduces.across_rows || !space.outputs_keeping(d))
        strides_in_set |= x.stride[d];
    }
    const i64 alignment = std::min<i64>(x.size * pack_size / space.elements_per_entry(k), 16);
    if (operands.accesses[k] == Access::adjacent && !partial_packs &&
        space.quant_group_size % pack_size == 0 && (x.address | strides) % alignment == 0) {
      operands.accesses[k] = Access::aligned;
    }
    operands.stores_packs |= x.role == Role::output;
    if (x.role != Role::input) continue;
    operands.row_invariant[k] = strides_in_set == 0 && space.rows() > 1 && !space.in_place;
    if (operands.row_invariant[k]) continue;
    // The elements of a partial pack are loaded singly, and each takes a whole register.
    operands.register_bytes += partial_packs ? std::max(x.size, 4) : x.size;
    operands.row_bytes += x.size * space.length[space.segment[k].loop];
  }
  return operands;
}

// Returns how many rows ahead a thread group prefetches into L2, or 0 if it does not. A worker
// counts its own rows. In a forward, the row belongs to a thread group that runs later.
inline u64 choose_prefetch_distance(const RowSpace& space, PassReductions reduces,
                                    const RowPacking& packing, const RowThreads& row,
                                    const RowOperands& operands) {
  if (reduces.across_rows)
    return reduces.along_rows || operands.stores_packs ? 1 : kColumnSumPrefetchRows;
  const bool is_forward = !space.plans_as_backward;
  const bool gains = is_forward && reduces.along_rows && row.kind == RowThreads::block_or_cluster &&
                     (row.is_clustered() || packing.partial_packs) && operands.row_bytes != 0;
  if (!gains) return 0;
  const i64 bytes = packing.partial_packs ? kPartialPackPrefetchBytes : kClusterPrefetchBytes;
  return bytes / operands.row_bytes + 1;
}

// Chooses the first argument of __launch_bounds__, which serves to limit registers: a larger one
// leaves each thread fewer. For workers it is also the number of threads planned for each SM.
inline int choose_launch_bound(const RowSpace& space, PassReductions reduces,
                               const RowPacking& packing, const RowThreads& row,
                               const RowOperands& operands) {
  if (row.kind == RowThreads::transposed) return kMaxGroupThreads;
  if (reduces.across_rows) {
    const bool fills_sm =
        kWorkerThreadsPerSm / row.threads * row.threads >= 2 * kWorkerThreadsPerSm / 3;
    return reduces.along_rows && fills_sm ? kWorkerThreadsPerSm : kLongRowThreads;
  }
  if (packing.is_costly && space.quant_group_reductions <= kMaxLimitedQuantGroupReductions)
    return kQuantGroupThreadsPerSm;
  // A bound of 1024 limits a thread to 64 registers, so that an SM holds two of the largest blocks.
  // It is used only if the inputs take at most half of those registers.
  const bool limits_registers =
      row.is_wide(packing) && (space.plans_as_backward || row.packs_per_thread > kPacksPerThread);
  const int registers = operands.register_bytes * packing.pack_size * row.packs_per_thread / 4;
  return limits_registers && registers <= 32 ? 2 * kMaxGroupThreads : kMaxGroupThreads;
}

// Returns how many workers share one row set: its share of those that the GPU runs at once, but at
// least one, and at most about one for every kMinRowsPerWorker rows.
inline i64 choose_workers_per_set(const RowSpace& space, const RowThreads& row, int launch_bound,
                                  DeviceInfo device) {
  // Clusters do not fill every SM, because each must lie within one GPC.
  const i64 sms = device.sm_count - (row.cluster_size() > 2 ? device.sm_count / 11 : 0);
  const i64 blocks_per_sm = launch_bound / round_up<u32>(row.threads * row.groups_per_block, 32);
  const i64 resident = sms * blocks_per_sm / row.blocks_per_row * row.groups_per_block;
  const i64 sets = space.row_sets(), rows = space.rows() / sets;
  const i64 wanted = std::clamp<i64>(resident / sets, 1, ceil_div(rows, kMinRowsPerWorker));
  // This is the fewest workers that need no more iterations than `wanted` workers would.
  const i64 evened = ceil_div(rows, ceil_div(rows, wanted));
  if (evened < kTwoStageReductionFrom) return evened;
  // The final reduction takes two stages only if its terms are a multiple of kSecondStageTerms.
  const i64 rounded = std::min(round_up(evened, kSecondStageTerms), resident / sets);
  return rounded - rounded % kSecondStageTerms;
}

// The size of the grid. Without a cross-row reduction, each row counts as a worker.
struct RowGrid {
  i64 workers_per_set;
  u64 workers;
  u32 blocks;
};

inline RowGrid choose_grid(const RowSpace& space, PassReductions reduces, const RowThreads& row,
                           int launch_bound, DeviceInfo device) {
  const i64 per_set =
      reduces.across_rows ? choose_workers_per_set(space, row, launch_bound, device) : 1;
  const u64 workers = reduces.across_rows ? space.row_sets() * per_set : space.rows();
  const u64 blocks = ceil_div<u64>(workers, row.groups_per_block) * row.blocks_per_row;
  if (blocks >= 1u << 31) throw std::invalid_argument("torchops.transform: too many rows");
  return {per_set, workers, u32(blocks)};
}

// All the decisions for one pass. The variant is the part that the kernel is compiled for;
// RowVariant in ../row_space.h explains its fields.
struct RowPlan {
  RowVariant variant;
  RowThreads row;
  RowGrid grid;
  u64 prefetch_distance;  // A thread group adds this to its row's number.
  u32 shared_bytes = 0;   // A block needs this much dynamic shared memory.

  u32 cluster_size() const { return variant.stages_outputs ? kMaxClusterSize : row.cluster_size(); }
};

// Returns whether operand `k` is a one-byte output with its rows side by side. Storing it directly
// would take a memory transaction for each element.
inline bool is_transposed_output(const RowSpace& space, int k, const RowThreads& row) {
  const Operand& x = space.operand[k];
  return x.role == Role::output && x.size == 1 && x.stride[0] > 1 && x.stride[1] == 1 &&
         space.is_packed(k) && space.elements_per_entry(k) == 1 && !space.is_cross_row(k) &&
         row.kind != RowThreads::transposed && space.rows() >= kMinTransposedOutputRows;
}

// Changes the plan so that it stages the transposed outputs, unless it cannot stage them all.
inline void stage_transposed_outputs(const RowSpace& space, DeviceInfo device, RowPlan& plan) {
  std::bitset<kMaxOperands> staged;
  for (int k = 0; k < space.count; ++k) {
    if (!is_transposed_output(space, k, plan.row)) continue;
    const Operand& x = space.operand[k];
    if ((x.address | x.stride[0]) % 16 != 0) return;
    for (int d = 2; d < space.rank; ++d) {
      if (x.stride[d] != x.stride[d - 1] * space.size[d - 1]) return;
    }
    staged[k] = true;
  }
  RowVariant& variant = plan.variant;
  const RowThreads& row = plan.row;
  if (staged.none() || device.max_cluster_size < kMaxClusterSize) return;
  if (variant.reduces_across_rows || variant.clustered || variant.streamed || variant.in_place ||
      variant.partial_packs || variant.saves_reductions ||
      (space.quant_group_size && !variant.quant_groups_in_registers))
    return;
  const i64 rows = std::max(row.groups_per_block, kMinStagedRows);
  const i64 bytes = staged.count() * rows * row.threads * row.packs_per_thread * variant.pack_size;
  const i64 clusters = ceil_div(space.rows(), kMaxClusterSize * rows) * row.blocks_per_row;
  if (bytes > kMaxStagedBytes || clusters >= (1u << 31) / kMaxClusterSize) return;
  for (int k = 0; k < space.count; ++k) {
    if (staged[k]) variant.accesses[k] = Access::staged;
  }
  variant.stages_outputs = true;
  plan.shared_bytes = bytes, plan.grid.blocks = clusters * kMaxClusterSize;
}

inline RowPlan plan_pass(const RowSpace& space, DeviceInfo device, RowPass pass) {
  const PassReductions reduces = reductions_in(space, pass);
  const RowPacking packing = choose_packing(space, reduces);
  const RowThreads row = choose_threads(space, reduces, packing, device);

  // A row of a single pack takes the kernel for partial packs, whatever its length.
  const bool partial_packs =
      packing.partial_packs || (row.kind == RowThreads::within_warp && packing.packs_in_row == 1);
  const bool fits_registers = row.row_fits && !packing.exceeds_registers();
  const bool holds_whole_packs = (fits_registers || packing.is_grid_strided) && !partial_packs;
  const QuantGroupThreads quant =
      choose_quant_groups(space, packing.pack_size, row, holds_whole_packs);
  const bool rereads_quant_groups = space.quant_group_size && !quant.in_registers;
  const bool streamed = !fits_registers || (reduces.across_rows && rereads_quant_groups);

  const RowOperands operands = classify_operands(space, reduces, packing.pack_size, partial_packs);
  const u64 rows_ahead =
      streamed ? 0 : choose_prefetch_distance(space, reduces, packing, row, operands);
  const int launch_bound = choose_launch_bound(space, reduces, packing, row, operands);

  RowVariant variant;
  variant.rank = space.rank - 1;
  variant.in_place = space.in_place;
  variant.syncs_before_stores = space.syncs_before_stores;
  variant.reduces_across_rows = reduces.across_rows;
  variant.saves_reductions = pass == RowPass::first;
  variant.loads_reductions = pass == RowPass::second;
  variant.pack_size = packing.pack_size;
  variant.partial_packs = partial_packs;
  variant.packs_per_thread = row.packs_per_thread;
  variant.group_threads = row.group_threads();
  variant.split = row.kind == RowThreads::independent_blocks;
  variant.clustered = row.is_clustered();
  variant.transposed = row.kind == RowThreads::transposed;
  variant.streamed = streamed;
  variant.checks_last_pack_only =
      !streamed && !rereads_quant_groups && can_check_last_pack_only(space, reduces, packing, row);
  variant.caches_values = reduces.along_rows && !streamed && !space.quant_group_size &&
                          (row.packs_per_thread <= kPacksPerThread || space.plans_as_backward);
  variant.quant_group_threads = quant.threads;
  variant.quant_groups_in_registers = quant.in_registers;
  variant.caches_quant_group_values = quant.is_one_pack_each;
  variant.accesses = operands.accesses;
  variant.row_invariant = operands.row_invariant;
  variant.prefetches_rows = rows_ahead != 0;
  variant.launch_bound = launch_bound;
  const RowGrid grid = choose_grid(space, reduces, row, launch_bound, device);
  RowPlan plan{variant, row, grid, rows_ahead * grid.workers_per_set};
  stage_transposed_outputs(space, device, plan);
  return plan;
}

// Returns whether a row and its per-column partial sums are too much for the registers of a
// cluster, given the plan for doing everything in one pass.
inline bool needs_two_passes(const RowSpace& space, const RowVariant& one_pass) {
  return (one_pass.streamed || one_pass.packs_per_thread > kPacksPerThread) && space.reductions &&
         space.has(CrossRow::per_column) && !space.in_place &&
         space.longest() > kLongRowThreads * one_pass.pack_size;
}

// Calls `launch(plan)` for each pass, in order.
template <class Launch>
void plan_rows(const RowSpace& space, DeviceInfo device, const Launch& launch) {
  const RowPlan only = plan_pass(space, device, RowPass::only);
  if (!needs_two_passes(space, only.variant)) return launch(only);
  launch(plan_pass(space, device, RowPass::first));
  launch(plan_pass(space, device, RowPass::second));
}

}  // namespace torchops::detail::cuda
