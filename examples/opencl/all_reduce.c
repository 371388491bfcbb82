/* Sums a buffer of SVM over all ranks, between two kernels in one OpenCL queue.
 *
 *   cc all_reduce.c -I PREFIX/include -L PREFIX/lib -Wl,-rpath,PREFIX/lib -lccl -lOpenCL -o all_reduce
 *   oxccl run -n 2 -- ./all_reduce
 */
#define CL_TARGET_OPENCL_VERSION 200
#include <CL/cl.h>
#include <oxccl.h>
#include <stdio.h>
#include <stdlib.h>

enum { COUNT = 1 << 16, MAX_PLATFORMS = 8 };

static const char *SOURCE = "kernel void fill(global int *x, int value) { x[get_global_id(0)] = value; }"
                            "kernel void scale(global int *x, int factor) { x[get_global_id(0)] *= factor; }";

/* Both APIs return 0 for success. */
#define CHECK(call) check(call, #call)
static void check(int status, const char *call) {
    if (status == 0) return;
    fprintf(stderr, "%s failed with %d\n", call, status);
    exit(1);
}

/* The first GPU, or else the first device of any kind. */
static cl_device_id find_device(void) {
    const cl_device_type types[] = {CL_DEVICE_TYPE_GPU, CL_DEVICE_TYPE_ALL};
    cl_platform_id platforms[MAX_PLATFORMS];
    cl_uint count;
    cl_device_id device;
    CHECK(clGetPlatformIDs(MAX_PLATFORMS, platforms, &count));
    for (int type = 0; type < 2; type++)
        for (cl_uint i = 0; i < count && i < MAX_PLATFORMS; i++)
            if (clGetDeviceIDs(platforms[i], types[type], 1, &device, NULL) == CL_SUCCESS) return device;
    fputs("there is no OpenCL device\n", stderr);
    exit(1);
}

static void launch(cl_command_queue queue, cl_program program, const char *name, int *data, int value) {
    const size_t items = COUNT;
    cl_int status;
    cl_kernel kernel = clCreateKernel(program, name, &status);
    check(status, "clCreateKernel");
    CHECK(clSetKernelArgSVMPointer(kernel, 0, data));
    CHECK(clSetKernelArg(kernel, 1, sizeof value, &value));
    CHECK(clEnqueueNDRangeKernel(queue, kernel, 1, NULL, &items, NULL, 0, NULL, NULL));
    CHECK(clReleaseKernel(kernel));
}

int main(void) {
    static int result[COUNT];
    onecclComm_t comm;
    int rank, size;
    CHECK(oxcclCommInitFromEnv(&comm));
    CHECK(onecclCommUserRank(comm, &rank));
    CHECK(onecclCommCount(comm, &size));

    cl_int status;
    cl_device_id device = find_device();
    cl_context context = clCreateContext(NULL, 1, &device, NULL, NULL, &status);
    check(status, "clCreateContext");
    cl_command_queue queue = clCreateCommandQueueWithProperties(context, device, NULL, &status);
    check(status, "clCreateCommandQueueWithProperties");
    cl_program program = clCreateProgramWithSource(context, 1, &SOURCE, NULL, &status);
    check(status, "clCreateProgramWithSource");
    CHECK(clBuildProgram(program, 1, &device, NULL, NULL, NULL));
    int *data = clSVMAlloc(context, CL_MEM_READ_WRITE, sizeof result, 0);
    check(data == NULL, "clSVMAlloc");
    void *stream;
    CHECK(oxcclStreamFromOpenCL(&stream, queue));

    /* None of these waits, and they run in this order. */
    launch(queue, program, "fill", data, rank + 1);
    CHECK(onecclAllReduce(data, data, COUNT, onecclInt32, onecclSum, comm, stream));
    launch(queue, program, "scale", data, 2);
    CHECK(clEnqueueSVMMemcpy(queue, CL_FALSE, result, data, sizeof result, 0, NULL, NULL));
    CHECK(clFinish(queue));

    /* A call that fails lets the queue go on, and says so here. */
    CHECK(onecclCommGetAsyncError(comm));
    int wrong = 0;
    for (int i = 0; i < COUNT; i++) wrong += result[i] != size * (size + 1);
    printf("rank %d: 2 * (1 + ... + %d) = %d\n", rank, size, result[0]);

    CHECK(onecclCommDestroy(comm));
    CHECK(oxcclStreamDestroy(stream));
    clSVMFree(context, data);
    CHECK(clReleaseProgram(program));
    CHECK(clReleaseCommandQueue(queue));
    CHECK(clReleaseContext(context));
    return wrong != 0;
}
