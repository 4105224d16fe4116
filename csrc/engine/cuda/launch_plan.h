// One launch of an elementwise kernel, and the arguments of the flat and strided walks. Host code
// that needs no GPU.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstring>

#include "../loop.h"
#include "box_geometry.h"
#include "staging.cuh"

namespace torchops::detail::cuda {

enum class Walk : u8 { flat, strided, tiled, boxed };

// Indices of one strided or tiled launch, after rows are padded to a pack.
constexpr i64 kMaxLaunchIndices = (1ll << 31) - (1 << 16);

// The most that a Nest takes of a kernel's 32 KiB of arguments.
constexpr int kMostNestBytes = 17 << 10;

// Dimensions that one launch walks; the host loops over any more.
inline int most_rank(int operands) {
  return std::min(kLaunchRank, int(kMostNestBytes - sizeof(Nest<1>)) / operands / 8 - 1);
}

// The size of Nest<operands, rank>.
inline int nest_bytes(int operands, int rank) {
  const int dims = round_up(offsetof(Nest<1>, dim) + rank * sizeof(Divider), 8ul);
  return dims + operands * (8 + 8 * rank);
}

struct Launch {
  Walk walk;
  int lanes;
  u32 blocks;
  u32 shared_bytes = 0;
  bool ragged = false;
  Flat<kMaxOperands> flat;
  Nest<kMaxOperands> nest;
  Tiling<kMaxOperands> tiling;
  Boxing<kMaxOperands> boxing;

  explicit Launch(int lanes) : lanes(lanes) {}  // the arrays are filled in as far as they are used

  // Writes the nest as a Nest<operands, rank>, where that rank is no less than its own.
  void write_nest(void* to, int operands, int rank) const {
    std::memcpy(to, &nest, nest_bytes(0, nest.rank));
    for (int k = 0; k < operands; ++k)
      std::memcpy(static_cast<char*>(to) + nest_bytes(k, rank), &nest.operand[k],
                  8 + 8 * nest.rank);
  }

  // The argument that follows the nest.
  const void* staging() const {
    return walk == Walk::boxed ? static_cast<const void*>(&boxing) : &tiling;
  }
};

// Single elements come first, until operand 0, of `size` bytes an element, starts a cache line.
template <int K>
u32 plan_flat(Flat<K>& flat, u64 count, int size, int lanes) {
  flat.head = std::min<u64>(count, -flat.address[0] % kLineBytes / size);
  flat.packs = (count - flat.head) / lanes;
  flat.tail = (count - flat.head) % lanes;
  return ceil_div<u64>(flat.packs + flat.head + flat.tail, kThreads);
}

// Whether an input has gaps between its elements along dimension 0, but is closest along that.
inline bool is_stepped(const Loop& loop, const Operand& x) {
  const auto is_closer = [&](i64 stride) { return stride != 0 && stride < x.stride[0]; };
  return x.role == Role::input && x.stride[0] > x.size &&
         std::none_of(x.stride, x.stride + loop.rank, is_closer);
}

inline i64 padded_row(const Loop& loop, int lanes) {
  return loop.rank == 1 ? loop.size[0] : std::max<i64>(loop.size[0], lanes);
}

inline bool fits_one_launch(const Loop& loop, int lanes, int rank) {
  return loop.rank <= rank &&
         loop.elements() / loop.size[0] * padded_row(loop, lanes) <= kMaxLaunchIndices;
}

template <int K, int Rank>
u32 plan_strided(Nest<K, Rank>& nest, const Loop& loop, int lanes) {
  nest.rank = loop.rank;
  nest.row = loop.size[0];
  nest.count = loop.elements() / loop.size[0] * padded_row(loop, lanes);
  for (int d = 0; d < loop.rank - 1; ++d) {
    nest.dim[d] = Divider::by(d == 0 ? padded_row(loop, lanes) : loop.size[d]);
  }
  for (int k = 0; k < std::min(loop.count, K); ++k) {
    nest.operand[k].address = loop.operand[k].address;
    for (int d = 0; d < std::min(loop.rank, Rank); ++d)
      nest.operand[k].stride[d] = loop.operand[k].stride[d];
  }
  return ceil_div<u32>(nest.count, lanes * kThreads);
}

}  // namespace torchops::detail::cuda
