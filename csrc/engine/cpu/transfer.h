// Gathers a block of an operand into a row-major buffer, or scatters it back.
#pragma once

#include <type_traits>

#include "copy.h"
#include "transpose.h"

namespace torchops::detail::cpu {
inline namespace TORCHOPS_ISA {

// A block is a rectangle over dimensions 0 and 1 of one operand, or a stack of such rectangles
// along dimension 2.
struct Block {
  u64 address;
  i64 columns, rows, planes;
  i64 pitch;  // The buffer's rows are this many elements apart.

  bool operator==(const Block& other) const {
    return address == other.address && columns == other.columns && rows == other.rows &&
           planes == other.planes;
  }
};

// Copies one plane of a block to the buffer if `Gather`, and otherwise from it. If `listed` is not
// null, it has each column's byte offset from the first, and replaces the stride of dimension 0.
template <bool Gather, class T>
void transfer(const Operand& x, const i64* __restrict listed, const Block& block,
              T* __restrict buffer) {
  T* __restrict memory = reinterpret_cast<T*>(block.address);
  constexpr i64 size = sizeof(T);
  const i64 across = x.stride[0] / size, down = x.stride[1] / size;
  const i64 columns = block.columns, rows = block.rows, pitch = block.pitch;
  const auto move = [&](i64 of_buffer, i64 of_memory) {
    if constexpr (Gather) buffer[of_buffer] = memory[of_memory];
    else memory[of_memory] = buffer[of_buffer];
  };
  const auto by_rows = [&](auto step) {
    for (i64 r = 0; r < rows; ++r) {
#pragma GCC unroll 4
      for (i64 c = 0; c < columns; ++c) move(r * pitch + c, r * down + c * step);
    }
  };
  char *in_memory = reinterpret_cast<char*>(memory), *in_buffer = reinterpret_cast<char*>(buffer);
  if (listed) {
    for (i64 r = 0; r < rows; ++r, buffer += pitch) {
      const u64 row = block.address + r * x.stride[1];
      if (x.stride[1] <= 2 * size * columns) prefetch_range(row + kLoadPrefetchBytes, x.stride[1]);
#pragma GCC unroll 4
      for (i64 c = 0; c < columns; ++c) {
        T& element = *reinterpret_cast<T*>(row + listed[c]);
        if constexpr (Gather) buffer[c] = element;
        else element = buffer[c];
      }
    }
  } else if (down == 1 && across > 1 && rows > 1) {
    transpose(IsaTag<Isa>{}, Gather ? Transposition{in_memory, x.stride[0], in_buffer, pitch * size,
                                                    rows, columns, size}
                                    : Transposition{in_buffer, pitch * size, in_memory, x.stride[0],
                                                    columns, rows, size});
  } else if (across == 1 && columns > 1) {
    if (Gather) copy_runs(in_buffer, pitch * size, in_memory, x.stride[1], columns * size, rows);
    else copy_runs(in_memory, x.stride[1], in_buffer, pitch * size, columns * size, rows);
  } else if (rows >= 8 && columns < 8) {
    for (i64 c = 0; c < columns; ++c) {
#pragma GCC unroll 4
      for (i64 r = 0; r < rows; ++r) move(r * pitch + c, r * down + c * across);
    }
  } else if (across == 0 && Gather) {
    for (i64 r = 0; r < rows; ++r, buffer += pitch) {
      const T value = memory[r * down];
      for (i64 c = 0; c < columns; ++c) buffer[c] = value;
    }
  } else if (across == 2 && Gather) {
    // The compiler can vectorise a stride that is a compile-time constant.
    by_rows(std::integral_constant<i64, 2>{});
  } else if (across == 3 && Gather) {
    by_rows(std::integral_constant<i64, 3>{});
  } else {
    by_rows(across);
  }
}

template <bool Gather>
void transfer(const Operand& x, const i64* listed, const Block& block, char* buffer) {
  with_size(x.size, [&](auto tag) {
    transfer<Gather>(x, listed, block, reinterpret_cast<typename decltype(tag)::type*>(buffer));
  });
}

// Fills the buffer with the positions of a block's elements. For positions, an address is the
// value.
inline void count_positions(const Operand& x, const i64* listed, const Block& block, u64* buffer) {
  const i64 step = x.stride[0], columns = block.columns;
  for (i64 r = 0; r < block.rows; ++r, buffer += block.pitch) {
    const u64 first = block.address + r * x.stride[1];
    for (i64 c = 0; c < columns; ++c) buffer[c] = first + (listed ? listed[c] : c * step);
  }
}

}  // namespace TORCHOPS_ISA
}  // namespace torchops::detail::cpu
