// One launch of an elementwise kernel, and the arguments of the flat and strided kernels. Host code
// that needs no GPU.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstring>

#include "../iter_space.h"
#include "box_params.h"
#include "staging.cuh"

namespace torchops::detail::cuda {

enum class Strategy : u8 { flat, strided, tiled, boxed };

// Indices of one strided or tiled launch, after rows are padded to a pack.
constexpr i64 kMaxLaunchIndices = (1ll << 31) - (1 << 16);

// The most that a StridedParams takes of a kernel's 32 KiB of arguments.
constexpr int kMaxStridedParamsBytes = 17 << 10;

// Dimensions that one launch covers; the host loops over any more.
inline int max_launch_rank(int operands) {
  return std::min(kMaxLaunchRank,
                  int(kMaxStridedParamsBytes - sizeof(StridedParams<1>)) / operands / 8 - 1);
}

// The size of StridedParams<operands, rank>.
inline int strided_params_bytes(int operands, int rank) {
  const int dims = round_up(offsetof(StridedParams<1>, dim) + rank * sizeof(Divider), 8ul);
  return dims + operands * (8 + 8 * rank);
}

struct ElementwiseLaunch {
  Strategy strategy;
  int pack_size;
  u32 blocks;
  u32 shared_bytes = 0;
  bool partial_packs = false;
  FlatParams<kMaxOperands> flat;
  StridedParams<kMaxOperands> strided;
  TileParams<kMaxOperands> tile_params;
  BoxParams<kMaxOperands> box_params;

  explicit ElementwiseLaunch(int pack_size)
      : pack_size(pack_size) {}  // the arrays are filled in as far as they are used

  // Writes the StridedParams as a StridedParams<operands, rank>, where that rank is no less than
  // its own.
  void write_strided_params(void* to, int operands, int rank) const {
    std::memcpy(to, &strided, strided_params_bytes(0, strided.rank));
    for (int k = 0; k < operands; ++k)
      std::memcpy(static_cast<char*>(to) + strided_params_bytes(k, rank), &strided.operand[k],
                  8 + 8 * strided.rank);
  }

  // The argument that follows the StridedParams.
  const void* staging() const {
    return strategy == Strategy::boxed ? static_cast<const void*>(&box_params) : &tile_params;
  }
};

// Single elements come first, until operand 0, of `size` bytes an element, starts a cache line.
template <int K>
u32 plan_flat(FlatParams<K>& flat, u64 count, int size, int pack_size) {
  flat.head = std::min<u64>(count, -flat.address[0] % kLineBytes / size);
  flat.packs = (count - flat.head) / pack_size;
  flat.tail = (count - flat.head) % pack_size;
  return ceil_div<u64>(flat.packs + flat.head + flat.tail, kThreads);
}

// Whether an input has gaps between its elements along dimension 0, but is closest along that.
inline bool is_stepped(const IterSpace& space, const Operand& x) {
  const auto is_closer = [&](i64 stride) { return stride != 0 && stride < x.stride[0]; };
  return x.role == Role::input && x.stride[0] > x.size &&
         std::none_of(x.stride, x.stride + space.rank, is_closer);
}

inline i64 padded_row(const IterSpace& space, int pack_size) {
  return space.rank == 1 ? space.size[0] : std::max<i64>(space.size[0], pack_size);
}

inline bool fits_one_launch(const IterSpace& space, int pack_size, int rank) {
  return space.rank <= rank &&
         space.elements() / space.size[0] * padded_row(space, pack_size) <= kMaxLaunchIndices;
}

template <int K, int Rank>
u32 plan_strided(StridedParams<K, Rank>& strided, const IterSpace& space, int pack_size) {
  strided.rank = space.rank;
  strided.row = space.size[0];
  strided.count = space.elements() / space.size[0] * padded_row(space, pack_size);
  for (int d = 0; d < space.rank - 1; ++d) {
    strided.dim[d] = Divider::by(d == 0 ? padded_row(space, pack_size) : space.size[d]);
  }
  for (int k = 0; k < std::min(space.count, K); ++k) {
    strided.operand[k].address = space.operand[k].address;
    for (int d = 0; d < std::min(space.rank, Rank); ++d)
      strided.operand[k].stride[d] = space.operand[k].stride[d];
  }
  return ceil_div<u32>(strided.count, pack_size * kThreads);
}

}  // namespace torchops::detail::cuda
