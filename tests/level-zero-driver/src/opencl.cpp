#include "opencl.hpp"

#define CL_TARGET_OPENCL_VERSION 300
#include <CL/cl.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include "driver.hpp"

// The runtime is opened directly, so that what the application does with OpenCL changes nothing here.
#define CL(name) reinterpret_cast<decltype(&name)>(opencl_symbol(#name))
#define CHECKED(name, ...) check_status(CL(name)(__VA_ARGS__), #name)

namespace driver {

static void *opencl_symbol(const char *name) {
    static void *library = dlopen(OPENCL_RUNTIME, RTLD_LAZY);
    void *symbol = library ? dlsym(library, name) : nullptr;
    REQUIRE(symbol, "cannot load %s: %s", name, dlerror());
    return symbol;
}

static void check_status(cl_int status, const char *name) {
    REQUIRE(status == CL_SUCCESS, "%s failed with %d", name, status);
}

struct Runtime {
    cl_device_id device;
    cl_context context;
    cl_command_queue queue;

    Runtime() {
        cl_platform_id platform;
        cl_int status;
        CHECKED(clGetPlatformIDs, 1, &platform, nullptr);
        CHECKED(clGetDeviceIDs, platform, CL_DEVICE_TYPE_CPU, 1, &device, nullptr);
        context = CL(clCreateContext)(nullptr, 1, &device, nullptr, nullptr, &status);
        check_status(status, "clCreateContext");
        queue = CL(clCreateCommandQueueWithProperties)(context, device, nullptr, &status);
        check_status(status, "clCreateCommandQueueWithProperties");
    }
};

static const Runtime &runtime() {
    static const Runtime once;
    return once;
}

Program::Program(std::vector<uint32_t> words, std::string options)
    : words(std::move(words)), options(std::move(options)) {}

Program::~Program() {
    for (auto [name, kernel] : kernels)
        CL(clReleaseKernel)(kernel);
    if (program)
        CL(clReleaseProgram)(program);
}

// Compiling takes seconds and tests start many processes, so the first leaves a binary for the others.
void Program::compile() {
    auto [device, context, queue] = runtime();
    std::string source(reinterpret_cast<const char *>(words.data()), words.size() * sizeof words[0]);
    std::string path = CACHE_FOLDER "/" + std::to_string(std::hash<std::string>()(source + options));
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

void Program::run(const std::string &name, const std::vector<Argument> &arguments,
                  std::array<size_t, 3> items, std::array<size_t, 3> group_size) {
    if (!program)
        compile();
    cl_kernel &kernel = kernels[name];
    if (!kernel) {
        cl_int status;
        kernel = CL(clCreateKernel)(program, name.c_str(), &status);
        check_status(status, "clCreateKernel");
    }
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
    CHECKED(clEnqueueNDRangeKernel, runtime().queue, kernel, 3, nullptr, items.data(), group_size.data(), 0,
            nullptr, nullptr);
    CHECKED(clFinish, runtime().queue);
}

} // namespace driver
