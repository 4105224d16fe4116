// The CPU engine's entry points, which run a kernel over an iteration space of any layout on the
// caller's thread pool.
#pragma once

#include <cstdint>

#include "../row_space.h"
#include "dispatch.h"
#include "memory_policy.h"
#include "row_run.h"

namespace torchops::detail::cpu {

// A kernel runs a functor over `packs` whole packs of adjacent elements. `data` has a pointer for
// each operand.
using Kernel = void (*)(const void* functor, char* const* data, i64 packs, MemoryPolicy policy);

// The program that links the engine defines `parallel_for` with its own thread pool. It calls
// `part` on disjoint ranges that cover [0, count).
using Part = void (*)(std::int64_t begin, std::int64_t end, void* context);
void parallel_for(i64 count, i64 grain_size, Part part, void* context);

template <class Body>
void parallel_for(i64 count, i64 grain_size, Body body) {
  const Part part = [](std::int64_t begin, std::int64_t end, void* context) {
    (*static_cast<Body*>(context))(begin, end);
  };
  parallel_for(count, grain_size, part, &body);
}

// Runs an elementwise kernel over `space`, which must be simplified and not empty. `cost` is the
// work for one element relative to a cast, and decides when threads pay off. `in_batch` says that
// the space shares the cache with the rest of a batch, so its own size does not show whether it
// fits.
template <class Set>
void run(IsaTag<Set>, Kernel kernel, const void* functor, const IterSpace& space, float cost,
         bool in_batch = false);

inline void run(Kernel kernel, const void* functor, const IterSpace& space, float cost,
                bool in_batch = false) {
  with_isa([&](auto isa) { run(isa, kernel, functor, space, cost, in_batch); });
}

// A row kernel must have been compiled for the variant that `variant_for` gives for its space.
RowVariant variant_for(const RowSpace& space);
void run(RowKernel kernel, const void* functor, const RowSpace& space, int cost,
         const Scratch& scratch);

// Describes a copy of `columns` lines of `rows` adjacent elements to `rows` lines of `columns`
// adjacent elements.
struct Transposition {
  const char* from;
  i64 step;  // The source's lines are this many bytes apart.
  char* to;
  i64 pitch;  // The target's lines are this many bytes apart.
  i64 rows, columns;
  int size;  // An element has this many bytes.
};

template <class Set>
void transpose(IsaTag<Set>, const Transposition& transposition);

}  // namespace torchops::detail::cpu
