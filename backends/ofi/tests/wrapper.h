// What a libfabric.so.1 needs to wrap the real one, at REAL_LIBRARY. It defines fi_getinfo and domain_open itself.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <rdma/fi_rma.h>
#include <stdlib.h>

#define REAL(name, version) ((typeof(&name))dlvsym(dlopen(REAL_LIBRARY, RTLD_NOW), #name, version))

// Gives an object a copy of one of its tables, with the original behind it.
#define OWN_TABLE(table)                                                                                     \
    do {                                                                                                     \
        typeof(table) copies = calloc(2, sizeof *(table));                                                   \
        copies[0] = copies[1] = *(table);                                                                    \
        (table) = copies;                                                                                    \
    } while (0)
#define ORIGINAL(table) ((table)[1])

// From libfabric 1.20, which the headers may not have.
#define DMABUF (1ULL << 40)
#define CUDA_API_PERMITTED 10
struct dmabuf {
    int fd;
    uint64_t offset;
    size_t len;
    char *base_addr;
};

static int domain_open(struct fid_fabric *, struct fi_info *, struct fid_domain **, void *);

int fi_fabric(struct fi_fabric_attr *attributes, struct fid_fabric **out, void *context) {
    int status = REAL(fi_fabric, "FABRIC_1.1")(attributes, out, context);
    if (status) return status;
    OWN_TABLE((*out)->ops);
    (*out)->ops->domain = domain_open;
    return 0;
}

uint32_t fi_version(void) { return REAL(fi_version, "FABRIC_1.0")(); }
const char *fi_strerror(int code) { return REAL(fi_strerror, "FABRIC_1.0")(code); }
struct fi_info *fi_dupinfo(const struct fi_info *info) { return REAL(fi_dupinfo, "FABRIC_1.3")(info); }
void fi_freeinfo(struct fi_info *info) { REAL(fi_freeinfo, "FABRIC_1.3")(info); }
