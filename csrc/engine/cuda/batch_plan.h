// Gathers many loops into few launches. They travel as kernel arguments, so nothing is copied to
// the device beforehand and a CUDA graph can hold the launch. Host code that needs no GPU.
#pragma once

#include <bitset>
#include <cstddef>
#include <cstring>
#include <functional>
#include <vector>

#include "plan.h"

namespace torchops::detail::cuda {

// The loops that wait for one kernel. It lays them out as a Batch, and starts each that is full.
class Queue {
 public:
  using Start = std::function<void(u32 blocks, u32 shared_bytes, const void* batch)>;

  Queue(int entry_bytes, Start start, int batch_bytes = kBatchBytes)
      : entry_bytes_(entry_bytes),
        capacity_(batch_capacity(batch_bytes, entry_bytes)),
        header_bytes_(round_up(4 + 4 * capacity_, 8)),
        batch_((header_bytes_ + capacity_ * entry_bytes) / 8),
        start_(std::move(start)) {}

  // Where to write an entry, before `add` takes it.
  void* next() {
    return reinterpret_cast<char*>(batch_.data()) + header_bytes_ + count_ * entry_bytes_;
  }

  // `blocks` are those of the loop as a launch of its own.
  void add(Walk walk, u32 blocks, u32 shared_bytes = 0) {
    blocks_ += walk == Walk::tiled ? blocks : ceil_div<u32>(blocks, kBatchRepeats);
    shared_bytes_ = std::max(shared_bytes_, shared_bytes);
    u32* const header = reinterpret_cast<u32*>(batch_.data());
    header[0] = ++count_;
    header[count_] = blocks_;
    if (count_ == capacity_) flush();
  }

  template <class NestType>
  void add_strided(const Loop& loop, int lanes) {
    add(Walk::strided, plan_strided(*static_cast<NestType*>(next()), loop, lanes));
  }

  void flush() {
    if (count_ != 0) start_(blocks_, shared_bytes_, batch_.data());
    count_ = blocks_ = shared_bytes_ = 0;
  }

 private:
  int entry_bytes_, capacity_, header_bytes_;
  std::vector<u64> batch_;
  Start start_;
  int count_ = 0;
  u32 blocks_ = 0, shared_bytes_ = 0;
};

// All that a generated kernel knows of the items of its batches.
struct BatchVariant : Variant {
  std::bitset<kMaxOperands> fetched;  // the slots that hold the address of their number
  int batch_bytes;

  bool operator==(const BatchVariant& v) const {
    return Variant::operator==(v) && fetched == v.fetched && batch_bytes == v.batch_bytes;
  }
};

// The layout of an Item (batches.cuh), whose template arguments the host has only at run time.
struct ItemLayout {
  Walk walk;
  int numbers, operands, rank;

  int bytes() const {
    const int loop = walk == Walk::flat      ? flat_bytes()
                     : walk == Walk::strided ? nest_bytes(operands, rank)
                                             : nest_bytes(operands, rank) + tiling_bytes();
    return 8 * numbers + round_up(loop, 8);
  }

  void add(Queue& queue, const u64* slots, const Launch& launch) const {
    char* to = static_cast<char*>(queue.next());
    const auto put = [&](const void* from, int bytes) {
      std::memcpy(to, from, bytes);
      to += bytes;
    };
    put(slots, 8 * numbers);
    if (walk == Walk::flat) {
      put(&launch.flat, flat_bytes());
    } else {
      launch.write_nest(to, operands, rank);
      to += nest_bytes(operands, rank);
      if (walk == Walk::tiled) put(&launch.tiling, tiling_bytes());
    }
    queue.add(walk, launch.blocks, launch.shared_bytes);
  }

 private:
  int flat_bytes() const { return offsetof(Flat<1>, address) + 8 * operands; }
  int tiling_bytes() const {
    return offsetof(Tiling<1>, operand) + operands * sizeof(Tiling<1>::operand);
  }
};

}  // namespace torchops::detail::cuda
