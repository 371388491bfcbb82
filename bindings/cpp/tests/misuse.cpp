// It compiles, unless MISUSE is one of these numbers.
#include <ccl.hpp>

void misuse(const ccl::communicator& comm, int* numbers, float* floats, bool* flags) {
#if MISUSE == 1
    ccl::allreduce(flags, flags, 1, ccl::reduction::sum, comm);
#elif MISUSE == 2
    ccl::allreduce(numbers, floats, 1, ccl::reduction::sum, comm);
#elif MISUSE == 3
    ccl::barrier(comm, ccl::default_allreduce_attr);
#else
    ccl::allreduce(numbers, numbers, 1, ccl::reduction::sum, comm, ccl::default_allreduce_attr);
    ccl::allreduce(flags, floats, 1, ccl::datatype::uint8, ccl::reduction::max, comm);
#endif
}
