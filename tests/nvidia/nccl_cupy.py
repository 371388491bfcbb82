"""CuPy's two interfaces to NCCL, with two ranks on GPU 0. NumPy works out the right results."""

import socket

import cupy
import cupyx.distributed
import numpy
from cupy.cuda import nccl
from nccl_cases import PEER, RANK, from_rank_0, noting, run

FLOAT, SUM = nccl.NCCL_FLOAT32, nccl.NCCL_SUM

# One for each route that data takes.
COUNTS = (6, 3 << 19)

assert_array_equal = noting(numpy.testing.assert_array_equal)


def inputs(count):
    return numpy.random.default_rng(count).integers(1, 9, (2, count)).astype("f")


def join(name):
    return nccl.NcclCommunicator(2, from_rank_0(name, nccl.get_unique_id), RANK)


def add(comm, array, stream=0):
    comm.allReduce(array.data.ptr, array.data.ptr, array.size, FLOAT, SUM, stream)


def a_cpu_rank_joins_a_gpu_rank():
    """It comes first, while neither has a CUDA context."""
    comm = join("mixed")
    for count in COUNTS:
        both = inputs(count)
        result = both[RANK].copy()
        if RANK == 0:
            add(comm, array := cupy.asarray(result))
            result = array.get()
        else:
            comm.allReduce(result.ctypes.data, result.ctypes.data, count, FLOAT, SUM, 0)
        assert_array_equal(result, both.sum(0))
    comm.destroy()


def each_kind_of_stream():
    comm = join("streams")
    assert (comm.rank_id(), comm.size(), comm.device_id()) == (RANK, 2, 0)
    kinds = cupy.cuda.Stream
    for stream in (kinds.null, kinds.ptds, kinds(), kinds(non_blocking=True)):
        for count in COUNTS:
            with stream:
                array = cupy.asarray((both := inputs(count))[RANK])
                add(comm, array, stream.ptr)
                assert_array_equal(array.get(), both.sum(0))
                array.set(both[RANK])
                comm.bcast(array.data.ptr, count, FLOAT, 1, stream.ptr)
                assert_array_equal(array.get(), both[1])
    comm.check_async_error()
    comm.destroy()


def one_thread_drives_two_ranks():
    comms = nccl.NcclCommunicator.initAll([0, 0])
    apart = [cupy.cuda.Stream(non_blocking=True) for _ in comms]
    for streams in ([cupy.cuda.Stream.null] * 2, apart):
        for count in COUNTS:
            arrays = [cupy.asarray(row) for row in inputs(count)]
            cupy.cuda.Device().synchronize()
            nccl.groupStart()
            for comm, array, stream in zip(comms, arrays, streams, strict=True):
                add(comm, array, stream.ptr)
            nccl.groupEnd()
            cupy.cuda.Device().synchronize()
            for array in arrays:
                assert_array_equal(array.get(), inputs(count).sum(0))
    for comm in comms:
        comm.destroy()


def an_abort_lets_the_stream_go_on():
    comm = join("abandoned")

    def call_alone_and_abort():
        array, stream = cupy.asarray(inputs(COUNTS[0])[0]), cupy.cuda.Stream(non_blocking=True)
        cupy.cuda.Device().synchronize()
        for _ in range(2):
            add(comm, array, stream.ptr)
        assert_array_equal(stream.done, False)
        comm.abort()
        stream.synchronize()
        return b""

    from_rank_0("aborted", call_alone_and_abort)
    if RANK == 1:
        numpy.testing.assert_raises(nccl.NcclError, comm.check_async_error)
        comm.destroy()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return b"%d" % server.getsockname()[1]


def distributed():
    group = cupyx.distributed.init_process_group(2, RANK, port=int(from_rank_0("port", free_port)))
    try:
        for count in COUNTS:
            each_call_of(group, count)
        group.barrier()
    finally:
        group.stop()


def each_call_of(group, count):
    both, half = inputs(count), count // 2
    own, halves = cupy.asarray(both[RANK]), both.reshape(2, 2, half)

    def gives(expected, call, source, *arguments):
        output = cupy.zeros(expected.shape, "f")
        call(source, output, *arguments)
        assert_array_equal(output.get(), expected, err_msg=call.__name__)

    gives(both.max(0), group.all_reduce, own, "max")
    gives(both.sum(0) * RANK, group.reduce, own, 1)
    gives(both, group.all_gather, own, count)
    gives(halves.sum(0)[RANK], group.reduce_scatter, own, half)
    gives(halves[:, RANK], group.all_to_all, own.reshape(2, half))
    gives(halves[1, RANK], group.scatter, own.reshape(2, half), 1)
    gives(both * PEER, group.gather, own, 0)
    gives(both[PEER], group.send_recv, own, PEER)
    group.broadcast(own, 1)
    assert_array_equal(own.get(), both[1])


if __name__ == "__main__":
    raw = [each_kind_of_stream, one_thread_drives_two_ranks, an_abort_lets_the_stream_go_on]
    run([a_cpu_rank_joins_a_gpu_rank, distributed, *raw])
