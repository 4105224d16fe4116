// Runs an elementwise kernel over a span: any number of adjacent elements, whole packs or not.
#pragma once

#include <algorithm>
#include <cstring>

#include "packs.h"
#include "run.h"

namespace torchops::detail::cpu {
inline namespace TORCHOPS_ISA {

// A task is what every thread needs to call the kernel. It is compact because each of its cache
// lines is a miss for every other thread.
struct alignas(64) Task {
  Kernel kernel;
  const void* functor;
  bool counts_positions;  // See MemoryPolicy.
  bool may_recompute;     // No output is also an input, so an element may be computed twice.
  int operands;
  struct {
    u8 width;  // The kernel sees elements of this many bytes; an immediate has 0.
    Role role;
  } operand[kMaxOperands];

  Task(Kernel kernel, const void* functor, const IterSpace& space, bool counts_positions)
      : kernel(kernel),
        functor(functor),
        counts_positions(counts_positions),
        may_recompute(!space.overwrites_an_input()),
        operands(space.count) {
    for (int k = 0; k < operands; ++k) {
      const Operand& x = space.operand[k];
      const bool is_listed = x.role == Role::position && !counts_positions;
      operand[k] = {u8(is_listed ? sizeof(u64) : x.role == Role::immediate ? 0 : x.size), x.role};
    }
  }

  char* at(char* const* data, int k, i64 element) const {
    return reinterpret_cast<char*>(reinterpret_cast<u64>(data[k]) + element * operand[k].width);
  }
};

// Runs fewer elements than a pack, through padded copies. The padding repeats the first element, so
// the kernel meets no value that the caller did not give it.
inline void run_partial_pack(const Task& task, char* const* data, i64 first, i64 count) {
  alignas(64) char padded[kMaxOperands][kPackSize * sizeof(u64)];
  char* pointers[kMaxOperands];
  for (int k = 0; k < task.operands; ++k) {
    const auto [size, role] = task.operand[k];
    const bool is_value = size == 0 || (role == Role::position && task.counts_positions);
    pointers[k] = is_value ? task.at(data, k, first) : padded[k];
    if (is_value || role == Role::output) continue;
    with_size(size, [&](auto tag) {
      using T = typename decltype(tag)::type;
      const T* from = reinterpret_cast<const T*>(data[k]) + first;
      *reinterpret_cast<Pack<T, kPackSize>*>(padded[k]) = repeat<kPackSize>(from[0]);
      std::memcpy(padded[k], from, count * sizeof(T));
    });
  }
  task.kernel(task.functor, pointers, 1, {false, false, task.counts_positions});
  for (int k = 0; k < task.operands; ++k) {
    const auto [size, role] = task.operand[k];
    if (role == Role::output) std::memcpy(task.at(data, k, first), padded[k], count * size);
  }
}

// Runs the pack that ends at element `last`, which overlaps the one before it.
inline void run_last_pack(const Task& task, char* const* data, i64 last) {
  char* pointers[kMaxOperands];
  for (int k = 0; k < task.operands; ++k) pointers[k] = task.at(data, k, last - kPackSize);
  task.kernel(task.functor, pointers, 1, {false, false, task.counts_positions});
}

// Runs elements [first, last) of operands that are all adjacent.
inline void run_span(const Task& task, char* const* data, i64 first, i64 last,
                     MemoryPolicy policy) {
  // Non-temporal stores must be aligned, so peel the elements before the first output's next
  // boundary.
  if (policy.non_temporal) {
    const u64 to_boundary = -reinterpret_cast<u64>(task.at(data, 0, first)) % Isa::bytes;
    const i64 head = std::min<i64>(last - first, to_boundary / task.operand[0].width);
    if (head > 0) run_partial_pack(task, data, first, head);
    first += head;
  }
  char* pointers[kMaxOperands];
  for (int k = 0; k < task.operands; ++k) {
    pointers[k] = task.at(data, k, first);
    const bool is_aligned = reinterpret_cast<u64>(pointers[k]) % Isa::bytes == 0;
    if (task.operand[k].role == Role::output && !is_aligned) policy.non_temporal = false;
  }
  const i64 packs = (last - first) / kPackSize, rest = (last - first) % kPackSize;
  if (packs > 0) task.kernel(task.functor, pointers, packs, policy);
  if (policy.non_temporal) Isa::store_fence();
  if (rest > 0 && packs > 0 && task.may_recompute) run_last_pack(task, data, last);
  else if (rest > 0) run_partial_pack(task, data, last - rest, rest);
}

}  // namespace TORCHOPS_ISA
}  // namespace torchops::detail::cpu
