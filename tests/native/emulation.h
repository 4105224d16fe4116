// Runs the GPU's elementwise kernels on the host, one thread after another. Each buffer ends where
// its data ends, so that AddressSanitizer catches any overrun.
#pragma once

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <random>
#include <string>
#include <vector>

#include "engine/cuda/batch_plan.h"
#include "engine/cuda/batches.cuh"
#include "engine/cuda/boxes.cuh"

using namespace torchops::detail;

inline std::mt19937_64 rng(1);
// This counts the cases that took each code path, so that a test can check their coverage.
inline std::map<std::string, int> reached;
inline int current_case;

inline i64 between(i64 low, i64 high) { return low + rng() % (high - low + 1); }
inline i64 one_of(std::vector<i64> values) { return values[rng() % values.size()]; }

inline void expect(bool holds, const char* what) {
  if (holds) return;
  std::printf("case %d: %s\n", current_case, what);
  std::exit(1);
}

// A buffer of random bytes, which start `skew` bytes past a 16-byte boundary and end where the
// allocation ends.
struct Buffer {
  std::vector<char> storage;
  size_t skew;

  explicit Buffer(size_t bytes, size_t skew = 0) : storage(skew + bytes), skew(skew) {
    for (size_t i = 0; i < storage.size(); i += 8) {
      const u64 bits = rng();
      std::memcpy(&storage[i], &bits, std::min<size_t>(8, storage.size() - i));
    }
  }
  char* data() { return storage.data() + skew; }
};

template <class Body>
void each_thread(Body body) {
  for (u32 thread = 0; thread < cuda::kThreads; ++thread) body(thread);
}

// Calls `visit` with the operands' addresses for each element.
template <class Visit>
void each_element(const IterSpace& space, Visit visit) {
  for (i64 element = 0; element < space.elements(); ++element) {
    u64 at[kMaxOperands];
    for (int k = 0; k < space.count; ++k) {
      at[k] = space.operand[k].address;
      for (i64 d = 0, rest = element; d < space.rank; rest /= space.size[d++]) {
        at[k] += rest % space.size[d] * space.operand[k].stride[d];
      }
    }
    visit(at);
  }
}

template <class Traits, class F, class Params>
void emulate_tile(const F& f, const Params& strided,
                  const cuda::TileParams<F::operands>& tile_params, u32 block, u32 shared_bytes) {
  std::vector<char> shared(shared_bytes);
  const cuda::Tile<F, Traits, Params> tile(strided, tile_params, block);
  each_thread([&](u32 t) { tile.template copy<true>(shared.data(), t); });
  each_thread([&](u32 t) { tile.compute(f, shared.data(), t); });
  if (tile_params.stages_outputs)
    each_thread([&](u32 t) { tile.template copy<false>(shared.data(), t); });
}

// Emulates the kernel for this strategy and these traits. Like the real kernel, it sees only the
// parameters of the functor's own operands.
template <cuda::Strategy S, class Traits, class F>
void emulate(const F& f, const cuda::ElementwiseLaunch& launch) {
  using namespace cuda;
  constexpr int K = F::operands;
  expect(launch.strategy == S, "the strategy");
  StridedParamsOf<F, Traits> strided;
  if (S != Strategy::flat) launch.write_strided_params(&strided, K, Traits::max_rank);
  for (u32 block = 0; block < launch.blocks; ++block) {
    if constexpr (S == Strategy::flat) {
      const auto& flat = reinterpret_cast<const FlatParams<K>&>(launch.flat);
      each_thread([&](u32 t) { run_flat(f, flat, block, t); });
    } else if constexpr (S == Strategy::strided) {
      each_thread([&](u32 t) { run_strided<Traits>(f, strided, block, t); });
    } else if constexpr (S == Strategy::boxed) {
      expect(launch.shared_bytes <= kMaxSharedBytes, "shared memory");
      std::vector<char> shared(launch.shared_bytes);
      const Box<F, Traits> box(strided, reinterpret_cast<const BoxParams<K>&>(launch.box_params),
                               block);
      each_thread([&](u32 t) { box.stage(shared.data(), t); });
      each_thread([&](u32 t) { box.compute(f, shared.data(), t); });
    } else {
      const auto& tile_params = reinterpret_cast<const TileParams<K>&>(launch.tile_params);
      emulate_tile<Traits>(f, strided, tile_params, block, launch.shared_bytes);
    }
  }
}
