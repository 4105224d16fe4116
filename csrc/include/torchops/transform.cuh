// Lets <torchops/transform.cuh> name the header that lives beside the engine.
#pragma once

#include "../../transform.cuh"
