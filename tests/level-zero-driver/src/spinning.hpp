// Makes a kernel that spins share its CPU. Otherwise, with more ranks than cores, each hand-over between two
// kernels would cost a time slice of the scheduler.
#pragma once

namespace driver {

// While one lives, a timer interrupts its thread often, and puts the thread to sleep for a moment.
struct SharedCpu {
    SharedCpu();
    SharedCpu(const SharedCpu &) = delete;
    ~SharedCpu();
};

// Such threads then sleep for ever.
void stop_spinning_kernels();

} // namespace driver
