// Describes one launch of an elementwise kernel, and fills in the parameters of the flat and
// strided kernels. elementwise_plan.h, tile_plan.h and box_plan.h build on it. This is host code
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

// A strided or tiled launch has at most this many indices, after rows are padded to a pack.
constexpr i64 kMaxLaunchIndices = (1ll << 31) - (1 << 16);

// A StridedParams may take this much of a kernel's 32 KiB of parameters.
constexpr int kMaxStridedParamsBytes = 17 << 10;

// Returns how many dimensions one launch can cover. The planner splits a space that has more.
inline int max_launch_rank(int operands) {
  return std::min(kMaxLaunchRank,
                  int(kMaxStridedParamsBytes - sizeof(StridedParams<1>)) / operands / 8 - 1);
}

// Returns sizeof(StridedParams<operands, rank>), for template arguments known only at run time.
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

  // The parameters' arrays are large, and so are filled in only as far as they are used.
  explicit ElementwiseLaunch(int pack_size) : pack_size(pack_size) {}

  // Writes `strided` in the layout of a StridedParams<operands, rank>. `rank` must be at least
  // `strided.rank`.
  void write_strided_params(void* to, int operands, int rank) const {
    std::memcpy(to, &strided, strided_params_bytes(0, strided.rank));
    for (int k = 0; k < operands; ++k)
      std::memcpy(static_cast<char*>(to) + strided_params_bytes(k, rank), &strided.operand[k],
                  8 + 8 * strided.rank);
  }

  // Returns the kernel argument that follows the StridedParams in a tiled or boxed kernel.
  const void* staging() const {
    return strategy == Strategy::boxed ? static_cast<const void*>(&box_params) : &tile_params;
  }
};

// Fills in the counts, and returns the number of blocks. The head is the single elements before
// operand 0, whose elements have `size` bytes, starts a cache line.
template <int K>
u32 plan_flat(FlatParams<K>& flat, u64 count, int size, int pack_size) {
  flat.head = std::min<u64>(count, -flat.address[0] % kLineBytes / size);
  flat.packs = (count - flat.head) / pack_size;
  flat.tail = (count - flat.head) % pack_size;
  return ceil_div<u64>(flat.packs + flat.head + flat.tail, kThreads);
}

// Returns whether `x` is an input like `x[..., ::2]`: it has gaps along dimension 0, but no other
// dimension has a smaller nonzero stride.
inline bool is_stepped(const IterSpace& space, const Operand& x) {
  const auto is_closer = [&](i64 stride) { return stride != 0 && stride < x.stride[0]; };
  return x.role == Role::input && x.stride[0] > x.size &&
         std::none_of(x.stride, x.stride + space.rank, is_closer);
}

// A row shorter than a pack is padded to one, so that no pack spans more than two rows.
inline i64 padded_row(const IterSpace& space, int pack_size) {
  return space.rank == 1 ? space.size[0] : std::max<i64>(space.size[0], pack_size);
}

inline bool fits_one_launch(const IterSpace& space, int pack_size, int rank) {
  return space.rank <= rank &&
         space.elements() / space.size[0] * padded_row(space, pack_size) <= kMaxLaunchIndices;
}

// Fills in the strided kernel's parameters, and returns the number of blocks.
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
