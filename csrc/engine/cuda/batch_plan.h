// Gathers many iteration spaces into few launches of the kernels in batches.cuh. They are passed as
// kernel parameters, so nothing is copied to the device beforehand and a CUDA graph can capture the
// launch. This is host code that needs no GPU.
#pragma once

#include <bitset>
#include <cstddef>
#include <cstring>
#include <functional>
#include <vector>

#include "elementwise_plan.h"

namespace torchops::detail::cuda {

// The iteration spaces that wait for one kernel. The queue lays them out as a Batch (params.h), and
// launches it whenever it is full.
class Queue {
 public:
  using LaunchBatch = std::function<void(u32 blocks, u32 shared_bytes, const void* batch)>;

  Queue(int entry_bytes, LaunchBatch launch_batch, int batch_bytes = kBatchBytes)
      : entry_bytes_(entry_bytes),
        capacity_(batch_capacity(batch_bytes, entry_bytes)),
        header_bytes_(round_up(4 + 4 * capacity_, 8)),
        batch_((header_bytes_ + capacity_ * entry_bytes) / 8),
        launch_batch_(std::move(launch_batch)) {}

  // Returns where to write the next entry, before calling `add`.
  void* next() {
    return reinterpret_cast<char*>(batch_.data()) + header_bytes_ + count_ * entry_bytes_;
  }

  // Adds the entry at `next()`. `blocks` is how many it would need as a launch of its own.
  void add(Strategy strategy, u32 blocks, u32 shared_bytes = 0) {
    add_blocks(strategy == Strategy::tiled ? blocks : ceil_div<u32>(blocks, kBatchRepeats),
               shared_bytes);
  }

  // Adds the entry at `next()`, which takes exactly `blocks` of the batch's blocks.
  void add_blocks(u32 blocks, u32 shared_bytes = 0) {
    blocks_ += blocks;
    shared_bytes_ = std::max(shared_bytes_, shared_bytes);
    // The header is Batch::count, followed by Batch::ends.
    u32* const header = reinterpret_cast<u32*>(batch_.data());
    header[0] = ++count_;
    header[count_] = blocks_;
    if (count_ == capacity_) flush();
  }

  template <class Params>
  void add_strided(const IterSpace& space, int pack_size) {
    add(Strategy::strided, plan_strided(*static_cast<Params*>(next()), space, pack_size));
  }

  void flush() {
    if (count_ != 0) launch_batch_(blocks_, shared_bytes_, batch_.data());
    count_ = blocks_ = shared_bytes_ = 0;
  }

 private:
  int entry_bytes_, capacity_, header_bytes_;
  std::vector<u64> batch_;
  LaunchBatch launch_batch_;
  int count_ = 0;
  u32 blocks_ = 0, shared_bytes_ = 0;
};

// All that a generated kernel knows of the items of its batches.
struct BatchVariant : Variant {
  std::bitset<kMaxOperands> indirect;  // These slots hold the address of their number.
  int batch_bytes;

  bool operator==(const BatchVariant& v) const {
    return Variant::operator==(v) && indirect == v.indirect && batch_bytes == v.batch_bytes;
  }
};

// The layout of an Item (batches.cuh), whose template arguments the host has only at run time.
struct ItemLayout {
  Strategy strategy;
  int numbers, operands, rank;

  int bytes() const {
    const int space = strategy == Strategy::flat ? flat_bytes()
                      : strategy == Strategy::strided
                          ? strided_params_bytes(operands, rank)
                          : strided_params_bytes(operands, rank) + tile_params_bytes();
    return 8 * numbers + round_up(space, 8);
  }

  void add(Queue& queue, const u64* slots, const ElementwiseLaunch& launch) const {
    char* to = static_cast<char*>(queue.next());
    const auto append = [&](const void* from, int bytes) {
      std::memcpy(to, from, bytes);
      to += bytes;
    };
    append(slots, 8 * numbers);
    if (strategy == Strategy::flat) {
      append(&launch.flat, flat_bytes());
    } else {
      launch.write_strided_params(to, operands, rank);
      to += strided_params_bytes(operands, rank);
      if (strategy == Strategy::tiled) append(&launch.tile_params, tile_params_bytes());
    }
    queue.add(strategy, launch.blocks, launch.shared_bytes);
  }

 private:
  int flat_bytes() const { return offsetof(FlatParams<1>, address) + 8 * operands; }
  int tile_params_bytes() const {
    return offsetof(TileParams<1>, operand) + operands * sizeof(TileParams<1>::operand);
  }
};

}  // namespace torchops::detail::cuda
