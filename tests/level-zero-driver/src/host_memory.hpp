// The ways to give devices host memory that the application has mapped itself.
#pragma once

#include "memory.hpp"

namespace driver {

// For zeMemAllocHost with ZEX_HOST_MEM_ALLOC_FLAG_USE_HOST_PTR, or with an external mapping's descriptor.
ze_result_t adopt(const std::shared_ptr<Allocation> &made, void *address);
void check_still_mapped(const Allocation &allocation);
void *pinning_function(const std::string &name);

} // namespace driver
