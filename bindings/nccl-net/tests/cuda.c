// A libcuda.so.1 with the calls that the plugin makes. A file stands for a dma-buf, and the CPU faults on its device
// memory, unless CUDA_MAPS_MEMORY is set.
#define _GNU_SOURCE
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

enum { INVALID_VALUE = 1, NOT_SUPPORTED = 801, MOST = 16 };

static struct allocation {
    char *start;
    size_t bytes;
    int file;
} allocations[MOST];

static struct allocation *holding(const char *address, size_t bytes) {
    for (struct allocation *each = allocations; each < allocations + MOST; each++)
        if (each->start && each->start <= address && address + bytes <= each->start + each->bytes) return each;
    return NULL;
}

int cuMemAlloc_v2(char **address, size_t bytes) {
    struct allocation *new = allocations;
    while (new->start) new++;
    int file = memfd_create("device memory", 0), access = getenv("CUDA_MAPS_MEMORY") ? PROT_READ | PROT_WRITE : PROT_NONE;
    *address = mmap(NULL, bytes, access, MAP_SHARED, file, 0);
    *new = (struct allocation){*address, bytes, file};
    return ftruncate(file, bytes);
}

int cuMemFree_v2(char *address) {
    struct allocation *old = holding(address, 1);
    if (!old || old->start != address) return INVALID_VALUE;
    old->start = NULL;
    return munmap(address, old->bytes) || close(old->file);
}

int cuMemcpyHtoD_v2(char *to, const void *from, size_t bytes) {
    struct allocation *in = holding(to, bytes);
    return !in || pwrite(in->file, from, bytes, to - in->start) != (ssize_t)bytes;
}

int cuMemcpyDtoH_v2(void *to, const char *from, size_t bytes) {
    struct allocation *in = holding(from, bytes);
    return !in || pread(in->file, to, bytes, from - in->start) != (ssize_t)bytes;
}

int cuStreamSynchronize(void *stream) { return stream != NULL; }

int cuPointerGetAttribute(int *ordinal, int attribute, const char *address) {
    return attribute == 9 && holding(address, 1) ? *ordinal = 0 : INVALID_VALUE;
}

// A file cannot start within another, so the range must start in an allocation's first page.
int cuMemGetHandleForAddressRange(int *file, const char *address, size_t bytes, int kind, uint64_t flags) {
    struct allocation *in = holding(address, bytes);
    if (getenv("CUDA_HAS_NO_DMA_BUF")) return NOT_SUPPORTED;
    if (!in || in->start != address || bytes % 4096 || kind != 1 || flags) return INVALID_VALUE;
    return (*file = dup(in->file)) < 0;
}
