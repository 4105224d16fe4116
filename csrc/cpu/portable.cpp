// The CPU kernels for any processor.
#include "isa_kernels.h"

namespace torchops::detail::cpu {

const InstructionSet kPortable{"portable", cast_kernel, find_overflow_kernel, shuffle_rows};

}  // namespace torchops::detail::cpu
