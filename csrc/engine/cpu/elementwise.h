// Runs an elementwise kernel, which handles only adjacent elements, over an iteration space of any
// layout. The space is cut into blocks that threads share, and strided operands are gathered into,
// or scattered from, small buffers. This file is compiled once for each instruction set.
#pragma once

#include <algorithm>
#include <memory>
#include <vector>

#include "span.h"
#include "transfer.h"

namespace torchops::detail::cpu {
inline namespace TORCHOPS_ISA {

// Runs an iteration space that is not flat. A block spans `columns_` of dimension 0, `rows_` of
// dimension 1 and `planes_` of dimension 2. In a transpose, a block is called a tile.
class BlockRunner {
 public:
  BlockRunner(const IterSpace& given, bool is_cached) : space_(given) {
    while (space_.rank < 2) space_.add_dim(1);
    int transposed = space_.transposed_dim();
    if (space_.rank > 2 && is_small_plane(transposed ? transposed : 1)) {
      flatten_inner_dims();
      transposed = 0;
    }
    if (transposed) {
      space_.swap_dims(1, transposed);
      shape_tile();
    } else {
      columns_ = std::min(space_.size[0], kBlockElements);
      rows_ = columns_ >= 512 ? 1 : std::min(space_.size[1], kBlockElements / columns_);
    }
    policy_ = {false, false, has_runs_of_positions()};
    // Look for operands whose rows are adjacent runs with gaps between them. Calling the kernel for
    // each run is faster than gathering the runs into a buffer.
    for (int k = 0; k < space_.count; ++k) {
      const Operand& x = space_.operand[k];
      has_gaps_ |= is_adjacent(k) && x.stride[1] != 0 && x.stride[1] != columns_ * x.size;
    }
    if (can_stack_planes()) planes_ = std::min(space_.size[2], kBlockElements / (columns_ * rows_));
    if (is_cached || space_.elements() < 2 * kPrefetchFrom) return;
    prefetches_tiles_ = transposed && has_gaps_;
    policy_.prefetches = !prefetches_tiles_ && has_few_gaps();
  }

  void run(Kernel kernel, const void* functor, i64 grain_size) const {
    i64 blocks = 1;
    for (int d = 0; d < space_.rank; ++d) blocks *= ceil_div(space_.size[d], extent_of(d));
    const Task task(kernel, functor, space_, policy_.counts_positions);
    parallel_for(blocks, ceil_div(grain_size, columns_ * rows_ * planes_),
                 [&](i64 begin, i64 end) { run_blocks(task, begin, end); });
  }

 private:
  // Merges the innermost dimensions into one, of at most a block's length. An operand that has no
  // single stride along it gets a list of byte offsets. One outer dimension must remain, for the
  // rows.
  void flatten_inner_dims() {
    int dims = 1;
    i64 length = space_.size[0];
    while (dims < space_.rank - 1 && length * space_.size[dims] <= kBlockElements)
      length *= space_.size[dims++];
    if (dims == 1) return;
    column_offsets_.resize(space_.count);
    for (int k = 0; k < space_.count; ++k) {
      const i64* stride = space_.operand[k].stride;
      bool is_even = true;
      for (int d = 1; d < dims; ++d) is_even &= stride[d] == stride[d - 1] * space_.size[d - 1];
      if (is_even) continue;
      std::vector<i64>& list = column_offsets_[k];
      list.resize(length);
      for (i64 d = 0, done = 1; d < dims; done *= space_.size[d++]) {
        for (i64 at = done; at < done * space_.size[d]; ++at)
          list[at] = list[at - done] + stride[d];
      }
    }
    space_.size[0] = length;
    for (int d = dims; d < space_.rank; ++d) space_.swap_dims(d - dims + 1, d);
    space_.rank -= dims - 1;
  }

  // Returns the element size of the widest operand that is adjacent along `d` and not along
  // dimension 0.
  int transposed_size(int d) const {
    int size = 1;
    for (int k = 0; k < space_.count; ++k) {
      const Operand& x = space_.operand[k];
      if (x.in_memory() && x.stride[0] > x.size && x.stride[d] == x.size)
        size = std::max(size, x.size);
    }
    return size;
  }

  // Returns whether dimensions 0 and `d` are too short to pay for a block's overhead, or to fill
  // the 16-byte squares of transpose.h.
  bool is_small_plane(int d) const {
    const i64 elements = space_.size[0] * space_.size[d],
              side = std::min(space_.size[0], space_.size[d]);
    const bool is_thin = space_.transposed_dim() && side > 4 && side * transposed_size(d) < 16;
    return elements < (is_thin ? kBlockElements : kSmallPlane);
  }

  // Chooses the tile of a transpose: about kTileElements, in whole packs. It takes all of dimension
  // 1 if that is short, and grows along it if dimension 0 is short.
  void shape_tile() {
    const int size = transposed_size(1);
    const i64 elements = kTileElements;
    rows_ = std::min(space_.size[1], kTileColumnBytes / size);
    if (space_.size[1] <= 2 * rows_ && space_.size[1] * kPackSize <= elements)
      rows_ = space_.size[1];
    columns_ = std::min(space_.size[0], std::max<i64>(elements / rows_ / kPackSize, 1) * kPackSize);
    if (columns_ == space_.size[0])
      rows_ =
          std::min(space_.size[1], std::max(rows_, elements / columns_ / kPackSize * kPackSize));
  }

  // Several small planes can share a block if each operand that needs no buffer is contiguous from
  // one plane to the next.
  bool can_stack_planes() const {
    const i64 plane = space_.size[0] * space_.size[1];
    if (space_.rank < 3 || plane > kBlockElements || plane != columns_ * rows_) return false;
    for (int k = 0; k < space_.count; ++k) {
      const Operand& x = space_.operand[k];
      if (is_adjacent(k) && (x.stride[1] != columns_ * x.size || x.stride[2] != plane * x.size))
        return false;
    }
    return true;
  }

  i64 extent_of(int d) const { return d == 0 ? columns_ : d == 1 ? rows_ : d == 2 ? planes_ : 1; }

  // Fills the buffer of an input or of positions, or writes the buffer of an output to memory.
  void transfer_block(int k, Block block, char* buffer, int width) const {
    const Operand& x = space_.operand[k];
    for (i64 plane = 0; plane < block.planes; ++plane) {
      if (plane) block.address += x.stride[2], buffer += block.rows * block.pitch * width;
      if (x.role == Role::input) transfer<true>(x, list_of(k), block, buffer);
      else if (x.role == Role::output) transfer<false>(x, list_of(k), block, buffer);
      else count_positions(x, list_of(k), block, reinterpret_cast<u64*>(buffer));
    }
  }

  const i64* list_of(int k) const {
    return column_offsets_.empty() || column_offsets_[k].empty() ? nullptr
                                                                 : column_offsets_[k].data();
  }

  // Returns whether the kernel can take a row of operand `k` where it lies, without a buffer.
  bool is_adjacent(int k) const {
    const Operand& x = space_.operand[k];
    return x.role != Role::immediate && x.stride[0] == x.size && !list_of(k) &&
           (x.in_memory() || policy_.counts_positions);
  }

  // Prefetching pays only if most prefetched lines are used, so each operand's runs must be long,
  // or its gaps no longer than its runs.
  bool has_few_gaps() const {
    for (int k = 0; k < space_.count; ++k) {
      const Operand& x = space_.operand[k];
      const i64 run = space_.size[0] * x.size;
      if (is_adjacent(k) && run < 2 * kLoadPrefetchBytes && x.stride[1] > 2 * run) return false;
    }
    return true;
  }

  // Returns whether the positions in a block are consecutive, so that they need no list.
  bool has_runs_of_positions() const {
    for (int k = 0; k < space_.count; ++k) {
      const Operand& x = space_.operand[k];
      const bool is_contiguous =
          x.stride[0] == 1 && !list_of(k) &&
          (rows_ == 1 || (x.stride[1] == columns_ && columns_ == space_.size[0]));
      if (x.role == Role::position && !is_contiguous) return false;
    }
    return true;
  }

  // Prefetches the next tile's counterpart of the row at `data`. `left` is this tile's first
  // column.
  void prefetch_next_tile(char* const* data, i64 left) const {
    const bool is_last = left + columns_ >= space_.size[0];
    for (int k = 0; k < space_.count; ++k) {
      const Operand& x = space_.operand[k];
      const i64 on = is_last ? rows_ * x.stride[1] - left * x.size : columns_ * x.size;
      if (x.in_memory() && is_adjacent(k))
        prefetch_range<true>(reinterpret_cast<u64>(data[k]) + on, columns_ * x.size);
    }
  }

  void run_blocks(const Task& task, i64 begin, i64 end) const {
    const IterSpace& space = space_;
    // The buffers, and the rows that the kernel takes one by one, are padded by a cache line so
    // that they map to different cache sets.
    i64 start[kMaxOperands + 1];
    start[0] = 0;
    for (int k = 0; k < space.count; ++k)
      start[k + 1] = start[k] +
                     round_up<i64>(columns_ * rows_ * planes_ * task.operand[k].width, 64) +
                     64 * (has_gaps_ ? rows_ : 1);
    const std::unique_ptr<char[]> storage(new char[start[space.count] + 64]);
    char* const buffers = storage.get() + (-reinterpret_cast<u64>(storage.get()) & 63);
    // `held[k]` is the block that is in operand k's buffer, and `down[k]` the bytes between its
    // rows as the kernel sees them.
    std::vector<Block> held(space.count, Block{});
    char* data[kMaxOperands];
    i64 down[kMaxOperands], extent[kMaxRank], index[kMaxRank];
    for (i64 d = 0, rest = begin; d < space.rank; ++d) {
      extent[d] = extent_of(d);
      const i64 blocks = ceil_div(space.size[d], extent[d]);
      index[d] = rest % blocks * extent[d];
      rest /= blocks;
    }
    for (i64 at = begin; at < end; ++at) {
      Block block{0, std::min(columns_, space.size[0] - index[0]),
                  std::min(rows_, space.size[1] - index[1]),
                  planes_ > 1 ? std::min(planes_, space.size[2] - index[2]) : 1, 0};
      // With `by_runs` the kernel is called for each row, whose last pack recomputes `repeated`
      // elements. Otherwise the whole block is one span.
      const i64 repeated = -block.columns & (kPackSize - 1);
      const bool by_runs = has_gaps_ && block.columns >= kPackSize &&
                           repeated <= (task.may_recompute ? block.columns / kRepeatOneIn : 0);
      for (int k = 0; k < space.count; ++k) {
        const Operand& x = space.operand[k];
        block.address = x.address;
        for (int d = 0; d < space.rank; ++d) block.address += index[d] * x.stride[d];
        const bool is_one_run = block.rows == 1 || x.stride[1] == block.columns * x.size;
        const bool direct =
            x.role == Role::immediate || (is_adjacent(k) && (by_runs || is_one_run));
        const int width = task.operand[k].width;
        block.pitch = block.columns + (by_runs && !direct ? 64 / width : 0);
        down[k] = direct ? x.stride[1] : block.pitch * width;
        data[k] = direct ? reinterpret_cast<char*>(block.address) : buffers + start[k];
        // A broadcast operand's block is often in its buffer already.
        if (direct || held[k] == block) continue;
        held[k] = block;
        if (x.role != Role::output) transfer_block(k, block, data[k], width);
      }
      if (!by_runs) run_span(task, data, 0, block.columns * block.rows * block.planes, policy_);
      for (i64 r = 0; by_runs && r < block.rows; ++r) {
        if (prefetches_tiles_) prefetch_next_tile(data, index[0]);
        task.kernel(task.functor, data, block.columns / kPackSize, policy_);
        if (repeated) run_last_pack(task, data, block.columns);
        for (int k = 0; k < space.count; ++k)
          data[k] = reinterpret_cast<char*>(reinterpret_cast<u64>(data[k]) + down[k]);
      }
      for (int k = 0; k < space.count; ++k) {
        if (space.operand[k].role == Role::output && held[k].rows != 0)
          transfer_block(k, std::exchange(held[k], {}), buffers + start[k], task.operand[k].width);
      }
      for (int d = 0; d < space.rank && (index[d] += extent[d]) >= space.size[d]; ++d) index[d] = 0;
    }
  }

  IterSpace space_;
  std::vector<std::vector<i64>> column_offsets_;  // See `flatten_inner_dims`.
  i64 columns_, rows_, planes_ = 1;
  MemoryPolicy policy_;
  bool has_gaps_ = false, prefetches_tiles_ = false;
};

// Runs an iteration space in which every operand is one run of adjacent elements.
struct FlatRunner {
  Task task;
  i64 count;
  bool is_cached, non_temporal;
  char* data[kMaxOperands];

  FlatRunner(Kernel kernel, const void* functor, const IterSpace& space, i64 bytes, bool is_cached)
      : task(kernel, functor, space, true), count(space.size[0]), is_cached(is_cached) {
    // Non-temporal stores save reading the output's lines, which gains nothing if the output is
    // also an input.
    non_temporal = wants_non_temporal_stores(bytes) && space.operand[0].role == Role::output &&
                   task.may_recompute;
    for (int k = 0; k < space.count; ++k)
      data[k] = reinterpret_cast<char*>(space.operand[k].address);
  }

  static void run_blocks(std::int64_t begin, std::int64_t end, void* context) {
    const FlatRunner& flat = *static_cast<const FlatRunner*>(context);
    const i64 first = begin * kBlockElements,
              last = std::min<i64>(end * kBlockElements, flat.count);
    const bool prefetches = !flat.is_cached && last - first >= kPrefetchFrom;
    run_span(flat.task, flat.data, first, last, {prefetches, flat.non_temporal, true});
  }
};

}  // namespace TORCHOPS_ISA

template <class Set>
void run(IsaTag<Set>, Kernel kernel, const void* functor, const IterSpace& space, float cost,
         bool in_batch) {
  const i64 grain_size = std::max<i64>(kGrainSize / cost, kBlockElements),
            bytes = space.bytes_moved();
  const bool is_cached = !in_batch && fits_fast_cache(bytes);
  if (!space.is_flat())
    return BlockRunner(space, is_cached).run(kernel, functor, std::min(grain_size, kGrainSize));
  FlatRunner flat(kernel, functor, space, bytes, is_cached);
  const i64 blocks = ceil_div(flat.count, kBlockElements);
  if (flat.count <= grain_size) FlatRunner::run_blocks(0, blocks, &flat);
  else parallel_for(blocks, grain_size / kBlockElements, FlatRunner::run_blocks, &flat);
}

}  // namespace torchops::detail::cpu
