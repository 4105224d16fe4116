// Lets users include the public header, csrc/transform.cuh, as <torchops/transform.cuh>.
#pragma once

#include "../../transform.cuh"
