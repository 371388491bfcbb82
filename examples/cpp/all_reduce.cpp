// Sums a vector over all ranks, with oneCCL's C++ API. The ranks meet through MPI.
//
//   mpicxx all_reduce.cpp -I PREFIX/include -L PREFIX/lib -Wl,-rpath,PREFIX/lib -lccl -o all_reduce
//   mpirun -n 2 ./all_reduce
#include <mpi.h>

#include <iostream>
#include <oneapi/ccl.hpp>
#include <vector>

static ccl::communicator join() {
    int rank, size;
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);

    ccl::kvs::address_type address;
    if (rank == 0) address = ccl::create_main_kvs()->get_address();
    MPI_Bcast(address.data(), ccl::kvs::address_max_size, MPI_BYTE, 0, MPI_COMM_WORLD);
    return ccl::create_communicator(size, rank, ccl::create_kvs(address));
}

int main() {
    MPI_Init(nullptr, nullptr);
    const ccl::communicator comm = join();

    std::vector<int> values(1024, comm.rank() + 1);
    ccl::event summed =
        ccl::allreduce(values.data(), values.data(), values.size(), ccl::reduction::sum, comm);
    // Compute something else here.
    summed.wait();
    std::cout << "rank " << comm.rank() << ": 1 + ... + " << comm.size() << " = " << values.back() << "\n";

    MPI_Finalize();
    return values.back() != comm.size() * (comm.size() + 1) / 2;
}
