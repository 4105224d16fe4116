// Compiles the built-in CPU kernels for the baseline instruction set, which every CPU can run.
#include "kernels.h"
