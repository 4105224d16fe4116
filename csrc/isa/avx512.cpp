// Compiles the built-in CPU kernels for AVX-512.
#ifdef __x86_64__
#define TORCHOPS_ISA avx512
#include "kernels.h"
#endif
