// Instantiates saxpy for CUDA. This file includes no torch headers, which nvcc takes most of a
// minute to parse.
#include "saxpy.h"

void saxpy_cuda(torchops::Cuda place, float a, const float* x, float* y, std::int64_t count) {
  saxpy(place, a, x, y, count);
}
