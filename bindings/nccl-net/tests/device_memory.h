// The driver's scenarios for device memory, which is that of cuda.c.

static void *cuda;
#define CU(name) ((int (*)())dlsym(cuda, #name))

// The device memory of a link. Each way starts at an odd place in an allocation of its own.
enum { MARGIN = 200 };
struct on_device {
    unsigned char *out, *in;
    void *regions[2];
};

// NCCL exports the one, and leaves the other to the plugin, as it does with NCCL_DMABUF_ENABLE=0.
static struct on_device register_device_memory(struct link link) {
    struct on_device memory;
    int file;
    OK(CU(cuMemAlloc_v2)(&memory.out, (size_t)ROOM) || CU(cuMemAlloc_v2)(&memory.in, (size_t)ROOM));
    OK(CU(cuMemGetHandleForAddressRange)(&file, memory.out, (size_t)ROOM, 1, (uint64_t)0));
    memory.out += MARGIN, memory.in += MARGIN;
    OK(NET(regMrDmaBuf(link.sender, memory.out, ROOM - MARGIN, CUDA, MARGIN, file, &memory.regions[0])));
    OK(close(file));
    OK(NET(regMr(link.receiver, memory.in, ROOM - MARGIN, CUDA, &memory.regions[1])));
    return memory;
}

static void release_device_memory(struct link link, struct on_device memory) {
    OK(NET(deregMr(link.sender, memory.regions[0])) || NET(deregMr(link.receiver, memory.regions[1])));
    OK(CU(cuMemFree_v2)(memory.out - MARGIN) || CU(cuMemFree_v2)(memory.in - MARGIN));
}

// Between each two of device memory, registered host memory and plain memory. NCCL calls no flush before it reads.
static void messages_use_device_memory(void) {
    static const size_t sizes[] = {0, 1, 4099, 70001, (2 << 20) + 3};
    static unsigned char plain[2][ROOM], copy[ROOM];
    int before = descriptors();
    struct link link = open_link(false);
    struct on_device memory = register_device_memory(link);
    unsigned char *outs[] = {memory.out, link.out, plain[0]}, *ins[] = {memory.in, link.in, plain[1]};
    for (size_t round = 0; round < 9 * sizeof sizes / sizeof *sizes; round++) {
        size_t from = round % 3, to = round / 3 % 3, size = sizes[round / 9];
        if (from && to) continue;
        filled(from ? outs[from] : copy, size, round);
        if (!from) OK(CU(cuMemcpyHtoD_v2)(memory.out, copy, size));
        memset(to ? ins[to] : copy, UNTOUCHED, size + 1);
        if (!to) OK(CU(cuMemcpyHtoD_v2)(memory.in, copy, size + 1));
        // One rank's message comes before its receive.
        void *receive = rank ? start_receive(link.receiver, ins[to], size + 1, false) : NULL;
        void *send = start_send(link.sender, outs[from], size);
        if (!rank) finish(send), usleep(1000), receive = start_receive(link.receiver, ins[to], size + 1, false);
        CHECK(finish(receive) == size && (!rank || finish(send) == size));
        if (!to) OK(CU(cuMemcpyDtoH_v2)(copy, memory.in, size + 1));
        CHECK(holds(to ? ins[to] : copy, size, round) && (to ? ins[to] : copy)[size] == UNTOUCHED);
    }
    void *request = (void *)1;
    if (version != 6) FAILS(try_receive(link.receiver, 1, memory.in, 8, &request), INVALID_USAGE, "the GPU polls");
    barrier();
    release_device_memory(link, memory);
    close_link(link);
    CHECK(descriptors() == before);
}

// The stand-in lets the registration's read through, and no other.
static void a_receive_that_cannot_be_flushed_fails(void) {
    for (size_t size = 10; size <= 100000; size *= 10000) {
        struct link link = open_link(false);
        struct on_device memory = register_device_memory(link);
        barrier();
        if (rank == 0) {
            void *request = start_receive(link.receiver, memory.in, size, false);
            CHECK(await(request, NULL) && strstr(last_warning, "cannot reach device memory"));
        } else {
            start_send(link.sender, link.out, size);
        }
        barrier();
        release_device_memory(link, memory);
        close_link(link);
    }
}
