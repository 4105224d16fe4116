// Compiles the plain kernels of torchops.reference as C++, for a build without nvcc.
#include "../convert_halfs.cu"
#include "../cuda_cast.cu"
#include "../shuffle_channel.cu"
