// Runs a generated functor through the GPU's block-quantisation kernel on the host, and compares
// the result with the same functor applied to one element at a time.
#pragma once

#include "engine/cuda/block_quant.cuh"
#include "engine/cuda/block_quant_plan.h"
#include "numeric/functions.h"
#include "thread_groups.h"

struct BlockCase {
  i64 matrices, rows, columns, block_rows, block_columns;
  bool transposed;
  size_t skew;
};

constexpr f32 kTensorScale = 0.01f;

// The cursor for the reference result. It holds one element and its block's largest magnitude, and
// stands in for a thread's tile, each part of the tile, and each line of a part.
template <class Input>
struct Element {
  static constexpr int pack_size = 2, blocks_in_part = 2;

  Input x;
  f32 largest;
  u64 position;
  u32* results;

  template <class Body>
  void parts(const Body& body) const {
    body(*this);
  }
  template <class Body>
  void lines(const Body& body) const {
    body(*this);
  }
  template <class Values>
  Values broadcast(const Values& values) const {
    return values;
  }

  template <class T, int K>
  Pack<T, 2> load() const {
    if constexpr (K == cuda::BlockQuantParams::kInput) return repeat<2>(x);
    else return repeat<2>(K == cuda::BlockQuantParams::kAbsMax ? largest : kTensorScale);
  }
  template <int K>
  Pack<u64, 2> positions() const {
    return repeat<2>(position);
  }
  template <int K, class T>
  void store(const Pack<T, 2>& values) const {
    results[K] = bit_cast<Unsigned<sizeof(T)>>(values[0]) >> (is_same<T, u32> ? 28 : 0);
  }
};

// `roles` are the roles of the operands after the first four (data, scale, input, abs max).
template <class F, class Traits>
void check_blocks(const BlockCase& c, int scale_size, int per_byte, std::vector<Role> roles) {
  using T = typename Traits::Input;
  const i64 count = c.rows * c.columns, down = ceil_div(c.rows, c.block_rows);
  const i64 across = ceil_div(c.columns, c.block_columns);
  const i64 band = ceil_div<i64>(across, swizzle::kColumns) * swizzle::kTile;
  const i64 scales = Traits::swizzles ? ceil_div<i64>(down, swizzle::kRows) * band : down * across;
  Buffer input(c.matrices * count * sizeof(T), c.skew), data(c.matrices * count / per_byte),
      scale(c.matrices * scales * scale_size);
  T* const x = reinterpret_cast<T*>(input.data());
  for (i64 at = 0; at < c.matrices * count; ++at)
    x[at] = convert<T>(between(-999, 999) / f32(between(1, 999)));

  cuda::BlockQuantSpace space;
  for (const i64 size : {c.columns, c.rows, c.matrices}) space.add_dim(size);
  space.block[0] = c.block_columns, space.block[1] = c.block_rows,
  space.swizzles = Traits::swizzles;
  space.pairs = Traits::pairs;
  const auto add = [&](Role role, const void* address, int size, std::array<i64, 3> strides) {
    Operand& added = space.add(role, u64(address), size);
    for (int d = 0; d < 3; ++d) added.stride[d] = strides[d] * size;
  };
  const std::array<i64, 3> own{c.transposed ? c.rows : 1, c.transposed ? 1 : c.columns, count};
  add(Role::output, data.data(), 1, {1, c.columns / per_byte, count / per_byte});
  add(Role::output, scale.data(), scale_size, {1, Traits::swizzles ? band : across, scales});
  add(Role::input, x, sizeof(T), own);
  add(Role::input, nullptr, 4, {});
  for (const Role role : roles) {
    if (role == Role::position) add(role, nullptr, 1, own);
    else add(role, &kTensorScale, 4, {});
  }

  const auto launch = cuda::BlockQuantLaunch::of(space, {1, cuda::kMaxClusterSize});
  expect(launch.has_value(), "the kernel declines");
#define TORCHOPS_CHECK(name) expect(launch->variant.name == Traits::name, #name);
  TORCHOPS_EACH_BLOCK_QUANT_FIELD(TORCHOPS_CHECK)
  const F f{};
  HostThreadGroup::launch(
      launch->blocks, launch->threads, launch->groups_per_block, launch->cluster_size,
      [&] { cuda::ThreadTile<Traits, HostThreadGroup>(launch->params).run(f); });

  const auto each = [&](auto visit) {
    for (i64 at = 0; at < c.matrices * count; ++at) {
      const i64 m = at / count, r = at % count / c.columns, k = at % c.columns;
      const i64 i = r / c.block_rows, j = k / c.block_columns;
      const i64 block = Traits::swizzles ? swizzle::of_row(i, 1, band) + swizzle::of_column(j)
                                         : m * scales + i * across + j;
      visit(at, k * own[0] + r * own[1] + m * count, block);
    }
  };
  std::vector<f32> largest(c.matrices * scales);
  each([&](i64, i64 from, i64 block) {
    largest[block] = std::max(largest[block], magnitude(convert<f32>(x[from])));
  });
  each([&](i64 at, i64 from, i64 block) {
    u32 wanted[2];
    f(Element<T>{x[from], largest[block], u64(from), wanted});
    const u8 byte = data.data()[at / per_byte];
    expect((per_byte == 1 ? byte : byte >> at % 2 * 4 & 15) == wanted[0], "an element");
    expect(!std::memcmp(scale.data() + block * scale_size, wanted + 1, scale_size), "a scale");
  });
  ++current_case;
}
