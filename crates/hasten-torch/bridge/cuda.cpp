// What must be said to libtorch about NVIDIA's libraries.
#include <ATen/Context.h>

#include "common.h"

namespace hasten {

// cuDNN builds a plan for each new shape, which can take longer than many steps.
HASTEN_API void hasten_avoid_planned_attention() { at::globalContext().setSDPUseCuDNN(false); }

}  // namespace hasten
