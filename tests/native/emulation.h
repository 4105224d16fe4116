// Runs the GPU's walks on the host, thread by thread, over buffers that end where their data ends.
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
inline std::map<std::string, int> reached;
inline int current_case;

inline i64 between(i64 low, i64 high) { return low + rng() % (high - low + 1); }
inline i64 one_of(std::vector<i64> values) { return values[rng() % values.size()]; }

inline void expect(bool holds, const char* what) {
  if (holds) return;
  std::printf("case %d: %s\n", current_case, what);
  std::exit(1);
}

// Random bytes that start `skew` bytes past a 16-byte boundary and end where the allocation ends.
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

template <class Step>
void each_thread(Step step) {
  for (u32 thread = 0; thread < cuda::kThreads; ++thread) step(thread);
}

// Calls `visit` with the operands' addresses for each element.
template <class Visit>
void each_element(const Loop& loop, Visit visit) {
  for (i64 element = 0; element < loop.elements(); ++element) {
    u64 at[kMaxOperands];
    for (int k = 0; k < loop.count; ++k) {
      at[k] = loop.operand[k].address;
      for (i64 d = 0, rest = element; d < loop.rank; rest /= loop.size[d++]) {
        at[k] += rest % loop.size[d] * loop.operand[k].stride[d];
      }
    }
    visit(at);
  }
}

template <class Hints, class F, class NestType>
void emulate_tile(const F& f, const NestType& nest, const cuda::Tiling<F::operands>& tiling,
                  u32 block, u32 shared_bytes) {
  std::vector<char> shared(shared_bytes);
  const cuda::Tile<F, Hints, NestType> tile(nest, tiling, block);
  each_thread([&](u32 t) { tile.template copy<true>(shared.data(), t); });
  each_thread([&](u32 t) { tile.compute(f, shared.data(), t); });
  if (tiling.stages_outputs)
    each_thread([&](u32 t) { tile.template copy<false>(shared.data(), t); });
}

// What the kernel for this walk and these hints does. Like that, it sees only its own operands.
template <cuda::Walk Walk, class Hints, class F>
void emulate(const F& f, const cuda::Launch& launch) {
  using namespace cuda;
  constexpr int K = F::operands;
  expect(launch.walk == Walk, "the walk");
  NestOf<F, Hints> nest;
  if (Walk != Walk::flat) launch.write_nest(&nest, K, Hints::max_rank);
  for (u32 block = 0; block < launch.blocks; ++block) {
    if constexpr (Walk == Walk::flat) {
      const auto& flat = reinterpret_cast<const Flat<K>&>(launch.flat);
      each_thread([&](u32 t) { flat_step(f, flat, block, t); });
    } else if constexpr (Walk == Walk::strided) {
      each_thread([&](u32 t) { strided_step<Hints>(f, nest, block, t); });
    } else if constexpr (Walk == Walk::boxed) {
      expect(launch.shared_bytes <= kMaxSharedBytes, "shared memory");
      std::vector<char> shared(launch.shared_bytes);
      const Box<F, Hints> box(nest, reinterpret_cast<const Boxing<K>&>(launch.boxing), block);
      each_thread([&](u32 t) { box.stage(shared.data(), t); });
      each_thread([&](u32 t) { box.compute(f, shared.data(), t); });
    } else {
      const auto& tiling = reinterpret_cast<const Tiling<K>&>(launch.tiling);
      emulate_tile<Hints>(f, nest, tiling, block, launch.shared_bytes);
    }
  }
}
