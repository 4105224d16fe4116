// Declares the kernel that advances an optimizer's step counts on the GPU.
#pragma once

#include <vector>

#include "../../numeric/base.h"

namespace torchops::detail::cuda {

// Adds 1 to each count, unless `skips` is given and points to a value other than 0.
void increment_counts(const std::vector<f64*>& counts, const f32* skips, Stream stream);

}  // namespace torchops::detail::cuda
