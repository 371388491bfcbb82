"""CuPy's two interfaces to NCCL, with two ranks on GPU 0. NumPy works out the right results."""

import ctypes
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_size_t, c_void_p

import cupy
import cupyx.distributed
import numpy
from cupy.cuda import nccl
from nccl_cases import MEETING, PEER, RANK, from_rank_0, noting, run

FLOAT, SUM = nccl.NCCL_FLOAT32, nccl.NCCL_SUM
DEVICE_MEMORY = 2

# One for each route that data takes.
COUNTS = (6, 3 << 19)

assert_array_equal = noting(numpy.testing.assert_array_equal)
REMOTE_ERROR = 6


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


def a_call_on_pageable_memory_blocks_despite_a_context():
    comm = join("pageable")
    for count in COUNTS:
        add(comm, array := cupy.asarray((both := inputs(count))[RANK]))
        result = both[RANK].copy()
        time.sleep(0.05 * RANK)
        comm.allReduce(result.ctypes.data, result.ctypes.data, count, FLOAT, SUM, 0)
        assert_array_equal(result.copy(), both.sum(0))
        assert_array_equal(array.get(), both.sum(0))
    comm.destroy()


def a_group_spans_streams_that_wait_for_each_other():
    comm = join("spanning")
    for sending, receiving in (
        (cupy.cuda.Stream.null, cupy.cuda.Stream()),
        (cupy.cuda.Stream(), cupy.cuda.Stream()),
    ):
        for count in COUNTS:
            with sending:
                sent = cupy.asarray((both := inputs(count))[RANK])
            with receiving:
                received = cupy.zeros(count, "f")
                nccl.groupStart()
                comm.send(sent.data.ptr, count, FLOAT, PEER, sending.ptr)
                comm.recv(received.data.ptr, count, FLOAT, PEER, receiving.ptr)
                nccl.groupEnd()
                assert_array_equal(received.get(), both[PEER])
            sending.synchronize()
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


def a_graph_records_the_first_call():
    comm = join("graphs")
    with cupy.cuda.Stream(non_blocking=True) as stream:
        for count in COUNTS:
            array, both = cupy.empty(count, "f"), inputs(count)
            stream.begin_capture()
            add(comm, array, stream.ptr)
            graph = stream.end_capture()
            for step in range(1, 4):
                array.set(both[RANK] * step)
                graph.launch(stream)
                add(comm, array, stream.ptr)
                graph.launch(stream)
                assert_array_equal(array.get(), 4 * step * both.sum(0))
    del graph
    comm.destroy()


def only_its_own_abort_lets_a_stream_go_on():
    comm, array = join("abandoned"), cupy.asarray(inputs(COUNTS[0])[0])
    stream = cupy.cuda.Stream(non_blocking=True)
    # The first collective waits for the peer.
    add(comm, array)
    cupy.cuda.Device().synchronize()

    def call_alone():
        for _ in range(2):
            add(comm, array, stream.ptr)
        return b""

    from_rank_0("called", call_alone)
    if RANK == 0:
        with numpy.testing.assert_raises(nccl.NcclError):
            for _ in range(500):
                comm.check_async_error()
                time.sleep(0.01)
        time.sleep(0.3)
        assert_array_equal(stream.done, False, err_msg="the stream has gone on after a failure")
    comm.abort()
    stream.synchronize()


def an_abort_or_a_destroy_ends_a_replay_that_waits():
    for ending in ("abort", "destroy"):
        comm, array = join(f"replayed-{ending}"), cupy.asarray(inputs(COUNTS[0])[0])
        with cupy.cuda.Stream(non_blocking=True) as stream:
            stream.begin_capture()
            add(comm, array, stream.ptr)
            graph = stream.end_capture()

        def replay_alone(comm=comm, graph=graph, stream=stream, ending=ending):
            graph.launch(stream)
            if ending == "abort":
                comm.abort()
            return b""

        from_rank_0(f"has-replayed-{ending}", replay_alone)
        if RANK == 1:
            time.sleep(0.3)
            comm.abort()
        elif ending == "destroy":
            # CuPy's own method ignores the result.
            assert_array_equal(ctypes.CDLL(None).ncclCommDestroy(c_void_p(comm.comm)), REMOTE_ERROR)
        stream.synchronize()


def succeeding(file):
    """Calls a function of a C library by name."""
    library = ctypes.CDLL(file)

    def call(name, *arguments):
        assert getattr(library, name)(*arguments) == 0, name

    return call


def join_in_c(call, name):
    class Id(ctypes.Structure):
        _fields_ = (("text", ctypes.c_ubyte * 128),)

    comm, unique_id = c_void_p(), Id.from_buffer_copy(from_rank_0(name, nccl.get_unique_id))
    call("ncclCommInitRank", byref(comm), 2, unique_id, RANK)
    return comm


def an_allocation_is_a_window():
    """CuPy has no names for these."""
    call, both = succeeding("libnccl.so.2"), inputs(count := COUNTS[1])
    comm, memory, window, size = join_in_c(call, "raw"), c_void_p(), c_void_p(), c_size_t(4 * count)
    with ThreadPoolExecutor(1) as with_no_context:
        with_no_context.submit(call, "ncclMemAlloc", byref(memory), size).result()
    assert_array_equal(cupy.cuda.runtime.pointerGetAttributes(memory.value).type, DEVICE_MEMORY)
    call("ncclCommWindowRegister", comm, memory, size, byref(window), 1)
    pointer = cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(memory.value, size.value, None, 0), 0)
    (array := cupy.ndarray(count, "f", pointer)).set(both[RANK])
    call("ncclAllReduce", memory, memory, c_size_t(count), FLOAT, SUM, comm, None)
    assert_array_equal(array.get(), both.sum(0))
    call("ncclCommWindowDeregister", comm, window)
    call("ncclCommDestroy", comm)
    call("ncclMemFree", memory)


def puts_and_waits_are_in_the_stream():
    """Each rank waits first, which only a group allows. The last wait has no signal, and the abort ends it."""
    call, both = succeeding("libnccl.so.2"), inputs(count := COUNTS[1])
    comm, window, one_signal = join_in_c(call, "one-sided"), c_void_p(), (ctypes.c_int * 4)(1, PEER, 0, 0)
    source, inbox = array = cupy.zeros((2, count), "f")
    call("ncclCommWindowRegister", comm, c_void_p(array.data.ptr), c_size_t(array.nbytes), byref(window), 1)
    put = (c_void_p(source.data.ptr), c_size_t(count), FLOAT, PEER, window, c_size_t(source.nbytes), 0, 0, 0)
    for step, stream in enumerate((cupy.cuda.Stream.null, cupy.cuda.Stream(non_blocking=True)), 1):
        with stream:
            source.set(both[RANK] * step)
            call("ncclGroupStart")
            call("ncclWaitSignal", 1, one_signal, comm, c_void_p(stream.ptr))
            call("ncclPutSignal", *put, comm, c_void_p(stream.ptr))
            call("ncclGroupEnd")
            assert_array_equal(inbox.get(), both[PEER] * step)
            # The peer may now write the inbox again.
            call("ncclSignal", PEER, 0, 0, 0, comm, c_void_p(stream.ptr))
            call("ncclWaitSignal", 1, one_signal, comm, c_void_p(stream.ptr))
            stream.synchronize()

    def wait_alone():
        call("ncclWaitSignal", 1, one_signal, comm, c_void_p(stream.ptr))
        time.sleep(0.1)
        assert_array_equal(stream.done, False, err_msg="a wait has ended with no signal")
        call("ncclCommAbort", comm)
        stream.synchronize()
        return b""

    from_rank_0("has-waited", wait_alone)
    if RANK == 1:
        call("ncclCommAbort", comm)


def a_wait_on_a_host_window_blocks_despite_a_context():
    call, both = succeeding("libnccl.so.2"), inputs(COUNTS[1])
    comm, window, one_signal = join_in_c(call, "host-window"), c_void_p(), (ctypes.c_int * 4)(1, PEER, 0, 0)
    inbox = both[RANK] * 0
    call(
        "ncclCommWindowRegister", comm, c_void_p(inbox.ctypes.data), c_size_t(inbox.nbytes), byref(window), 1
    )
    if RANK == 1:
        call("ncclWaitSignal", 1, one_signal, comm, None)
        assert (MEETING / "signals").exists(), "the wait has returned before its signal"
    else:
        time.sleep(0.2)
        (MEETING / "signals").touch()
        call("ncclSignal", PEER, 0, 0, 0, comm, None)
        cupy.cuda.Stream.null.synchronize()
    call("ncclCommDestroy", comm)


def libccl_takes_a_stream_too():
    call, comm, handle = succeeding("./libccl.so.2"), c_void_p(), c_void_p()

    def new_id():
        call("onecclGetUniqueId", made := ctypes.create_string_buffer(4096))
        return made.raw

    call("oxcclCommInitWith", byref(comm), c_size_t(2), from_rank_0("ccl", new_id), RANK, None)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        call("oxcclStreamFromCuda", byref(handle), c_void_p(stream.ptr))
        for count in COUNTS:
            array = cupy.asarray((both := inputs(count))[RANK])
            call(
                "onecclAllReduce", *[c_void_p(array.data.ptr)] * 2, c_size_t(count), FLOAT, SUM, comm, handle
            )
            assert_array_equal(array.get(), both.sum(0))
        call("oxcclStreamDestroy", handle)
    call("onecclCommDestroy", comm)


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
    raw = [each_kind_of_stream, a_group_spans_streams_that_wait_for_each_other]
    raw += [
        one_thread_drives_two_ranks,
        a_graph_records_the_first_call,
        only_its_own_abort_lets_a_stream_go_on,
        an_abort_or_a_destroy_ends_a_replay_that_waits,
    ]
    raw += [a_call_on_pageable_memory_blocks_despite_a_context, puts_and_waits_are_in_the_stream]
    raw += [a_wait_on_a_host_window_blocks_despite_a_context]
    run(
        [a_cpu_rank_joins_a_gpu_rank, distributed, *raw, an_allocation_is_a_window, libccl_takes_a_stream_too]
    )
