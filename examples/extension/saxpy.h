// Computes y = a * x + y with torchops::transform, on the CPU or on CUDA.
#pragma once

#include <cstdint>
#include <torchops/transform.cuh>

#ifdef __CUDACC__
#define ON_BOTH __host__ __device__
#else
#define ON_BOTH
#endif

struct Saxpy {
  float a;

  ON_BOTH float operator()(float x, float y) const { return a * x + y; }
};

template <class Place>
void saxpy(Place place, float a, const float* x, float* y, std::int64_t count) {
  torchops::transform(place, x, x + count, y, y, Saxpy{a});
}

void saxpy_cuda(torchops::Cuda place, float a, const float* x, float* y, std::int64_t count);
