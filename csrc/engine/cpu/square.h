// Copies a transposed matrix into rows, by squares of 16 bytes a side that turn in registers.
#pragma once

#include <cstring>
#include <utility>

#include "../../numeric/dtype.h"
#include "packs.h"

namespace torchops::detail::cpu {

template <class T, class Line, size_t... E>
Line zip(Line a, Line b, bool upper, std::index_sequence<E...>) {
  constexpr size_t half = sizeof...(E) / 2;
  if (upper) return Line{(E % 2 ? b : a)[half + E / 2]...};
  return Line{(E % 2 ? b : a)[E / 2]...};
}

// `step` and `pitch` are the bytes between lines. Each round interleaves the upper half with the
// lower.
template <class T>
void transpose(const T* from, i64 step, T* to, i64 pitch) {
  constexpr int side = 16 / sizeof(T);
  typedef T Line __attribute__((vector_size(16)));
  Line lines[side], next[side];
  for (int i = 0; i < side; ++i)
    std::memcpy(&lines[i], reinterpret_cast<const char*>(from) + i * step, 16);
#pragma GCC unroll 4
  for (int done = 1; done < side; done *= 2) {
#pragma GCC unroll 16
    for (int i = 0; i < side; ++i)
      next[i] =
          zip<T>(lines[i / 2], lines[i / 2 + side / 2], i % 2, std::make_index_sequence<side>());
    std::memcpy(lines, next, sizeof(lines));
  }
  for (int i = 0; i < side; ++i)
    std::memcpy(reinterpret_cast<char*>(to) + i * pitch, &lines[i], 16);
}

// The source's columns are adjacent, and `step` bytes apart. It asks for `Rows` elements of the
// column that is `Ahead` on.
template <int Rows, int Ahead, class T>
void gather_rows(u64 from, i64 step, T* to, i64 pitch, i64 rows, i64 columns) {
  constexpr int side = 16 / sizeof(T);
  const auto source = [&](i64 r, i64 c) { return reinterpret_cast<const T*>(from + c * step) + r; };
  const auto target = [&](i64 r, i64 c) {
    return reinterpret_cast<T*>(reinterpret_cast<char*>(to) + r * pitch) + c;
  };
  const i64 whole_rows = rows / side * side, whole_columns = columns / side * side;
  for (i64 c = 0; c < whole_columns; c += side) {
    for (int e = 0; e < side; ++e) prefetch<Rows * sizeof(T), 0>(source(0, c + e + Ahead));
    for (i64 r = 0; r < whole_rows; r += side) transpose(source(r, c), step, target(r, c), pitch);
  }
  for (i64 c = 0; c < columns; ++c) {
    for (i64 r = c < whole_columns ? whole_rows : 0; r < rows; ++r) *target(r, c) = *source(r, c);
  }
}

}  // namespace torchops::detail::cpu
