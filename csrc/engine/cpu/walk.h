// Walks a loop of any layout for a kernel that knows only adjacent elements: cuts it into blocks,
// shares them among threads, and passes scattered operands through small buffers. It is compiled
// once for each instruction set.
#pragma once

#include <algorithm>
#include <memory>
#include <vector>

#include "span.h"
#include "transfer.h"

namespace torchops::detail::cpu {
inline namespace TORCHOPS_ISA {

class Blocks {
 public:
  Blocks(const Loop& given, bool is_cached) : loop_(given) {
    while (loop_.rank < 2) loop_.add_dim(1);
    int transposed = loop_.transposed_dim();
    if (loop_.rank > 2 && is_small_plane(transposed ? transposed : 1)) {
      fold();
      transposed = 0;
    }
    if (transposed) {
      loop_.swap_dims(1, transposed);
      shape_tile();
    } else {
      columns_ = std::min(loop_.size[0], kBlock);
      rows_ = columns_ >= 512 ? 1 : std::min(loop_.size[1], kBlock / columns_);
    }
    traffic_ = {false, false, has_runs_of_positions()};
    // A call of the kernel for each run is quicker than packing the runs together.
    for (int k = 0; k < loop_.count; ++k) {
      const Operand& x = loop_.operand[k];
      has_gaps_ |= is_adjacent(k) && x.stride[1] != 0 && x.stride[1] != columns_ * x.size;
    }
    if (can_stack_planes()) planes_ = std::min(loop_.size[2], kBlock / (columns_ * rows_));
    if (is_cached || loop_.elements() < 2 * kPrefetchFrom) return;
    asks_for_tiles_ = transposed && has_gaps_;
    traffic_.prefetches = !asks_for_tiles_ && has_few_gaps();
  }

  void run(Kernel kernel, const void* functor, i64 grain) const {
    i64 blocks = 1;
    for (int d = 0; d < loop_.rank; ++d) blocks *= ceil_div(loop_.size[d], extent_of(d));
    const Task task(kernel, functor, loop_, traffic_.counts);
    parallel_for(blocks, ceil_div(grain, columns_ * rows_ * planes_),
                 [&](i64 begin, i64 end) { run_blocks(task, begin, end); });
  }

 private:
  // Makes one dimension of the first few, and lists the elements of each operand that is uneven
  // along it. An outer dimension gives the rows, so there must be one left.
  void fold() {
    int dims = 1;
    i64 length = loop_.size[0];
    while (dims < loop_.rank - 1 && length * loop_.size[dims] <= kBlock)
      length *= loop_.size[dims++];
    if (dims == 1) return;
    lists_.resize(loop_.count);
    for (int k = 0; k < loop_.count; ++k) {
      const i64* stride = loop_.operand[k].stride;
      bool is_even = true;
      for (int d = 1; d < dims; ++d) is_even &= stride[d] == stride[d - 1] * loop_.size[d - 1];
      if (is_even) continue;
      std::vector<i64>& list = lists_[k];
      list.resize(length);
      for (i64 d = 0, done = 1; d < dims; done *= loop_.size[d++]) {
        for (i64 at = done; at < done * loop_.size[d]; ++at) list[at] = list[at - done] + stride[d];
      }
    }
    loop_.size[0] = length;
    for (int d = dims; d < loop_.rank; ++d) loop_.swap_dims(d - dims + 1, d);
    loop_.rank -= dims - 1;
  }

  // The size of the widest operand that is adjacent along `d`, rather than along dimension 0.
  int transposed_size(int d) const {
    int size = 1;
    for (int k = 0; k < loop_.count; ++k) {
      const Operand& x = loop_.operand[k];
      if (x.in_memory() && x.stride[0] > x.size && x.stride[d] == x.size)
        size = std::max(size, x.size);
    }
    return size;
  }

  // Whether dimensions 0 and `d` are too short to pay for a block, or for square.h's registers.
  bool is_small_plane(int d) const {
    const i64 elements = loop_.size[0] * loop_.size[d],
              side = std::min(loop_.size[0], loop_.size[d]);
    const bool is_thin = loop_.transposed_dim() && side > 4 && side * transposed_size(d) < 16;
    return elements < (is_thin ? kBlock : kSmallPlane);
  }

  void shape_tile() {
    const int size = transposed_size(1);
    const i64 elements = kTileElements;
    rows_ = std::min(loop_.size[1], kTileColumnBytes / size);
    if (loop_.size[1] <= 2 * rows_ && loop_.size[1] * kLanes <= elements) rows_ = loop_.size[1];
    columns_ = std::min(loop_.size[0], std::max<i64>(elements / rows_ / kLanes, 1) * kLanes);
    if (columns_ == loop_.size[0])
      rows_ = std::min(loop_.size[1], std::max(rows_, elements / columns_ / kLanes * kLanes));
  }

  // Small planes share a block, if the operands that need no buffer run on from one to the next.
  bool can_stack_planes() const {
    const i64 plane = loop_.size[0] * loop_.size[1];
    if (loop_.rank < 3 || plane > kBlock || plane != columns_ * rows_) return false;
    for (int k = 0; k < loop_.count; ++k) {
      const Operand& x = loop_.operand[k];
      if (is_adjacent(k) && (x.stride[1] != columns_ * x.size || x.stride[2] != plane * x.size))
        return false;
    }
    return true;
  }

  i64 extent_of(int d) const { return d == 0 ? columns_ : d == 1 ? rows_ : d == 2 ? planes_ : 1; }

  // Fills the buffer of an input or of positions, or empties that of an output.
  void exchange(int k, Block block, char* buffer, int width) const {
    const Operand& x = loop_.operand[k];
    for (i64 plane = 0; plane < block.planes; ++plane) {
      if (plane) block.address += x.stride[2], buffer += block.rows * block.pitch * width;
      if (x.role == Role::input) transfer<true>(x, list_of(k), block, buffer);
      else if (x.role == Role::output) transfer<false>(x, list_of(k), block, buffer);
      else count_positions(x, list_of(k), block, reinterpret_cast<u64*>(buffer));
    }
  }

  const i64* list_of(int k) const {
    return lists_.empty() || lists_[k].empty() ? nullptr : lists_[k].data();
  }

  bool is_adjacent(int k) const {
    const Operand& x = loop_.operand[k];
    return x.role != Role::immediate && x.stride[0] == x.size && !list_of(k) &&
           (x.in_memory() || traffic_.counts);
  }

  // Lines ahead must mostly be wanted: so runs are long, or the gaps no longer than they.
  bool has_few_gaps() const {
    for (int k = 0; k < loop_.count; ++k) {
      const Operand& x = loop_.operand[k];
      const i64 run = loop_.size[0] * x.size;
      if (is_adjacent(k) && run < 2 * kLoadAhead && x.stride[1] > 2 * run) return false;
    }
    return true;
  }

  // Whether the positions in a block simply count up.
  bool has_runs_of_positions() const {
    for (int k = 0; k < loop_.count; ++k) {
      const Operand& x = loop_.operand[k];
      const bool is_run = x.stride[0] == 1 && !list_of(k) &&
                          (rows_ == 1 || (x.stride[1] == columns_ && columns_ == loop_.size[0]));
      if (x.role == Role::position && !is_run) return false;
    }
    return true;
  }

  // For one row of a tile, whose columns begin at `left`: the same row of the next tile.
  void ask_for_next_tile(char* const* data, i64 left) const {
    const bool is_last = left + columns_ >= loop_.size[0];
    for (int k = 0; k < loop_.count; ++k) {
      const Operand& x = loop_.operand[k];
      const i64 on = is_last ? rows_ * x.stride[1] - left * x.size : columns_ * x.size;
      if (x.in_memory() && is_adjacent(k))
        ask_for<true>(reinterpret_cast<u64>(data[k]) + on, columns_ * x.size);
    }
  }

  void run_blocks(const Task& task, i64 begin, i64 end) const {
    const Loop& loop = loop_;
    // Buffers, and rows that the kernel takes one by one, are a line apart, to spread the cache's
    // sets.
    i64 start[kMaxOperands + 1];
    start[0] = 0;
    for (int k = 0; k < loop.count; ++k)
      start[k + 1] = start[k] +
                     round_up<i64>(columns_ * rows_ * planes_ * task.operand[k].width, 64) +
                     64 * (has_gaps_ ? rows_ : 1);
    const std::unique_ptr<char[]> storage(new char[start[loop.count] + 64]);
    char* const buffers = storage.get() + (-reinterpret_cast<u64>(storage.get()) & 63);
    std::vector<Block> held(loop.count, Block{});
    char* data[kMaxOperands];
    i64 down[kMaxOperands], extent[kMaxRank], index[kMaxRank];
    for (i64 d = 0, rest = begin; d < loop.rank; ++d) {
      extent[d] = extent_of(d);
      const i64 blocks = ceil_div(loop.size[d], extent[d]);
      index[d] = rest % blocks * extent[d];
      rest /= blocks;
    }
    for (i64 at = begin; at < end; ++at) {
      Block block{0, std::min(columns_, loop.size[0] - index[0]),
                  std::min(rows_, loop.size[1] - index[1]),
                  planes_ > 1 ? std::min(planes_, loop.size[2] - index[2]) : 1, 0};
      const i64 repeated = -block.columns & (kLanes - 1);
      const bool by_runs = has_gaps_ && block.columns >= kLanes &&
                           repeated <= (task.may_repeat ? block.columns / kRepeatOneIn : 0);
      for (int k = 0; k < loop.count; ++k) {
        const Operand& x = loop.operand[k];
        block.address = x.address;
        for (int d = 0; d < loop.rank; ++d) block.address += index[d] * x.stride[d];
        const bool is_one_run = block.rows == 1 || x.stride[1] == block.columns * x.size;
        const bool direct =
            x.role == Role::immediate || (is_adjacent(k) && (by_runs || is_one_run));
        const int width = task.operand[k].width;
        block.pitch = block.columns + (by_runs && !direct ? 64 / width : 0);
        down[k] = direct ? x.stride[1] : block.pitch * width;
        data[k] = direct ? reinterpret_cast<char*>(block.address) : buffers + start[k];
        if (direct || held[k] == block) continue;  // a broadcast operand is often there already
        held[k] = block;
        if (x.role != Role::output) exchange(k, block, data[k], width);
      }
      if (!by_runs) run_span(task, data, 0, block.columns * block.rows * block.planes, traffic_);
      for (i64 r = 0; by_runs && r < block.rows; ++r) {
        if (asks_for_tiles_) ask_for_next_tile(data, index[0]);
        task.kernel(task.functor, data, block.columns / kLanes, traffic_);
        if (repeated) run_last_pack(task, data, block.columns);
        for (int k = 0; k < loop.count; ++k)
          data[k] = reinterpret_cast<char*>(reinterpret_cast<u64>(data[k]) + down[k]);
      }
      for (int k = 0; k < loop.count; ++k) {
        if (loop.operand[k].role == Role::output && held[k].rows != 0)
          exchange(k, std::exchange(held[k], {}), buffers + start[k], task.operand[k].width);
      }
      for (int d = 0; d < loop.rank && (index[d] += extent[d]) >= loop.size[d]; ++d) index[d] = 0;
    }
  }

  Loop loop_;
  std::vector<std::vector<i64>> lists_;
  i64 columns_, rows_, planes_ = 1;
  Traffic traffic_;
  bool has_gaps_ = false, asks_for_tiles_ = false;
};

// A loop whose operands are each one run.
struct Flat {
  Task task;
  i64 count;
  bool is_cached, streams;
  char* data[kMaxOperands];

  Flat(Kernel kernel, const void* functor, const Loop& loop, i64 bytes, bool is_cached)
      : task(kernel, functor, loop, true), count(loop.size[0]), is_cached(is_cached) {
    // An output that is also an input has been read anyway.
    streams = outgrows_cache(bytes) && loop.operand[0].role == Role::output && task.may_repeat;
    for (int k = 0; k < loop.count; ++k) data[k] = reinterpret_cast<char*>(loop.operand[k].address);
  }

  static void run_blocks(std::int64_t begin, std::int64_t end, void* context) {
    const Flat& flat = *static_cast<const Flat*>(context);
    const i64 first = begin * kBlock, last = std::min<i64>(end * kBlock, flat.count);
    const bool prefetches = !flat.is_cached && last - first >= kPrefetchFrom;
    run_span(flat.task, flat.data, first, last, {prefetches, flat.streams, true});
  }
};

}  // namespace TORCHOPS_ISA

template <class Set>
void run(On<Set>, Kernel kernel, const void* functor, const Loop& loop, float cost, bool in_batch) {
  const i64 grain = std::max<i64>(kGrain / cost, kBlock), bytes = loop.bytes_moved();
  const bool is_cached = !in_batch && fits_quick_cache(bytes);
  if (!loop.is_flat()) return Blocks(loop, is_cached).run(kernel, functor, std::min(grain, kGrain));
  Flat flat(kernel, functor, loop, bytes, is_cached);
  const i64 blocks = ceil_div(flat.count, kBlock);
  if (flat.count <= grain) Flat::run_blocks(0, blocks, &flat);
  else parallel_for(blocks, grain / kBlock, Flat::run_blocks, &flat);
}

}  // namespace torchops::detail::cpu
