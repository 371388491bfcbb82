// A libfabric.so.1 that makes the real one, at REAL_LIBRARY, as demanding as efa and cxi together.
//
// It has no connected endpoints, asks for FI_CONTEXT2, FI_MR_LOCAL and FI_MR_ENDPOINT, reports completions out of
// order, and aborts at the first broken rule.
//
// It also has FI_HMEM, for the files that the tests' GPUs export as dma-bufs. What it writes to such memory stays in a
// shadow until it next reads from the device, as a posted write may on PCIe. STRICT_DEVICE_MEMORY makes it `absent`,
// `refused` at registration, `misplaced` by a page, or `lost` for all but the first read.
#include "wrapper.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>

#define REQUIRE(rule) ((rule) ? (void)0 : (fprintf(stderr, "strict libfabric: not %s\n", #rule), abort()))

enum { DEMANDS = FI_MR_LOCAL | FI_MR_ENDPOINT };

// A write to device memory tells its target where it has gone, in place of the caller's data.
union landing {
    uint64_t data;
    struct { uint64_t signal : 13, offset : 25, bytes : 22, slot : 4; };
};

// Tests read these.
atomic_size_t strict_registrations, strict_written_bytes, strict_device_bytes;

struct region {
    struct fid_mr mr, *real;
    struct region *next;
    struct fid *domain, *endpoint;
    const char *start, *end;
    uint64_t access;
    bool enabled, closing;
    size_t transfers;
    // Only for device memory. Its slot is the upper half of its key.
    char *device, *shadow;
    size_t slot, reads, posted;
    union landing writes[1024];
};

// What a provider might keep in the caller's context. It fills all of it.
struct context {
    struct region *region;
    struct context *self[7];
};
_Static_assert(sizeof(struct context) == sizeof(struct fi_context2), "a context is filled");

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct region *regions, *slots[16];
static _Thread_local bool has_refused_cuda;

static bool device_memory_is(const char *state) { return !strcmp(getenv("STRICT_DEVICE_MEMORY") ?: "", state); }

// Makes the posted writes visible, and returns where the real provider finds that part of a region.
static char *read_region(struct region *region, const char *start, size_t bytes) {
    if (!region->device) return (char *)start;
    for (size_t index = 0; index < region->posted; index++) {
        union landing write = region->writes[index];
        memcpy(region->device + write.offset, region->shadow + write.offset, write.bytes);
    }
    region->posted = 0;
    return memcpy(region->shadow + (start - region->start), region->device + (start - region->start), bytes);
}

static void post_write(struct region *region, union landing write) {
    REQUIRE(region->posted < sizeof region->writes / sizeof write);
    region->writes[region->posted++] = write;
    strict_device_bytes += write.bytes;
}

// Returns `wanted` if it is open.
static struct region *find(const void *wanted) {
    pthread_mutex_lock(&lock);
    struct region *region = regions;
    while (region && region != wanted) region = region->next;
    pthread_mutex_unlock(&lock);
    return region;
}

static int region_close(struct fid *fid) {
    struct region *region = (struct region *)fid, **link = &regions;
    REQUIRE(region->transfers == 0 || region->closing);
    pthread_mutex_lock(&lock);
    while (*link != region) link = &(*link)->next;
    *link = region->next;
    slots[region->slot] = NULL;
    pthread_mutex_unlock(&lock);
    // The region itself stays, for contexts that still name it.
    int status = fi_close(&region->real->fid);
    size_t within = (uintptr_t)region->device % 4096, bytes = region->end - region->start;
    if (region->device) munmap(region->device - within, within + bytes), munmap(region->shadow, bytes);
    return status;
}

static int region_bind(struct fid *fid, struct fid *endpoint, uint64_t flags) {
    struct region *region = (struct region *)fid;
    REQUIRE(endpoint->fclass == FI_CLASS_EP && flags == 0 && !region->endpoint);
    region->endpoint = endpoint;
    return 0;
}

static int region_control(struct fid *fid, int command, void *argument) {
    struct region *region = (struct region *)fid;
    REQUIRE(command == FI_ENABLE && !argument && region->endpoint);
    region->enabled = true;
    region->mr.mem_desc = region;
    region->mr.key = fi_mr_key(region->real) | (uint64_t)region->slot << 32;
    return 0;
}

static int region_open(struct fid *domain, const void *start, size_t bytes, uint64_t access, uint64_t offset,
                       uint64_t key, uint64_t flags, struct fid_mr **out, void *context) {
    static struct fi_ops ops = {
        .size = sizeof ops, .close = region_close, .bind = region_bind, .control = region_control};
    REQUIRE(start && bytes > 0 && offset == 0 && flags == 0 && key <= UINT32_MAX);
    // As if the provider used some keys itself.
    if (key % 5 == 0) return -FI_ENOKEY;

    struct fid_mr *real;
    int status = ORIGINAL(((struct fid_domain *)domain)->mr).reg(domain, start, bytes, access, 0, key, 0, &real, NULL);
    if (status) return status;
    struct region *region = calloc(1, sizeof *region);
    *region = (struct region){.mr = {.fid = {FI_CLASS_MR, context, &ops}, .key = FI_KEY_NOTAVAIL},
                              .real = real,
                              .domain = domain,
                              .start = start,
                              .end = (const char *)start + bytes,
                              .access = access};
    pthread_mutex_lock(&lock);
    region->next = regions;
    regions = region;
    pthread_mutex_unlock(&lock);
    strict_registrations++;
    *out = &region->mr;
    return 0;
}

static int device_region_open(struct fid *domain, const struct fi_mr_attr *attr, uint64_t flags, struct fid_mr **out) {
    const struct dmabuf *memory = (const void *)attr->mr_iov;
    size_t within = memory->offset % 4096, shift = device_memory_is("misplaced") ? 4096 : 0, slot = 1;
    struct stat file;
    REQUIRE(flags == DMABUF && attr->iov_count == 1 && (attr->iface == FI_HMEM_CUDA || attr->iface == FI_HMEM_ZE));
    REQUIRE((uintptr_t)memory->base_addr % 4096 == 0 && memory->len <= 1 << 25);
    REQUIRE(!fstat(memory->fd, &file) && memory->offset + memory->len <= (size_t)file.st_size);
    if (device_memory_is("refused")) return -FI_ENOSYS;

    char *shadow = mmap(NULL, memory->len, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    int status = region_open(domain, shadow, memory->len, attr->access, 0, attr->requested_key, 0, out, attr->context);
    if (status) return munmap(shadow, memory->len), status;
    struct region *region = (struct region *)*out;
    char *pages = mmap(NULL, within + memory->len, PROT_READ | PROT_WRITE, MAP_SHARED, memory->fd, memory->offset - within + shift);
    region->start = memory->base_addr + memory->offset, region->end = region->start + memory->len;
    region->device = pages + within, region->shadow = shadow;
    pthread_mutex_lock(&lock);
    while (slots[slot]) REQUIRE(++slot < 16);
    slots[region->slot = slot] = region;
    pthread_mutex_unlock(&lock);
    return 0;
}

static struct region *begin(struct fid_ep *endpoint, const char *start, size_t bytes, void *descriptor, uint64_t access,
                  struct context *context) {
    struct region *region = find(descriptor);
    REQUIRE(region && region->enabled && region->endpoint == &endpoint->fid && (region->access & access));
    REQUIRE(region->start <= start && start + bytes <= region->end);
    REQUIRE(context && context->self[0] != context);
    region->transfers++;
    context->region = region;
    for (size_t word = 0; word < 7; word++) context->self[word] = context;
    return region;
}

static void end(struct context *context) {
    for (size_t word = 0; word < 7; word++) REQUIRE(context->self[word] == context);
    context->region->transfers--;
    *context = (struct context){0};
}

static ssize_t posted(ssize_t status, void *context) {
    if (status) end(context);
    return status;
}

static ssize_t send(struct fid_ep *endpoint, const void *start, size_t bytes, void *descriptor, fi_addr_t peer,
                    void *context) {
    begin(endpoint, start, bytes, descriptor, FI_SEND, context);
    return posted(ORIGINAL(endpoint->msg).send(endpoint, start, bytes, NULL, peer, context), context);
}

static ssize_t send_message(struct fid_ep *endpoint, const struct fi_msg *message, uint64_t flags) {
    struct fi_msg plain = *message;
    plain.desc = NULL;
    REQUIRE(message->iov_count == 1);
    begin(endpoint, plain.msg_iov->iov_base, plain.msg_iov->iov_len, *message->desc, FI_SEND, plain.context);
    return posted(ORIGINAL(endpoint->msg).sendmsg(endpoint, &plain, flags), plain.context);
}

static ssize_t receive(struct fid_ep *endpoint, void *start, size_t bytes, void *descriptor, fi_addr_t peer,
                       void *context) {
    begin(endpoint, start, bytes, descriptor, FI_RECV, context);
    return posted(ORIGINAL(endpoint->msg).recv(endpoint, start, bytes, NULL, peer, context), context);
}

static ssize_t write_with_data(struct fid_ep *endpoint, const void *start, size_t bytes, void *descriptor,
                               uint64_t data, fi_addr_t peer, uint64_t address, uint64_t key, void *context) {
    REQUIRE(data <= UINT32_MAX && key != FI_KEY_NOTAVAIL);
    start = read_region(begin(endpoint, start, bytes, descriptor, FI_WRITE, context), start, bytes);
    if (key >> 32) {
        REQUIRE(data < 1 << 13);
        data = (union landing){.signal = data, .offset = address, .bytes = bytes, .slot = key >> 32}.data;
    }
    ssize_t status =
        ORIGINAL(endpoint->rma).writedata(endpoint, start, bytes, NULL, data, peer, address, (uint32_t)key, context);
    if (!status) strict_written_bytes += bytes;
    return posted(status, context);
}

// It takes only reads from the endpoint's own memory.
static ssize_t read_own(struct fid_ep *endpoint, void *start, size_t bytes, void *descriptor, fi_addr_t peer,
                        uint64_t address, uint64_t key, void *context) {
    struct region *to = begin(endpoint, start, bytes, descriptor, FI_READ, context), *from = slots[key >> 32];
    if (from && from->reads > 0 && device_memory_is("lost")) return posted(-FI_EIO, context);
    if (from) REQUIRE(from->access & FI_REMOTE_READ), read_region(from, from->start + address, bytes);
    size_t offset = (char *)start - to->start;
    if (to->device) start = to->shadow + offset;
    ssize_t status = ORIGINAL(endpoint->rma).read(endpoint, start, bytes, NULL, peer, address, (uint32_t)key, context);
    if (!status && from) from->reads++;
    if (!status && to->device) post_write(to, (union landing){.offset = offset, .bytes = bytes});
    return posted(status, context);
}

static int set_option(fid_t endpoint, int level, int name, const void *value, size_t bytes) {
    REQUIRE(endpoint && level == FI_OPT_ENDPOINT && name == CUDA_API_PERMITTED && bytes == sizeof(bool));
    has_refused_cuda = !*(const bool *)value;
    return 0;
}

// efa would copy with CUDA's calls, unless it is told not to before this.
static int enable_for_devices(struct fid *endpoint, int command, void *argument) {
    REQUIRE(has_refused_cuda);
    has_refused_cuda = false;
    return ORIGINAL(endpoint->ops).control(endpoint, command, argument);
}

// Like cxi, refuses while regions are bound.
static int endpoint_close(struct fid *endpoint) {
    bool bound = false;
    pthread_mutex_lock(&lock);
    for (struct region *region = regions; region; region = region->next)
        if (region->endpoint == endpoint) bound = region->closing = true;
    pthread_mutex_unlock(&lock);
    return bound ? -FI_EBUSY : ORIGINAL(endpoint->ops).close(endpoint);
}

static int endpoint_open(struct fid_domain *domain, struct fi_info *info, struct fid_ep **out, void *context) {
    uint64_t devices = info->caps & FI_HMEM;
    info->domain_attr->mr_mode &= ~DEMANDS, info->caps ^= devices;
    int status = ORIGINAL(domain->ops).endpoint(domain, info, out, context);
    info->domain_attr->mr_mode |= DEMANDS, info->caps ^= devices;
    if (status) return status;
    OWN_TABLE((*out)->msg);
    OWN_TABLE((*out)->rma);
    OWN_TABLE((*out)->fid.ops);
    (*out)->msg->send = send;
    (*out)->msg->sendmsg = send_message;
    (*out)->msg->recv = receive;
    // Writes arrive in any order, so one without data could never be known to have arrived.
    (*out)->rma->write = NULL;
    (*out)->rma->writedata = write_with_data;
    (*out)->rma->read = read_own;
    (*out)->fid.ops->close = endpoint_close;
    if (!devices) return 0;
    OWN_TABLE((*out)->ops);
    (*out)->ops->setopt = set_option;
    (*out)->fid.ops->control = enable_for_devices;
    return 0;
}

static ssize_t queue_read(struct fid_cq *queue, void *room, size_t most) {
    struct fi_cq_data_entry *entries = room;
    ssize_t count = ORIGINAL(queue->ops).read(queue, entries, most);
    for (ssize_t index = 0; index < count; index++) {
        union landing write = {entries[index].data};
        if (!(entries[index].flags & FI_REMOTE_WRITE)) {
            end(entries[index].op_context);
        } else if (write.slot) {
            if (slots[write.slot]) post_write(slots[write.slot], write);
            entries[index].data = write.signal;
        }
    }
    for (ssize_t index = 0; index < count / 2; index++) {
        struct fi_cq_data_entry first = entries[index];
        entries[index] = entries[count - 1 - index];
        entries[count - 1 - index] = first;
    }
    return count;
}

static ssize_t queue_read_error(struct fid_cq *queue, struct fi_cq_err_entry *entry, uint64_t flags) {
    ssize_t count = ORIGINAL(queue->ops).readerr(queue, entry, flags);
    if (count > 0 && entry->op_context) end(entry->op_context);
    return count;
}

static int queue_open(struct fid_domain *domain, struct fi_cq_attr *attributes, struct fid_cq **out,
                      void *context) {
    REQUIRE(attributes->format == FI_CQ_FORMAT_DATA);
    int status = ORIGINAL(domain->ops).cq_open(domain, attributes, out, context);
    if (status) return status;
    OWN_TABLE((*out)->ops);
    (*out)->ops->read = queue_read;
    (*out)->ops->readerr = queue_read_error;
    return 0;
}

static int domain_close(struct fid *domain) {
    pthread_mutex_lock(&lock);
    for (struct region *region = regions; region; region = region->next) REQUIRE(region->domain != domain);
    pthread_mutex_unlock(&lock);
    return ORIGINAL(domain->ops).close(domain);
}

static int domain_open(struct fid_fabric *fabric, struct fi_info *info, struct fid_domain **out, void *context) {
    uint64_t devices = info->caps & FI_HMEM;
    info->domain_attr->mr_mode &= ~DEMANDS, info->caps ^= devices;
    int status = ORIGINAL(fabric->ops).domain(fabric, info, out, context);
    info->domain_attr->mr_mode |= DEMANDS, info->caps ^= devices;
    if (status) return status;
    OWN_TABLE((*out)->ops);
    OWN_TABLE((*out)->mr);
    OWN_TABLE((*out)->fid.ops);
    (*out)->ops->endpoint = endpoint_open;
    (*out)->ops->cq_open = queue_open;
    (*out)->mr->reg = region_open;
    (*out)->mr->regattr = devices ? device_region_open : NULL;
    (*out)->fid.ops->close = domain_close;
    return 0;
}

int fi_getinfo(uint32_t version, const char *node, const char *service, uint64_t flags,
               const struct fi_info *hints, struct fi_info **out) {
    int accepted = DEMANDS | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_HMEM;
    REQUIRE((hints->domain_attr->mr_mode & accepted) == accepted && (hints->mode & FI_CONTEXT2));
    if (hints->ep_attr->type != FI_EP_RDM) return -FI_ENODATA;
    struct fi_info plain = *hints;
    uint64_t devices = hints->caps & FI_HMEM;
    REQUIRE(!devices || version >= FI_VERSION(1, 20));
    if (devices && device_memory_is("absent")) return -FI_ENODATA;
    plain.caps ^= devices;
    int status = REAL(fi_getinfo, "FABRIC_1.3")(version, node, service, flags, &plain, out);
    for (struct fi_info *info = status ? NULL : *out; info; info = info->next) {
        info->caps |= devices;
        info->mode |= FI_CONTEXT2;
        info->domain_attr->mr_mode |= DEMANDS;
    }
    return status;
}
