// A libfabric.so.1 that makes the real one, at REAL_LIBRARY, as demanding as efa and cxi together.
//
// It has no connected endpoints, asks for FI_CONTEXT2, FI_MR_LOCAL and FI_MR_ENDPOINT, reports completions out of
// order, and aborts at the first broken rule.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <rdma/fi_rma.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>

#define REQUIRE(rule) ((rule) ? (void)0 : (fprintf(stderr, "strict libfabric: not %s\n", #rule), abort()))
#define REAL(name, version) ((typeof(&name))dlvsym(dlopen(REAL_LIBRARY, RTLD_NOW), #name, version))

// Gives an object a copy of one of its tables, with the original behind it.
#define OWN_TABLE(table)                                                                                     \
    do {                                                                                                     \
        typeof(table) copies = calloc(2, sizeof *(table));                                                   \
        copies[0] = copies[1] = *(table);                                                                    \
        (table) = copies;                                                                                    \
    } while (0)
#define ORIGINAL(table) ((table)[1])

enum { DEMANDS = FI_MR_LOCAL | FI_MR_ENDPOINT };

// Tests read these.
atomic_size_t strict_registrations, strict_written_bytes;

struct region {
    struct fid_mr mr, *real;
    struct region *next;
    struct fid *domain, *endpoint;
    const char *start, *end;
    uint64_t access;
    bool enabled, closing;
    size_t transfers;
};

// What a provider might keep in the caller's context. It fills all of it.
struct context {
    struct region *region;
    struct context *self[7];
};
_Static_assert(sizeof(struct context) == sizeof(struct fi_context2), "a context is filled");

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct region *regions;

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
    pthread_mutex_unlock(&lock);
    // The region itself stays, for contexts that still name it.
    return fi_close(&region->real->fid);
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
    region->mr.key = fi_mr_key(region->real);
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

static void begin(struct fid_ep *endpoint, const char *start, size_t bytes, void *descriptor, uint64_t access,
                  struct context *context) {
    struct region *region = find(descriptor);
    REQUIRE(region && region->enabled && region->endpoint == &endpoint->fid && (region->access & access));
    REQUIRE(region->start <= start && start + bytes <= region->end);
    REQUIRE(context && context->self[0] != context);
    region->transfers++;
    context->region = region;
    for (size_t word = 0; word < 7; word++) context->self[word] = context;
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
    begin(endpoint, start, bytes, descriptor, FI_WRITE, context);
    ssize_t status = ORIGINAL(endpoint->rma).writedata(endpoint, start, bytes, NULL, data, peer, address, key, context);
    if (!status) strict_written_bytes += bytes;
    return posted(status, context);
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
    info->domain_attr->mr_mode &= ~DEMANDS;
    int status = ORIGINAL(domain->ops).endpoint(domain, info, out, context);
    info->domain_attr->mr_mode |= DEMANDS;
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
    (*out)->fid.ops->close = endpoint_close;
    return 0;
}

static ssize_t queue_read(struct fid_cq *queue, void *room, size_t most) {
    struct fi_cq_data_entry *entries = room;
    ssize_t count = ORIGINAL(queue->ops).read(queue, entries, most);
    for (ssize_t index = 0; index < count; index++)
        if (!(entries[index].flags & FI_REMOTE_WRITE)) end(entries[index].op_context);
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
    info->domain_attr->mr_mode &= ~DEMANDS;
    int status = ORIGINAL(fabric->ops).domain(fabric, info, out, context);
    info->domain_attr->mr_mode |= DEMANDS;
    if (status) return status;
    OWN_TABLE((*out)->ops);
    OWN_TABLE((*out)->mr);
    OWN_TABLE((*out)->fid.ops);
    (*out)->ops->endpoint = endpoint_open;
    (*out)->ops->cq_open = queue_open;
    (*out)->mr->reg = region_open;
    (*out)->fid.ops->close = domain_close;
    return 0;
}

int fi_fabric(struct fi_fabric_attr *attributes, struct fid_fabric **out, void *context) {
    int status = REAL(fi_fabric, "FABRIC_1.1")(attributes, out, context);
    if (status) return status;
    OWN_TABLE((*out)->ops);
    (*out)->ops->domain = domain_open;
    return 0;
}

int fi_getinfo(uint32_t version, const char *node, const char *service, uint64_t flags,
               const struct fi_info *hints, struct fi_info **out) {
    int accepted = DEMANDS | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_HMEM;
    REQUIRE((hints->domain_attr->mr_mode & accepted) == accepted && (hints->mode & FI_CONTEXT2));
    if (hints->ep_attr->type != FI_EP_RDM) return -FI_ENODATA;
    int status = REAL(fi_getinfo, "FABRIC_1.3")(version, node, service, flags, hints, out);
    for (struct fi_info *info = status ? NULL : *out; info; info = info->next) {
        info->mode |= FI_CONTEXT2;
        info->domain_attr->mr_mode |= DEMANDS;
    }
    return status;
}

uint32_t fi_version(void) { return REAL(fi_version, "FABRIC_1.0")(); }
const char *fi_strerror(int code) { return REAL(fi_strerror, "FABRIC_1.0")(code); }
struct fi_info *fi_dupinfo(const struct fi_info *info) { return REAL(fi_dupinfo, "FABRIC_1.3")(info); }
void fi_freeinfo(struct fi_info *info) { REAL(fi_freeinfo, "FABRIC_1.3")(info); }
