// Transposes a square of 16 bytes a side, in registers.
#pragma once

#include <cstring>
#include <utility>

#include "../../numeric/dtype.h"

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

}  // namespace torchops::detail::cpu
