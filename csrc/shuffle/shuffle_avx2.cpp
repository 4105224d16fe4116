#ifdef __x86_64__
#define TORCHOPS_AVX2
#include "shuffle.h"
TORCHOPS_BEGIN_AVX2
#include "interleave.h"
TORCHOPS_END_AVX2
#endif
