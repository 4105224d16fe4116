// The kernels that are compiled once for each instruction set.
#pragma once

#include "../kernels.h"

namespace torchops::detail::cpu {

struct InstructionSet {
  const char* name;
  void (*cast)(const CastRule&, const Loop&);
  void (*find_overflow)(const CastRule&, const Loop&, u64*);
  void (*shuffle_rows)(const Shuffle&, i64 begin, i64 end);
};

extern const InstructionSet kPortable;
extern const InstructionSet kAvx2;

}  // namespace torchops::detail::cpu
