// Modules and kernels.
#pragma once

#include "engine.hpp"

namespace driver {

// Makes `command` run the kernel, with the arguments and the group size that it has now.
void prepare_launch(Command &command, ze_kernel_handle_t kernel, const ze_group_count_t &groups,
                    const Context &context, const Device &device);

} // namespace driver
