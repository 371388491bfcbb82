"""Makes a communicator from mpi4py's: mpirun -n 2 python with_mpi4py.py"""

import numpy
from mpi4py import MPI

import oxccl

reversed_world = MPI.COMM_WORLD.Split(0, -MPI.COMM_WORLD.rank)
with oxccl.Communicator.from_mpi(reversed_world) as comm:
    ranks = numpy.empty(comm.size, "int64")
    comm.all_gather(numpy.array([MPI.COMM_WORLD.rank]), out=ranks)
    if comm.rank == 0:
        print(f"result: {comm.size} ranks, in the order {ranks.tolist()}")
