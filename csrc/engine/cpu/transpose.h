// Transposes a matrix through SIMD registers. This file is compiled once for each instruction set.
#pragma once

#include <cstring>
#include <utility>

#include "packs.h"
#include "run.h"

namespace torchops::detail::cpu {
inline namespace TORCHOPS_ISA {

// Interleaves the lower or upper halves of each 16 bytes of `a` and `b`, as x86's punpckl and
// punpckh do.
template <bool Upper, class Line, size_t... E>
TORCHOPS_HOST Line zip(Line a, Line b, std::index_sequence<E...>) {
  constexpr size_t side = 16 / sizeof(a[0]);
  return Line{(E % 2 ? b : a)[E / side * side + Upper * side / 2 + E % side / 2]...};
}

// Transposes `Bytes` / 16 neighbouring squares of 16 bytes a side, in log2(side) rounds of `zip`.
// Each source line is loaded once, a whole register wide, so it does no harm if their cache lines
// evict each other.
template <class T, int Bytes>
TORCHOPS_HOST void transpose_squares(const char* from, i64 step, char* to, i64 pitch) {
  constexpr int side = 16 / sizeof(T);
  constexpr std::make_index_sequence<Bytes / sizeof(T)> lanes;
  Vec<T, Bytes> lines[side], next[side];
#pragma GCC unroll 16
  for (int i = 0; i < side; ++i) lines[i] = TORCHOPS_VEC_AT(T, Bytes, from + i * step);
#pragma GCC unroll 4
  for (int done = 1; done < side; done *= 2) {
#pragma GCC unroll 8
    for (int i = 0; i < side / 2; ++i) {
      next[2 * i] = zip<false>(lines[i], lines[i + side / 2], lanes);
      next[2 * i + 1] = zip<true>(lines[i], lines[i + side / 2], lanes);
    }
#pragma GCC unroll 16
    for (int i = 0; i < side; ++i) lines[i] = next[i];
  }
#pragma GCC unroll 16
  for (int i = 0; i < side; ++i) {
#pragma GCC unroll 4
    for (int square = 0; square < Bytes / 16; ++square) {
      Vec<T, 16> part;
      std::memcpy(&part, reinterpret_cast<const char*>(&lines[i]) + 16 * square, 16);
      TORCHOPS_VEC_AT(T, 16, to + (square * side + i) * pitch) = part;
    }
  }
}

// Deinterleaves or interleaves `Ways` long lines, such as the channels of an image. Returns false,
// having done nothing, for any other shape.
template <class T, int Ways>
bool transpose_ways(const Transposition& t) {
  const T* __restrict from = reinterpret_cast<const T*>(t.from);
  T* __restrict to = reinterpret_cast<T*>(t.to);
  const i64 step = t.step / i64(sizeof(T)), pitch = t.pitch / i64(sizeof(T));
  if (const i64 columns = t.columns; t.rows == Ways && step == Ways) {
#pragma GCC ivdep
    for (i64 c = 0; c < columns; ++c) {
      for (int r = 0; r < Ways; ++r) to[r * pitch + c] = from[c * Ways + r];
    }
  } else if (const i64 rows = t.rows; t.columns == Ways && pitch == Ways) {
#pragma GCC ivdep
    for (i64 r = 0; r < rows; ++r) {
      for (int c = 0; c < Ways; ++c) to[r * Ways + c] = from[c * step + r];
    }
  } else {
    return false;
  }
  return true;
}

// Transposes by squares, of which the last in each direction overlap their neighbours. A matrix
// that is too small tries narrower registers, and at last goes element by element.
template <class T, int Bytes = Isa::bytes>
void transpose_elements(const Transposition t) {
  constexpr i64 size = sizeof(T), side = 16 / size, height = Bytes / size;
  if (t.rows >= height && t.columns >= side) {
    for (i64 next = 0; next < t.columns; next += side) {
      const i64 c = min_of(next, t.columns - side);
      const char* from = t.from + c * t.step;
      for (int e = 0; e < side; ++e)
        prefetch_range(u64(from) + (e + kPrefetchColumns) * t.step, t.rows * size);
      for (i64 below = 0; below < t.rows; below += height) {
        const i64 r = min_of(below, t.rows - height);
        transpose_squares<T, Bytes>(from + r * size, t.step, t.to + r * t.pitch + c * size,
                                    t.pitch);
      }
    }
  } else if constexpr (Bytes > 16) {
    transpose_elements<T, Bytes / 2>(t);
  } else {
    const bool is_tall = t.rows > t.columns;
    const i64 outer = is_tall ? t.columns : t.rows, inner = is_tall ? t.rows : t.columns;
    const i64 from_step[] = {size, t.step}, to_step[] = {t.pitch, size};
    for (i64 line = 0; line < outer; ++line) {
      const char* from = t.from + line * from_step[is_tall];
      char* to = t.to + line * to_step[is_tall];
#pragma GCC unroll 4
      for (i64 e = 0; e < inner; ++e)
        std::memcpy(to + e * to_step[!is_tall], from + e * from_step[!is_tall], size);
    }
  }
}

}  // namespace TORCHOPS_ISA

template <class Set>
void transpose(IsaTag<Set>, const Transposition& t) {
  with_size(t.size, [&](auto tag) {
    using T = typename decltype(tag)::type;
    if (!(transpose_ways<T, 2>(t) || transpose_ways<T, 3>(t) || transpose_ways<T, 4>(t)))
      transpose_elements<T>(t);
  });
}

}  // namespace torchops::detail::cpu
