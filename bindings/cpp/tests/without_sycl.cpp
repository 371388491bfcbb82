// A file of a SYCL program that knows nothing of SYCL.
#include <oneapi/ccl.hpp>

ccl::event sum_without_sycl(int* data, std::size_t count, const ccl::communicator& comm,
                            const ccl::stream& stream) {
    return ccl::allreduce(data, data, count, ccl::reduction::sum, comm, stream);
}
