// Compiled once for each instruction set, with KERNELS as its name. All else in here has internal linkage
// and uses no inline code of the standard library, so the linker cannot mix the builds.
#include "product.h"

namespace executor {
const Kernels KERNELS{list, run_map, run_product, run_index, run_adam};
}
