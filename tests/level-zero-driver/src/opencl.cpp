#include "opencl.hpp"

#define CL_TARGET_OPENCL_VERSION 300
#include <CL/cl.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <link.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <unistd.h>

#include "page_table.hpp"
#include "spinning.hpp"

// The runtime is opened directly, so that what the application does with OpenCL changes nothing here.
#define CL(name)                                                                                             \
    [] {                                                                                                     \
        static auto entry = reinterpret_cast<decltype(&name)>(opencl_symbol(#name));                         \
        return entry;                                                                                        \
    }()
#define CHECKED(name, ...) check_status(CL(name)(__VA_ARGS__), #name)

namespace driver {

// A process may exit with kernels running or queued, so the runtime must never shut down: its destructors
// free what a launch needs, and its finalizer waits for every queue. So it is loaded through a library that
// ignores __cxa_atexit, and its table of finalizers is emptied.
static void *open_runtime() {
    REQUIRE(dlopen(FOLDER "/libno_atexit.so", RTLD_LAZY | RTLD_DEEPBIND), "%s", dlerror());
    void *library = dlopen(OPENCL_RUNTIME, RTLD_LAZY);
    link_map *loaded;
    REQUIRE(library && dlinfo(library, RTLD_DI_LINKMAP, &loaded) == 0, "cannot load OpenCL: %s", dlerror());
    for (auto entry = loaded->l_ld; entry->d_tag != DT_NULL; entry++)
        if (entry->d_tag == DT_FINI_ARRAYSZ) {
            auto page = reinterpret_cast<void *>(uintptr_t(&entry->d_un) & -uintptr_t(getpagesize()));
            REQUIRE(mprotect(page, 1, PROT_READ | PROT_WRITE) == 0, "mprotect failed: %m");
            entry->d_un.d_val = 0;
        }
    return library;
}

static void *opencl_symbol(const char *name) {
    static void *library = open_runtime();
    void *symbol = dlsym(library, name);
    REQUIRE(symbol, "cannot load %s: %s", name, dlerror());
    return symbol;
}

static void check_status(cl_int status, const char *name) {
    REQUIRE(status == CL_SUCCESS, "%s failed with %d", name, status);
}

struct Runtime {
    cl_device_id device;
    cl_context context;

    Runtime() {
        cl_platform_id platform;
        cl_int status;
        CHECKED(clGetPlatformIDs, 1, &platform, nullptr);
        CHECKED(clGetDeviceIDs, platform, CL_DEVICE_TYPE_CPU, 1, &device, nullptr);
        context = CL(clCreateContext)(nullptr, 1, &device, nullptr, nullptr, &status);
        check_status(status, "clCreateContext");
    }
};

static const Runtime &runtime() {
    static const Runtime once;
    return once;
}

// Its kernels run on the calling thread, so one that spins takes no thread from the runtime's pool.
static cl_command_queue queue_of_this_thread() {
    constexpr cl_queue_properties THREAD_LOCAL_EXEC_ENABLE_INTEL = 1u << 31;
    static thread_local cl_command_queue queue = nullptr;
    if (!queue) {
        cl_queue_properties properties[] = {CL_QUEUE_PROPERTIES, THREAD_LOCAL_EXEC_ENABLE_INTEL, 0};
        cl_int status;
        auto [device, context] = runtime();
        queue = CL(clCreateCommandQueueWithProperties)(context, device, properties, &status);
        check_status(status, "clCreateCommandQueueWithProperties");
    }
    return queue;
}

Program::Program(std::vector<uint32_t> words, std::string options, uint64_t residency)
    : words(std::move(words)), options(std::move(options)), residency(residency) {}

Program::~Program() {
    for (auto [name, kernel] : idle_kernels)
        CL(clReleaseKernel)(kernel);
    if (program)
        CL(clReleaseProgram)(program);
}

// Compiling takes seconds and tests start many processes, so the first leaves a binary for the others.
void Program::compile() {
    auto [device, context] = runtime();
    std::string source(reinterpret_cast<const char *>(words.data()), words.size() * sizeof words[0]);
    std::string path = FOLDER "/cache/" + std::to_string(std::hash<std::string>()(source + options));
    int cache = open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666);
    REQUIRE(cache >= 0 && flock(cache, LOCK_EX) == 0, "cannot lock %s: %m", path.c_str());

    // The length comes last, so a file whose writer was killed counts as empty.
    size_t bytes = 0;
    bool is_cached = pread(cache, &bytes, sizeof bytes, 0) == sizeof bytes && bytes > 0;
    std::vector<unsigned char> binary(bytes);
    const unsigned char *start = binary.data();
    cl_int status;
    if (is_cached) {
        REQUIRE(pread(cache, binary.data(), bytes, sizeof bytes) == ssize_t(bytes), "%s is damaged",
                path.c_str());
        flock(cache, LOCK_UN);
        program = CL(clCreateProgramWithBinary)(context, 1, &device, &bytes, &start, nullptr, &status);
    } else {
        program = CL(clCreateProgramWithIL)(context, source.data(), source.size(), &status);
    }
    check_status(status, "creating a program");
    CHECKED(clBuildProgram, program, 1, &device, options.c_str(), nullptr, nullptr);
    if (!is_cached) {
        CHECKED(clGetProgramInfo, program, CL_PROGRAM_BINARY_SIZES, sizeof bytes, &bytes, nullptr);
        binary.resize(bytes);
        start = binary.data();
        CHECKED(clGetProgramInfo, program, CL_PROGRAM_BINARIES, sizeof start, &start, nullptr);
        REQUIRE(pwrite(cache, start, bytes, sizeof bytes) == ssize_t(bytes) &&
                    pwrite(cache, &bytes, sizeof bytes, 0) == sizeof bytes,
                "cannot write %s: %m", path.c_str());
    }
    close(cache);
}

void Program::set_page_table() {
    cl_int status;
    cl_kernel kernel = CL(clCreateKernel)(program, SET_PAGE_TABLE, &status);
    check_status(status, "clCreateKernel");
    const uint64_t *table = page_table();
    size_t one = 1;
    CHECKED(clSetKernelArg, kernel, 0, sizeof table, &table);
    CHECKED(clSetKernelArg, kernel, 1, sizeof residency, &residency);
    CHECKED(clEnqueueNDRangeKernel, queue_of_this_thread(), kernel, 1, nullptr, &one, &one, 0, nullptr,
            nullptr);
    CHECKED(clFinish, queue_of_this_thread());
    CHECKED(clReleaseKernel, kernel);
}

cl_kernel Program::take_kernel(const std::string &name) {
    std::lock_guard guard(lock);
    if (!program) {
        bool has_lookups = add_page_lookups(words);
        compile();
        if (has_lookups)
            set_page_table();
    }
    if (auto idle = idle_kernels.extract(name))
        return idle.mapped();
    cl_int status;
    cl_kernel kernel = CL(clCreateKernel)(program, name.c_str(), &status);
    check_status(status, "clCreateKernel");
    return kernel;
}

void Program::run(const std::string &name, const std::vector<Argument> &arguments,
                  std::array<size_t, 3> offset, std::array<size_t, 3> items,
                  std::array<size_t, 3> group_size) {
    cl_kernel kernel = take_kernel(name);
    for (cl_uint index = 0; index < arguments.size(); index++) {
        auto &[kind, bytes] = arguments[index];
        if (kind == Parameter::POINTER) {
            void *address;
            memcpy(&address, bytes.data(), sizeof address);
            CHECKED(clSetKernelArgSVMPointer, kernel, index, address);
        } else {
            CHECKED(clSetKernelArg, kernel, index, bytes.size(),
                    kind == Parameter::LOCAL ? nullptr : bytes.data());
        }
    }
    cl_command_queue queue = queue_of_this_thread();
    // Only a kernel of one work-group can wait safely, so the others run at full speed.
    std::optional<SharedCpu> sharing;
    if (items == group_size)
        sharing.emplace();
    CHECKED(clEnqueueNDRangeKernel, queue, kernel, 3, offset.data(), items.data(), group_size.data(), 0,
            nullptr, nullptr);
    CHECKED(clFinish, queue);
    sharing.reset();
    std::lock_guard guard(lock);
    idle_kernels.emplace(name, kernel);
}

} // namespace driver
