// Checks a generated elementwise functor with its kernel traits, on the host. A Python test writes
// the cases that call check_generated.
#pragma once

#include "emulation.h"
#include "numeric/functions.h"

struct Described {
  Role role;
  int size;
  std::vector<i64> strides;
};

// Runs the functor as the second item of a batch. The batch's common functor has its input slots
// zeroed, so the values must come from the item, whose last slot is read through a pointer.
template <class Item, class Traits, class F>
void emulate_item(const F& f, const cuda::Variant& variant, const cuda::ElementwiseLaunch& launch) {
  constexpr int kInputs = sizeof(Item::number) / 8;
  const cuda::ItemLayout layout{variant.strategy, kInputs, F::operands, variant.rank};
  expect(layout.bytes() == sizeof(Item), "an item's size");
  F common = f, own = f;
  std::fill_n(common.number, kInputs, 0);
  own.number[kInputs - 1] = u64(&f.number[kInputs - 1]);
  cuda::Queue queue(layout.bytes(), [&](u32 blocks, u32 shared_bytes, const void* given) {
    const auto batch = *static_cast<const cuda::Batch<Item>*>(given);
    for (u32 block = 0; block < blocks; ++block) {
      const cuda::BatchPosition position = cuda::locate_in_batch(batch, block);
      const Item& item = batch.entry[position.entry];
      if constexpr (is_same<decltype(item.params), cuda::TiledEntry<F::operands, Traits::rank>>) {
        const auto& [strided, tile_params] = item.params;
        emulate_tile<Traits>(item.bind(common).prepare(), strided, tile_params, position.block,
                             shared_bytes);
      } else {
        each_thread([&](u32 t) {
          cuda::run_batch_entry<Traits>(item.bind(common).prepare(), item.params, position.block,
                                        t);
        });
      }
    }
  });
  queue.add(variant.strategy, 0);
  layout.add(queue, own.number, launch);
  queue.flush();
}

// Compares the emulated kernel with the same functor applied to one element at a time, at several
// alignments.
template <cuda::Strategy S, class Traits, class F, class Batched, class Item>
void check_generated(std::vector<i64> sizes, std::vector<Described> operands) {
  for (int round = 0; round < 4; ++round) {
    F f;
    for (u64& slot : f.number) slot = rng();
    IterSpace space;
    for (const i64 size : sizes) space.add_dim(size);
    std::vector<Buffer> buffers;
    buffers.reserve(operands.size());
    for (const auto& [role, size, strides] : operands) {
      Operand& x = space.add(role, 0, size);
      size_t span = size;
      for (int d = 0; d < space.rank; ++d) span += (x.stride[d] = strides[d]) * (sizes[d] - 1);
      if (x.in_memory())
        x.address = u64(buffers.emplace_back(span, size * between(0, 3 * round)).data());
    }
    const std::vector<Buffer> before = buffers;
    each_element(space, [&](const u64* at) { f(cuda::FlatCursor<1>{at, 0}); });
    const std::vector<Buffer> wanted = buffers;
    for (size_t k = 0; k < buffers.size(); ++k)
      std::memcpy(buffers[k].storage.data(), before[k].storage.data(), before[k].storage.size());

    // Planning as for a batch rules out the boxed kernel, which some alignments would select.
    const bool is_batched = S != cuda::Strategy::boxed;
    cuda::plan_variants(space, is_batched,
                        [&](const cuda::Variant& variant, const cuda::ElementwiseLaunch& launch) {
                          expect(variant.pack_size == F::gpu_pack_size &&
                                     variant.partial_packs == Traits::partial_packs,
                                 "the variant");
                          for (int k = 0; k < space.count; ++k)
                            expect(variant.accesses[k] == Traits::access(k), "a trait");
                          if constexpr (S == cuda::Strategy::boxed) emulate<S, Traits>(f, launch);
                          else if (round < 3) emulate<S, Traits>(f, launch);
                          else emulate_item<Item, Traits>(bit_cast<Batched>(f), variant, launch);
                        });
    for (size_t k = 0; k < buffers.size(); ++k)
      expect(buffers[k].storage == wanted[k].storage, "an operand's bytes");
  }
  ++current_case;
}
