// The C++ API by its short name, in the dlopen mode.
#include <cstdlib>
#define OXCCL_DLOPEN_LIBRARY (std::getenv("ABSENT") ? "libabsent.so.2" : "libccl.so.2")

#include <ccl.hpp>
#include <iostream>

int main() try {
    const ccl::communicator comm = ccl::create_communicator(1, 0, ccl::create_main_kvs());
    const int input = 42;
    int sum = 0;
    ccl::allreduce(&input, &sum, 1, ccl::reduction::sum, comm).wait();
    std::cout << sum << "\n";
} catch (const ccl::exception &error) {
    std::cout << "caught: " << error.what() << "\n";
    return 1;
}
