// Checks a generated functor with its hints. test_native.py writes the cases that call this.
#pragma once

#include "emulation.h"
#include "numeric/functions.h"

struct Described {
  Role role;
  int size;
  std::vector<i64> strides;
};

// Against the same functor on one element at a time, at several alignments.
template <cuda::Walk Walk, class Hints, class F>
void check_generated(std::vector<i64> sizes, std::vector<Described> operands) {
  for (int round = 0; round < 3; ++round) {
    F f;
    for (u64& slot : f.number) slot = rng();
    Loop loop;
    for (const i64 size : sizes) loop.add_dim(size);
    std::vector<Buffer> buffers;
    buffers.reserve(operands.size());
    for (const auto& [role, size, strides] : operands) {
      Operand& x = loop.add(role, 0, size);
      size_t span = size;
      for (int d = 0; d < loop.rank; ++d) span += (x.stride[d] = strides[d]) * (sizes[d] - 1);
      if (x.in_memory())
        x.address = u64(buffers.emplace_back(span, size * between(0, 3 * round)).data());
    }
    const std::vector<Buffer> before = buffers;
    each_element(loop, [&](const u64* at) { f(cuda::FlatCursor<1>{at, 0}); });
    const std::vector<Buffer> wanted = buffers;
    for (size_t k = 0; k < buffers.size(); ++k)
      std::memcpy(buffers[k].storage.data(), before[k].storage.data(), before[k].storage.size());

    cuda::plan_variants(loop, [&](const cuda::Variant& variant, const cuda::Launch& launch) {
      expect(variant.lanes == F::gpu_lanes && variant.ragged == Hints::ragged, "the variant");
      for (int k = 0; k < loop.count; ++k)
        expect(variant.accesses[k] == Hints::access(k), "a hint");
      emulate<Walk, Hints>(f, launch);
    });
    for (size_t k = 0; k < buffers.size(); ++k)
      expect(buffers[k].storage == wanted[k].storage, "an operand's bytes");
  }
  ++current_case;
}
