// Drives the plugin as NCCL does, in two processes.
//
//   driver PLUGIN VERSION works TEXT      runs every scenario; the log must hold TEXT
//   driver PLUGIN VERSION declines TEXT   `init` must fail, with TEXT in its warning
//   driver PLUGIN VERSION stages TEXT     with CUDA loaded, only host memory is offered
//   driver PLUGIN VERSION direct TEXT     runs the scenarios for device memory, and `loses` those in which it fails
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <dirent.h>
#include <dlfcn.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "interface.h"

enum { HOST = 1, CUDA = 2, DMABUF = 4, WARN = 2, MAX_REQUESTS = 32, HANDLE_BYTES = 128, UNTOUCHED = 0xee };
enum { INVALID_ARGUMENT = 4, INVALID_USAGE = 5, REMOTE_ERROR = 6 };

static int version, rank, bootstrap, memory_kinds = HOST;
static void *table, *context;
static size_t longest = 1 << 21;
static char last_warning[1024], last_info[1024];

#define CHECK(claim)                                                                                         \
    ((claim) ? (void)0                                                                                       \
             : (fprintf(stderr, "rank %d, line %d: not %s\nlast info: %s\nlast warning: %s\n", rank,         \
                        __LINE__, #claim, last_info, last_warning),                                          \
                _exit(1)))
#define OK(call) CHECK((call) == 0)
#define FAILS(call, code, text) CHECK((call) == (code) && strstr(last_warning, text))

#define V6 ((ncclNet_v6_t *)table)
#define V9 ((ncclNet_v9_t *)table)
#define V11 ((ncclNet_v11_t *)table)
#define BY_VERSION(v6, v9, v11) (version == 6 ? (v6) : version == 9 ? (v9) : (v11))
#define NET(call) BY_VERSION(V6->call, V9->call, V11->call)

static void keep_line(int level, unsigned long subsystems, const char *file, int line, const char *format, ...) {
    va_list arguments;
    (void)line;
    CHECK(subsystems && file);
    va_start(arguments, format);
    vsnprintf(level == WARN ? last_warning : last_info, sizeof last_info, format, arguments);
    va_end(arguments);
}

static int init(void) {
    return BY_VERSION(V6->init(keep_line), V9->init(keep_line), V11->init(&context, 7, NULL, keep_line, NULL));
}

static int try_listen(int device, void *handle, void **listener) {
    return BY_VERSION(V6->listen(device, handle, listener), V9->listen(device, handle, listener),
                      V11->listen(context, device, handle, listener));
}

static int try_connect(void *handle, void **comm) {
    return BY_VERSION(V6->connect(0, handle, comm), V9->connect(0, handle, comm, NULL),
                      V11->connect(context, 0, handle, comm, NULL));
}

static int try_accept(void *listener, void **comm) {
    return BY_VERSION(V6->accept(listener, comm), V9->accept(listener, comm, NULL), V11->accept(listener, comm, NULL));
}

static int try_send(void *comm, void *data, size_t size, void **request) {
    return BY_VERSION(V6->isend(comm, data, size, rank, NULL, request), V9->isend(comm, data, size, rank, NULL, request),
                      V11->isend(comm, data, size, rank, NULL, NULL, request));
}

static int try_receive(void *comm, int buffers, void *data, size_t size, void **request) {
    int tag = !rank, narrow = size;
    void *none = NULL;
    return BY_VERSION(V6->irecv(comm, buffers, &data, &narrow, &tag, &none, request),
                      V9->irecv(comm, buffers, &data, &size, &tag, &none, request),
                      V11->irecv(comm, buffers, &data, &size, &tag, &none, &none, request));
}

static void *start_send(void *comm, void *data, size_t size) {
    void *request = NULL;
    while (OK(try_send(comm, data, size, &request)), !request) usleep(50);
    return request;
}

// If the GPU polls the memory, NCCL says that the completion is optional.
static void *start_receive(void *comm, void *data, size_t size, bool is_watched) {
    for (;; usleep(50)) {
        void *request = (void *)(uintptr_t)is_watched;
        OK(try_receive(comm, 1, data, size, &request));
        if (request) return request;
    }
}

static int await(void *request, int *size) {
    for (int done;; usleep(50)) {
        int status = NET(test(request, &done, size));
        if (status || done) return status;
    }
}

static size_t finish(void *request) {
    int size = -1;
    OK(await(request, &size));
    return size;
}

static void swap(void *bytes, size_t size) {
    CHECK(write(bootstrap, bytes, size) == (ssize_t)size && recv(bootstrap, bytes, size, MSG_WAITALL) == (ssize_t)size);
}

static void barrier(void) { swap(&(char){0}, 1); }

// A connection each way, with memory that is registered with both.
enum { ROOM = 6 << 20 };
struct link {
    void *sender, *receiver, *regions[2];
    unsigned char *out, *in;
};

static struct link join(char *handle, void *listener) {
    struct link link = {0};
    for (; !link.sender || !link.receiver; usleep(50)) {
        if (!link.sender) OK(try_connect(handle, &link.sender));
        if (!link.receiver) OK(try_accept(listener, &link.receiver));
    }
    OK(NET(closeListen(listener)));
    link.out = mmap(NULL, 2 * ROOM, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    link.in = link.out + ROOM;
    OK(NET(regMr(link.sender, link.out, ROOM, HOST, &link.regions[0])));
    OK(NET(regMr(link.receiver, link.in, ROOM, HOST, &link.regions[1])));
    return link;
}

static struct link open_link(bool to_itself) {
    char handle[HANDLE_BYTES];
    void *listener, *comm = &comm;
    OK(try_listen(0, handle, &listener));
    OK(try_accept(listener, &comm));
    CHECK(!comm);
    if (!to_itself) swap(handle, sizeof handle);
    return join(handle, listener);
}

// In NCCL's order: the memory goes before the connections do.
static void release_memory(struct link link) {
    OK(NET(deregMr(link.sender, link.regions[0])));
    OK(NET(deregMr(link.receiver, link.regions[1])));
    munmap(link.out, 2 * ROOM);
}

static void close_link(struct link link) {
    release_memory(link);
    OK(NET(closeSend(link.sender)));
    OK(NET(closeRecv(link.receiver)));
}

static unsigned char pattern(size_t seed, size_t index) { return (index * 7 + (index >> 9) + seed) % 233; }

static void *filled(unsigned char *data, size_t size, size_t seed) {
    for (size_t index = 0; index < size; index++) data[index] = pattern(seed, index);
    return data;
}

static bool holds(const unsigned char *data, size_t size, size_t seed) {
    for (size_t index = 0; index < size; index++)
        if (data[index] != pattern(seed, index)) return false;
    return true;
}

// Whether the plugin must expect the GPU to poll a receive. The variables have only one value here.
static bool may_be_polled(bool is_marked) {
    bool has_marks = version != 6 && !getenv("NCCL_NET_OPTIONAL_RECV_COMPLETION");
    return has_marks ? is_marked : !getenv("NCCL_PROTO");
}

// Both ways at once, into a receive with `spare` bytes too many.
static void exchange(struct link link, size_t size, size_t spare, bool is_watched) {
    void *requests[2] = {NULL, start_receive(link.receiver, memset(link.in, UNTOUCHED, size + 1), size + spare, is_watched)};
    filled(link.out, size, size);
    for (int done[2] = {0, 0}, sizes[2]; !done[0] || !done[1]; usleep(50)) {
        if (!requests[0]) OK(try_send(link.sender, link.out, size, &requests[0]));
        for (int way = 0; way < 2; way++) {
            if (requests[way] && !done[way]) OK(NET(test(requests[way], &done[way], &sizes[way])));
            CHECK(!done[way] || sizes[way] == (int)size);
        }
        CHECK(done[1] || !may_be_polled(is_watched) || link.in[0] == UNTOUCHED);
    }
    CHECK(holds(link.in, size, size) && link.in[size] == UNTOUCHED);
}

#define CHECK_PROPERTIES(net, type, more)                                                                    \
    do {                                                                                                     \
        struct { type properties; char after; } room = {.after = 1};                                         \
        type *properties = memset(&room.properties, 0xff, sizeof room.properties);                           \
        OK(net->getProperties(0, properties));                                                               \
        CHECK(*properties->name && !properties->pciPath && properties->ptrSupport == memory_kinds);          \
        CHECK(properties->speed >= 10000 && properties->maxComms > 1000 && properties->maxRecvs == 1);       \
        CHECK(room.after == 1 && (more));                                                                    \
        FAILS(net->getProperties(1, properties), INVALID_ARGUMENT, "no device 1");                           \
    } while (0)
#define HAS_NO_OFFLOAD(net)                                                                                  \
    (!net->getDeviceMr && !net->irecvConsumed && !net->makeVDevice && !properties->netDeviceType &&          \
     !properties->forceFlush && properties->vProps.ndevs == 1 &&                                             \
     (longest = properties->maxP2pBytes) >= 1 << 21 && longest <= 1 << 30)

static void it_has_one_device(void) {
    int count;
    OK(NET(devices(&count)));
    CHECK(count == 1 && !strcmp(NET(name), "oxccl"));
    if (version == 6) CHECK_PROPERTIES(V6, ncclNetProperties_v6_t, V6->regMrDmaBuf);
    if (version == 9) CHECK_PROPERTIES(V9, ncclNetProperties_v9_t, HAS_NO_OFFLOAD(V9));
    if (version == 11)
        CHECK_PROPERTIES(V11, ncclNetProperties_v11_t,
                         HAS_NO_OFFLOAD(V11) && properties->maxMultiRequestSize == 1 && !V11->setNetAttr);
}

static void messages_have_any_size(void) {
    static const size_t sizes[] = {0, 1, 13, 4096, 16385, 70001, 1 << 21, (5 << 20) + 3};
    struct link link = open_link(false);
    for (size_t index = 0; index < sizeof sizes / sizeof *sizes && sizes[index] <= longest; index++) {
        exchange(link, sizes[index], 0, false);
        exchange(link, sizes[index], ROOM - sizes[index], false);
        exchange(link, sizes[index], 64, true);
    }
    void *request = &request;
    OK(NET(iflush(link.receiver, 1, (void **)&link.in, &(int){8}, link.regions + 1, &request)));
    CHECK(!request);
    close_link(link);
}

// The sender runs ahead of a late receiver, while another connection carries on.
static void a_backlog_keeps_its_order(void) {
    enum { MESSAGES = 5 * MAX_REQUESTS, SLOT = 1 << 15 };
    struct link link = open_link(false), other = open_link(false);
    void *requests[MESSAGES], *one_more;
    for (int started = 0, ended = 0; ended < MESSAGES; ended++) {
        if (rank == 1 && ended == 0) exchange(other, 100, 0, false);
        for (; started < MESSAGES && started < ended + MAX_REQUESTS; started++) {
            size_t offset = (size_t)started * SLOT, size = started % 4 ? started : SLOT;
            requests[started] = rank ? start_receive(link.receiver, link.in + offset, SLOT, started % 3 == 0)
                                     : start_send(link.sender, filled(link.out + offset, size, started), size);
        }
        if (ended == 0) {
            OK(rank ? try_receive(link.receiver, 1, link.in, 1, &one_more) : try_send(link.sender, link.out, 1, &one_more));
            CHECK(!one_more);
            if (rank == 0) exchange(other, 100, 0, false);
        }
        size_t size = finish(requests[ended]);
        CHECK(size == (size_t)(ended % 4 ? ended : SLOT) && (!rank || holds(link.in + ended * SLOT, size, ended)));
    }
    close_link(link);
    close_link(other);
}

static atomic_bool stop_registering;

static void *keep_registering(void *comm) {
    static char memory[1 << 16];
    for (void *region; !stop_registering; usleep(50)) {
        OK(NET(regMr(comm, memory, sizeof memory, HOST, &region)));
        OK(NET(deregMr(comm, region)));
    }
    return NULL;
}

static void another_thread_registers_meanwhile(void) {
    struct link link = open_link(false);
    pthread_t thread;
    OK(pthread_create(&thread, NULL, keep_registering, link.receiver));
    for (size_t size = 0; size < 50000; size += 1999) exchange(link, size, 0, false);
    stop_registering = true;
    OK(pthread_join(thread, NULL));
    close_link(link);
}

static int descriptors(void) {
    int count = 0;
    DIR *folder = opendir("/proc/self/fd");
    while (readdir(folder)) count++;
    closedir(folder);
    return count;
}

static void one_thread_connects_to_itself_and_leaks_nothing(void) {
    int before = descriptors();
    struct link link = open_link(true);
    exchange(link, 70000, 0, false);
    close_link(link);
    CHECK(descriptors() == before);
}

// NCCL just stops calling `connect`. Another communicator's connection goes on.
static void an_abort_while_connecting_leaks_nothing(void) {
    char handles[2][HANDLE_BYTES];
    void *listeners[2], *comm, *aborted;
    for (int index = 0; index < 2; index++) OK(try_listen(0, handles[index], &listeners[index]));
    OK(try_connect(handles[0], &comm));
    int before = descriptors();
    OK(V11->init(&aborted, 8, NULL, keep_line, NULL));
    OK(V11->connect(aborted, 0, handles[1], &comm, NULL));
    CHECK(!comm && descriptors() > before);
    OK(V11->finalize(aborted));
    CHECK(descriptors() == before);
    OK(NET(closeListen(listeners[1])));
    close_link(join(handles[0], listeners[0]));
}

// Versions before 11 say nothing of an abort, but its listener closes.
static void a_connection_that_an_abort_has_left_goes_with_the_next(void) {
    char handle[HANDLE_BYTES];
    void *listener, *comm;
    int before = descriptors();
    OK(try_listen(0, handle, &listener));
    OK(try_connect(handle, &comm));
    OK(NET(closeListen(listener)));
    CHECK(!comm && descriptors() > before);
    usleep(1100 * 1000);
    close_link(open_link(true));
    CHECK(descriptors() == before);
}

static void strangers_do_not_take_the_place_of_the_peer(void) {
    char handle[HANDLE_BYTES], noise[256] = "GET /";
    void *listener;
    int strangers[2];
    OK(try_listen(0, handle, &listener));
    // The port follows the handle's version and address.
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    address.sin_port = htons((unsigned char)handle[20] | (unsigned char)handle[21] << 8);
    for (int index = 0; index < 2; index++) {
        strangers[index] = socket(AF_INET, SOCK_STREAM, 0);
        OK(connect(strangers[index], (struct sockaddr *)&address, sizeof address));
    }
    CHECK(write(strangers[1], noise, sizeof noise) == sizeof noise);
    swap(handle, sizeof handle);
    struct link link = join(handle, listener);
    exchange(link, 100, 0, false);
    close_link(link);
    close(strangers[0]);
    close(strangers[1]);
}

static void misuse_is_explained(void) {
    char handle[HANDLE_BYTES];
    void *listener, *comm = NULL, *request = NULL;
    int status;
    FAILS(try_listen(-1, handle, &listener), INVALID_ARGUMENT, "no device -1");
    FAILS(try_connect(memset(handle, 'x', sizeof handle), &comm), INVALID_USAGE, "does not use this plugin");
    OK(try_listen(0, handle, &listener));
    OK(NET(closeListen(listener)));
    while (!(status = try_connect(handle, &comm))) usleep(50);
    FAILS(status, REMOTE_ERROR, "cannot connect to the peer at 127.0.0.1:");

    struct link link = open_link(false);
    FAILS(NET(regMr(link.sender, link.out, 8, CUDA, &request)), INVALID_ARGUMENT, "only host memory");
    FAILS(try_receive(link.receiver, 2, link.in, 8, &request), INVALID_ARGUMENT, "2 buffers");
    if (rank == 0) {
        await(start_send(link.sender, link.out, 100), NULL);
    } else {
        request = start_receive(link.receiver, memset(link.in, UNTOUCHED, 100), 99, false);
        FAILS(await(request, NULL), INVALID_USAGE, "connection with 127.0.0.1: a message is longer than its receive");
        CHECK(link.in[99] == UNTOUCHED);
    }
    barrier();
    close_link(link);
}

// A write to the memory after its release would be a crash.
static void an_abort_leaves_requests_pending(void) {
    struct link link = open_link(false);
    if (rank == 0) {
        int status, size;
        barrier();
        // The peer's send may have got through, but only as a whole.
        while (!(status = await(start_receive(link.receiver, link.in, ROOM, false), &size)))
            CHECK(size == 1 << 21 && holds(link.in, size, 2));
        FAILS(status, REMOTE_ERROR, "connection with 127.0.0.1");
        barrier();
        close_link(link);
        return;
    }
    void *request = start_receive(link.receiver, link.in, 1 << 20, false);
    start_send(link.sender, filled(link.out, 1 << 21, 2), 1 << 21);
    release_memory(link);
    FAILS(await(request, NULL), INVALID_USAGE, "deregistered while a request used it");
    OK(NET(closeSend(link.sender)));
    barrier();
    barrier();
    OK(NET(closeRecv(link.receiver)));
}

// It ends rank 1.
static void a_dead_peer_is_reported_after_its_last_message(void) {
    struct link link = open_link(false);
    if (rank == 1) {
        finish(start_send(link.sender, filled(link.out, 5000, 1), 5000));
        // The files of the shm provider would stay.
        if (strstr(last_info, "provider shm")) close_link(link);
        _exit(0);
    }
    void *last = start_receive(link.receiver, link.in, 5000, false);
    void *never = start_receive(link.receiver, link.in + 5000, 5000, false);
    FAILS(await(never, NULL), REMOTE_ERROR, "connection with 127.0.0.1: the peer has died");
    CHECK(finish(last) == 5000 && holds(link.in, 5000, 1));
    void *request = NULL;
    int status;
    while (!(status = try_send(link.sender, link.out, 1 << 21, &request)) && !request) usleep(50);
    FAILS(status ? status : await(request, NULL), REMOTE_ERROR, "connection with 127.0.0.1");
    close_link(link);
}

#include "device_memory.h"

static void *load(const char *path) {
    char symbol[32];
    void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    snprintf(symbol, sizeof symbol, "ncclNetPlugin_v%d", version);
    CHECK(library && (table = dlsym(library, symbol)));
    return library;
}

int main(int count, char **words) {
    int ends[2], status;
    CHECK(count == 5);
    version = atoi(words[2]);
    if (!strcmp(words[3], "declines")) {
        load(words[1]);
        CHECK(init() != 0 && strstr(last_warning, "NET/oxccl : the plugin cannot be used") && strstr(last_warning, words[4]));
        CHECK(context == NULL); /* NCCL's InfiniBand code would free it. */
        if (version == 11) OK(V11->finalize(context));
        return 0;
    }

    OK(socketpair(AF_UNIX, SOCK_STREAM, 0, ends));
    rank = fork() == 0;
    bootstrap = ends[rank];
    close(ends[!rank]);
    alarm(60 * atoi(getenv("TEST_SLOWDOWN") ?: "1"));
    if (strcmp(words[3], "works")) CHECK((cuda = dlopen("libcuda.so.1", RTLD_NOW)));
    if (cuda && strcmp(words[3], "stages")) memory_kinds = HOST | CUDA | DMABUF;
    // NCCL unloads the plugin with its last communicator, and loads it again for the next.
    for (int round = 0; round < 2; round++) {
        void *library = load(words[1]);
        OK(init());
        CHECK(strstr(last_info, "NET/oxccl : Using [0] libfabric ") && strstr(last_info, words[4]));
        if (round == 1) break;
        if (version == 11) OK(V11->finalize(context));
        OK(dlclose(library));
    }
    it_has_one_device();
    if (cuda) {
        if (!strcmp(words[3], "direct")) messages_use_device_memory();
        if (!strcmp(words[3], "loses")) a_receive_that_cannot_be_flushed_fails();
        struct link link = open_link(false);
        exchange(link, 70000, 0, false);
        close_link(link);
        CHECK(rank || (wait(&status) > 0 && status == 0));
        return 0;
    }
    messages_have_any_size();
    a_backlog_keeps_its_order();
    another_thread_registers_meanwhile();
    one_thread_connects_to_itself_and_leaks_nothing();
    if (version == 11) an_abort_while_connecting_leaks_nothing();
    if (version == 9) a_connection_that_an_abort_has_left_goes_with_the_next();
    strangers_do_not_take_the_place_of_the_peer();
    CHECK(!*last_warning || strstr(last_warning, "no device 1"));
    misuse_is_explained();
    an_abort_leaves_requests_pending();
    a_dead_peer_is_reported_after_its_last_message();
    CHECK(wait(&status) > 0 && status == 0);
}
