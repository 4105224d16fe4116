#ifdef __x86_64__
#define TORCHOPS_AVX2
#include "cast.h"
TORCHOPS_BEGIN_AVX2
#include "cpu_kernels.h"
TORCHOPS_END_AVX2
#endif
