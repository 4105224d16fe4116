// Walks a loop of any layout for a kernel that knows only adjacent elements: cuts it into blocks,
// shares them among threads, and passes scattered operands through small buffers.
#include <algorithm>
#include <cstring>
#include <memory>
#include <vector>

#include "../../numeric/dtype.h"
#include "packs.h"
#include "run.h"
#include "square.h"

namespace torchops::detail::cpu {
namespace {

struct Task {
  Kernel kernel;
  const void* functor;
  const Loop& loop;
  Traffic traffic;
};

// Bytes an element, as the kernel sees the operand.
int width(const Operand& x, Traffic traffic) {
  if (x.role == Role::position) return traffic.counts ? 1 : sizeof(u64);
  return x.role == Role::immediate ? 0 : x.size;
}

// Fewer elements than a pack go through padded copies. The padding repeats the first element, so
// the kernel meets no value that the caller did not give it.
void run_partial_pack(const Task& task, char* const* data, i64 first, i64 count) {
  if (count == 0) return;
  alignas(32) char padded[kMaxOperands][kLanes * sizeof(u64)];
  char* pointers[kMaxOperands];
  const Loop& loop = task.loop;
  for (int k = 0; k < loop.count; ++k) {
    const Operand& x = loop.operand[k];
    const int size = width(x, task.traffic);
    const bool is_value = size == 0 || (x.role == Role::position && task.traffic.counts);
    pointers[k] = is_value ? reinterpret_cast<char*>(reinterpret_cast<u64>(data[k]) + first * size)
                           : padded[k];
    if (is_value || x.role == Role::output) continue;
    with_size(size, [&](auto tag) {
      using T = typename decltype(tag)::type;
      const T* from = reinterpret_cast<const T*>(data[k]) + first;
      std::fill_n(reinterpret_cast<T*>(padded[k]), kLanes, from[0]);
      std::copy_n(from, count, reinterpret_cast<T*>(padded[k]));
    });
  }
  task.kernel(task.functor, pointers, 1, {false, false, task.traffic.counts});
  for (int k = 0; k < loop.count; ++k) {
    const Operand& x = loop.operand[k];
    if (x.role == Role::output) std::memcpy(data[k] + first * x.size, padded[k], count * x.size);
  }
}

// Runs elements [first, last) of operands that are all adjacent.
void run_span(const Task& task, char* const* data, i64 first, i64 last) {
  const Loop& loop = task.loop;
  Traffic traffic = task.traffic;
  if (traffic.streams) {
    const int size = loop.operand[0].size;
    const i64 to_boundary = (-reinterpret_cast<u64>(data[0] + first * size) & 31) / size;
    const i64 head = std::min(last - first, to_boundary);
    run_partial_pack(task, data, first, head);
    first += head;
  }
  char* pointers[kMaxOperands];
  for (int k = 0; k < loop.count; ++k) {
    const u64 address = reinterpret_cast<u64>(data[k]) + first * width(loop.operand[k], traffic);
    pointers[k] = reinterpret_cast<char*>(address);
    if (loop.operand[k].role == Role::output && address % 32 != 0) traffic.streams = false;
  }
  const i64 packs = (last - first) / kLanes;
  traffic.prefetches |= packs >= kPrefetchFrom;
  if (packs > 0) task.kernel(task.functor, pointers, packs, traffic);
  run_partial_pack(task, data, first + packs * kLanes, (last - first) % kLanes);
}

// A rectangle over dimensions 0 and 1 of one operand.
struct Block {
  u64 address;
  i64 columns, rows;

  bool operator==(const Block& other) const {
    return address == other.address && columns == other.columns && rows == other.rows;
  }
};

bool is_adjacent(const Operand& x) { return x.in_memory() && x.stride[0] == x.size; }

// Whether it moves along both dimensions, but skips elements between its runs of `columns`.
bool has_gaps(const Operand& x, i64 columns) {
  return is_adjacent(x) && x.stride[1] != 0 && x.stride[1] != columns * x.size;
}

// A call of the kernel for each run is quicker than packing the runs together.
bool goes_run_by_run(const Loop& loop, i64 columns) {
  return columns % kLanes == 0 && loop.size[0] % kLanes == 0 &&
         std::any_of(loop.operand, loop.operand + loop.count,
                     [&](const Operand& x) { return has_gaps(x, columns); });
}

// Lines ahead must mostly be wanted: so runs are long, or the gaps no longer than they.
bool worth_prefetching(const Loop& loop) {
  return loop.elements() >= 2 * kPrefetchFrom * kLanes &&
         std::all_of(loop.operand, loop.operand + loop.count, [&](const Operand& x) {
           const i64 run = loop.size[0] * x.size;
           return is_adjacent(x) && (run >= 2 * kLoadAhead || x.stride[1] <= 2 * run);
         });
}

// Copies between a block and its row-major buffer, in the direction that the role asks for.
template <bool Gather, class T>
void transfer(const Operand& x, const Block& block, T* __restrict buffer) {
  T* __restrict memory = reinterpret_cast<T*>(block.address);
  const i64 across = x.stride[0] / i64(sizeof(T)), down = x.stride[1] / i64(sizeof(T));
  const i64 columns = block.columns, rows = block.rows;
  const auto move = [&](i64 in_buffer, i64 in_memory) {
    if constexpr (Gather) buffer[in_buffer] = memory[in_memory];
    else memory[in_memory] = buffer[in_buffer];
  };
  const auto by_rows = [&](auto step) {
    for (i64 r = 0; r < rows; ++r) {
#pragma GCC unroll 4
      for (i64 c = 0; c < columns; ++c) move(r * columns + c, r * down + c * step);
    }
  };
  if (rows >= 8 && (columns < 8 || (down == 1 && across > 1))) {
    constexpr i64 side = 16 / sizeof(T);
    const bool by_squares = Gather && down == 1 && side > 2;
    const i64 square_rows = rows / side * side, square_columns = by_squares * columns / side * side;
    for (i64 c = 0; c < columns; ++c) {
      if (down == 1)
        prefetch<kBlock / kTileColumns * sizeof(T), 0>(
            reinterpret_cast<const void*>(block.address + (c + kColumnsAhead) * x.stride[0]));
      i64 r = 0;
      if (c < square_columns) {
        for (; c % side == 0 && r < square_rows; r += side)
          transpose(memory + r + c * across, x.stride[0], buffer + r * columns + c,
                    columns * sizeof(T));
        r = square_rows;
      }
#pragma GCC unroll 4
      for (; r < rows; ++r) move(r * columns + c, r * down + c * across);
    }
  } else if (across == 0) {
    by_rows(std::integral_constant<i64, 0>{});
  } else if (across == 1) {
    by_rows(std::integral_constant<i64, 1>{});
  } else if (across == 2) {
    by_rows(std::integral_constant<i64, 2>{});
  } else if (across == 3) {
    by_rows(std::integral_constant<i64, 3>{});
  } else {
    by_rows(across);
  }
}

template <bool Gather>
void transfer(const Operand& x, const Block& block, char* buffer) {
  with_size(x.size, [&](auto tag) {
    transfer<Gather>(x, block, reinterpret_cast<typename decltype(tag)::type*>(buffer));
  });
}

void count_positions(const Operand& x, const Block& block, u64* buffer) {
  const i64 step = x.stride[0], columns = block.columns;
  for (i64 r = 0; r < block.rows; ++r) {
    u64 position = block.address + r * x.stride[1];
    for (i64 c = 0; c < columns; ++c, position += step) *buffer++ = position;
  }
}

// Runs blocks [begin, end) of a loop with at least two dimensions.
void run_blocks(const Task& task, i64 columns, i64 rows, i64 begin, i64 end) {
  const Loop& loop = task.loop;
  constexpr i64 kBufferBytes = kBlock * sizeof(u64) + 64;  // a line apart, to spread cache sets
  const std::unique_ptr<char[]> storage(new char[loop.count * kBufferBytes + 64]);
  char* const buffers = storage.get() + (-reinterpret_cast<u64>(storage.get()) & 63);
  std::vector<Block> held(loop.count, Block{0, 0, 0});
  const bool by_runs = goes_run_by_run(loop, columns);
  char* data[kMaxOperands];
  i64 down[kMaxOperands], extent[kMaxRank], index[kMaxRank];
  for (i64 d = 0, rest = begin; d < loop.rank; ++d) {
    extent[d] = d == 0 ? columns : d == 1 ? rows : 1;
    const i64 blocks = ceil_div(loop.size[d], extent[d]);
    index[d] = rest % blocks * extent[d];
    rest /= blocks;
  }
  for (i64 at = begin; at < end; ++at) {
    Block block{0, std::min(columns, loop.size[0] - index[0]),
                std::min(rows, loop.size[1] - index[1])};
    for (int k = 0; k < loop.count; ++k) {
      const Operand& x = loop.operand[k];
      block.address = x.address;
      for (int d = 0; d < loop.rank; ++d) block.address += index[d] * x.stride[d];
      const bool is_one_run = block.rows == 1 || x.stride[1] == block.columns * x.size;
      const bool direct = x.role == Role::immediate || (is_adjacent(x) && (by_runs || is_one_run));
      down[k] = direct ? x.stride[1] : block.columns * width(x, task.traffic);
      data[k] = direct ? reinterpret_cast<char*>(block.address) : buffers + k * kBufferBytes;
      if (direct || held[k] == block) continue;  // a broadcast operand is often there already
      held[k] = block;
      if (x.role == Role::position) count_positions(x, block, reinterpret_cast<u64*>(data[k]));
      else if (x.role == Role::input) transfer<true>(x, block, data[k]);
    }
    if (!by_runs) run_span(task, data, 0, block.columns * block.rows);
    for (i64 r = 0; by_runs && r < block.rows; ++r) {
      task.kernel(task.functor, data, block.columns / kLanes, task.traffic);
      for (int k = 0; k < loop.count; ++k)
        data[k] = reinterpret_cast<char*>(reinterpret_cast<u64>(data[k]) + down[k]);
    }
    for (int k = 0; k < loop.count; ++k) {
      if (loop.operand[k].role == Role::output && held[k].rows != 0)
        transfer<false>(loop.operand[k], std::exchange(held[k], {}), buffers + k * kBufferBytes);
    }
    for (int d = 0; d < loop.rank && (index[d] += extent[d]) >= loop.size[d]; ++d) index[d] = 0;
  }
}

bool worth_streaming(const Loop& loop) {
  i64 bytes = 0;
  for (int k = 0; k < loop.count; ++k) {
    const Operand& x = loop.operand[k];
    if (x.in_memory()) bytes += x.size * loop.size[0];
    // An output that is also an input has been read anyway.
    if (x.role == Role::input && x.address == loop.operand[0].address) return false;
  }
  return loop.operand[0].role == Role::output && bytes > kStreamAbove;
}

}  // namespace

void run(Kernel kernel, const void* functor, const Loop& given, int cost) {
  const i64 grain = std::max(kGrain / cost, kBlock);
  if (given.is_flat()) {
    const Task task{kernel, functor, given, {false, worth_streaming(given), true}};
    char* data[kMaxOperands];
    for (int k = 0; k < given.count; ++k)
      data[k] = reinterpret_cast<char*>(given.operand[k].address);
    const i64 count = given.size[0];
    if (count <= grain) return run_span(task, data, 0, count);
    return parallel_for(ceil_div(count, kBlock), grain / kBlock, [&](i64 begin, i64 end) {
      run_span(task, data, begin * kBlock, std::min(end * kBlock, count));
    });
  }

  Loop loop(given);
  while (loop.rank < 2) loop.add_dim(1);
  const int transposed = loop.transposed_dim();
  if (transposed) loop.swap_dims(1, transposed);
  const i64 for_few_rows = kBlock / loop.size[1] / kLanes * kLanes;
  const i64 columns =
      std::min(loop.size[0], transposed ? std::max(kTileColumns, for_few_rows) : kBlock);
  const i64 rows = columns >= 512 && !transposed ? 1 : std::min(loop.size[1], kBlock / columns);
  const i64 blocks = ceil_div(loop.size[0], columns) * ceil_div(loop.size[1], rows) *
                     (loop.elements() / loop.size[0] / loop.size[1]);
  const Task task{kernel, functor, loop, {worth_prefetching(loop)}};
  parallel_for(blocks, ceil_div(grain, columns * rows),
               [&](i64 begin, i64 end) { run_blocks(task, columns, rows, begin, end); });
}

}  // namespace torchops::detail::cpu
