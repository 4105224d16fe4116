// Runs a functor's kernel over a loop of any layout, on the caller's threads.
#pragma once

#include <cstdint>

#include "../row_loop.h"
#include "dispatch.h"
#include "row_run.h"
#include "traffic.h"

namespace torchops::detail::cpu {

// Runs a functor over `packs` whole packs of adjacent elements.
using Kernel = void (*)(const void* functor, char* const* data, i64 packs, Traffic traffic);

// Supplied by the caller's thread pool: calls `part` on parts of [0, count).
using Part = void (*)(std::int64_t begin, std::int64_t end, void* context);
void parallel_for(i64 count, i64 grain, Part part, void* context);

template <class Body>
void parallel_for(i64 count, i64 grain, Body body) {
  const Part part = [](std::int64_t begin, std::int64_t end, void* context) {
    (*static_cast<Body*>(context))(begin, end);
  };
  parallel_for(count, grain, part, &body);
}

// The loop is simplified and not empty. `cost` is the work for one element, where a cast is 1; it
// decides when threads pay off. A loop `in_batch` shares the cache with the others.
template <class Set>
void run(On<Set>, Kernel kernel, const void* functor, const Loop& loop, float cost,
         bool in_batch = false);

inline void run(Kernel kernel, const void* functor, const Loop& loop, float cost,
                bool in_batch = false) {
  with_isa([&](auto isa) { run(isa, kernel, functor, loop, cost, in_batch); });
}

// The same for rows, with a kernel that was compiled for their variant.
RowVariant variant_for(const RowLoop& loop);
void run(RowKernel kernel, const void* functor, const RowLoop& loop, int cost,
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
void transpose(On<Set>, const Transposition& transposition);

}  // namespace torchops::detail::cpu
