/* Preloaded, this keeps OpenCL's queues alive. Intel's runtime for CPUs (2025.3) can deadlock in its own
 * destructors, if one is destroyed before its worker has finished clearing up after a kernel. */
int clFlush(void *queue);

int clReleaseCommandQueue(void *queue) { return clFlush(queue); }
