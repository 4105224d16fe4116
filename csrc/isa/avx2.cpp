#ifdef __x86_64__
#define TORCHOPS_ISA avx2
#include "kernels.h"
#endif
