// Compiles the built-in CPU kernels for AVX2.
#ifdef __x86_64__
#define TORCHOPS_ISA avx2
#include "kernels.h"
#endif
