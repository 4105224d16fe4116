// Runs a functor's kernel over a loop of any layout, on the caller's threads.
#pragma once

#include <functional>

#include "../row_loop.h"
#include "row_run.h"
#include "traffic.h"

namespace torchops::detail::cpu {

// Runs a functor over `packs` whole packs of adjacent elements.
using Kernel = void (*)(const void* functor, char* const* data, i64 packs, Traffic traffic);

// Supplied by the caller's thread pool: calls `body(begin, end)` on parts of [0, count).
void parallel_for(i64 count, i64 grain, const std::function<void(i64, i64)>& body);

// The loop is simplified and not empty. `cost` is the work for one element, where a cast is 1; it
// decides when threads pay off.
void run(Kernel kernel, const void* functor, const Loop& loop, int cost = 1);

// The same for rows, with a kernel that was compiled for their variant.
RowVariant variant_for(const RowLoop& loop);
void run(RowKernel kernel, const void* functor, const RowLoop& loop, int cost,
         const Scratch& scratch);

}  // namespace torchops::detail::cpu
