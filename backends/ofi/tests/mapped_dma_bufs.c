// A libfabric.so.1 that registers a test's dma-buf as the ordinary memory at its address. So the protocol for device
// memory can run on soft-RoCE, which takes no real one.
#include "wrapper.h"

static int register_mapped(struct fid *domain, const struct fi_mr_attr *attr, uint64_t flags, struct fid_mr **out) {
    const struct dmabuf *memory = (const void *)attr->mr_iov;
    if (flags != DMABUF) abort();
    return fi_mr_reg((struct fid_domain *)domain, memory->base_addr + memory->offset, memory->len, attr->access, 0,
                     attr->requested_key, 0, out, attr->context);
}

static int domain_open(struct fid_fabric *fabric, struct fi_info *info, struct fid_domain **out, void *context) {
    int status = ORIGINAL(fabric->ops).domain(fabric, info, out, context);
    if (status) return status;
    OWN_TABLE((*out)->mr);
    (*out)->mr->regattr = register_mapped;
    return 0;
}

int fi_getinfo(uint32_t version, const char *node, const char *service, uint64_t flags,
               const struct fi_info *hints, struct fi_info **out) {
    return REAL(fi_getinfo, "FABRIC_1.3")(version, node, service, flags, hints, out);
}
