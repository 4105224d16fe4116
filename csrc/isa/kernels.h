// Instantiates the built-in CPU kernels. Each .cpp file beside this one includes it for one
// instruction set.
#pragma once

// Inline functions that other files share must run on every CPU, so their headers come before
// TORCHOPS_BEGIN_ISA.
#include <algorithm>
#include <cstring>
#include <memory>
#include <vector>

#include "../cast/cast.h"
#include "../numeric/isa.h"
#include "../shuffle/shuffle.h"

TORCHOPS_BEGIN_ISA
#include "../cast/cpu_kernels.h"
#include "../engine/cpu/elementwise.h"
#include "../shuffle/interleave.h"
#include "../shuffle/planes.h"
TORCHOPS_END_ISA

namespace torchops::detail::cpu {

template void run(IsaTag<Isa>, Kernel, const void*, const IterSpace&, float, bool);
template void transpose(IsaTag<Isa>, const Transposition&);
template void cast(IsaTag<Isa>, const CastRule&, const IterSpace&, u64*);
template void shuffle_rows(IsaTag<Isa>, const Shuffle&, i64, i64);
template void copy_planes(IsaTag<Isa>, const Shuffle&, i64, i64);

}  // namespace torchops::detail::cpu
