// Runs a functor's kernel over an iteration space of any layout, on the caller's threads.
#pragma once

#include <cstdint>

#include "../row_space.h"
#include "dispatch.h"
#include "memory_policy.h"
#include "row_run.h"

namespace torchops::detail::cpu {

// Runs a functor over `packs` whole packs of adjacent elements.
using Kernel = void (*)(const void* functor, char* const* data, i64 packs, MemoryPolicy policy);

// Supplied by the caller's thread pool: calls `part` on parts of [0, count).
using Part = void (*)(std::int64_t begin, std::int64_t end, void* context);
void parallel_for(i64 count, i64 grain_size, Part part, void* context);

template <class Body>
void parallel_for(i64 count, i64 grain_size, Body body) {
  const Part part = [](std::int64_t begin, std::int64_t end, void* context) {
    (*static_cast<Body*>(context))(begin, end);
  };
  parallel_for(count, grain_size, part, &body);
}

// The iteration space is simplified and not empty. `cost` is the work for one element, where a cast
// is 1; it decides when threads pay off. An iteration space `in_batch` shares the cache with the
// others.
template <class Set>
void run(IsaTag<Set>, Kernel kernel, const void* functor, const IterSpace& space, float cost,
         bool in_batch = false);

inline void run(Kernel kernel, const void* functor, const IterSpace& space, float cost,
                bool in_batch = false) {
  with_isa([&](auto isa) { run(isa, kernel, functor, space, cost, in_batch); });
}

// The same for rows, with a kernel that was compiled for their variant.
RowVariant variant_for(const RowSpace& space);
void run(RowKernel kernel, const void* functor, const RowSpace& space, int cost,
         const Scratch& scratch);

// A copy of `columns` lines of `rows` adjacent elements, to `rows` lines of `columns`.
struct Transposition {
  const char* from;
  i64 step;  // bytes from line to line
  char* to;
  i64 pitch;
  i64 rows, columns;
  int size;
};

template <class Set>
void transpose(IsaTag<Set>, const Transposition& transposition);

}  // namespace torchops::detail::cpu
