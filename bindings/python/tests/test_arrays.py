"""Every collective on arrays, the kinds of array, and what is refused."""

import array
import ctypes
import gc
import mmap
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal
from ranks import on_threads

import oxccl


class OnlyDLPack:
    def __init__(self, inner):
        self.__dlpack__ = inner.__dlpack__


class OldDLPack:
    def __init__(self, inner):
        self.__dlpack__ = lambda: inner.__dlpack__()


@pytest.fixture
def alone():
    with oxccl.Communicator.local(1)[0] as comm:
        yield comm


@pytest.mark.parametrize("in_background", [False, True])
def test_every_collective(in_background):
    @on_threads(3)
    def _(comm):
        rank, counts = comm.rank, [1, 0, 2]
        rows = np.arange(9).reshape(3, 3)
        own, total = rows[rank], rows.sum(0)
        first, last = sum(counts[:rank]), sum(counts[: rank + 1])

        def check(name, given, expected, *args, **options):
            target = options.get("out", given)
            request = getattr(comm.start if in_background else comm, name)(given, *args, **options)
            assert (request.wait() and request.done()) if in_background else request is None
            assert_array_equal(target, expected)

        def room(length):
            return np.zeros(length, int)

        check("all_reduce", own.copy(), total)
        check("all_reduce", own, rows[2], "max", out=room(3))
        check("reduce", own.copy(), total if rank == 1 else own, root=1)
        check("reduce_scatter", own, total[rank], out=room(1))
        check("reduce_scatter", own, total[first:last], out=room(counts[rank]), counts=counts)
        check("reduce_scatter", own.copy(), np.where(np.arange(3) == rank, total, own))
        check("all_gather", own, rows, out=room((3, 3)))
        check("all_gather", rows * (np.arange(3) == rank)[:, None], rows)
        check("all_gather", own[: counts[rank]], [0, 6, 7], out=room(3), counts=np.array(counts))
        check("broadcast", own.copy(), rows[2], root=2)
        check("gather", own, rows * (rank == 0), root=0, out=room((3, 3)))
        check(
            "gather", own[: counts[rank]], [0, 6, 7] if rank == 1 else 0, root=1, out=room(3), counts=counts
        )
        check("scatter", rows if rank == 0 else None, own, root=0, out=room(3))
        check("scatter", own, rows[2, first:last], root=2, out=room(counts[rank]), counts=counts)
        check("all_to_all", own.copy(), rows[:, rank])
        uneven = {"send_counts": counts, "recv_counts": [counts[rank]] * 3}
        check("all_to_all", own, rows[:, first:last].ravel(), out=room(3 * counts[rank]), **uneven)
        sending = comm.start.send(own, (rank + 1) % 3)
        check("recv", room(3), rows[rank - 1], (rank - 1) % 3)
        assert sending.wait()
        comm.barrier()


@pytest.mark.parametrize(
    ("dtype", "op", "inputs", "expected"),
    [(dtype, "sum", [3, 4], 7) for dtype in "bBhHiIlLqQefd"]
    + [
        ("i", "prod", [3, -4], -12),
        ("f", "MIN", [3, -4], -4),
        ("f", "avg", [3, 4], 3.5),
        ("H", "and", [6, 3], 2),
        ("H", "or", [6, 3], 7),
        ("H", "xor", [6, 3], 5),
        ("e", oxccl.PreMulSum(0.5), [3, 4], 3.5),
        ("b", oxccl.PreMulSum(-2), [3, 4], -14),
        ("?", "sum", [True, True], True),
        ("?", "prod", [True, False], False),
        ("?", "xor", [True, True], False),
        ("F", "sum", [1 + 2j, 3j], 1 + 5j),
        ("D", oxccl.PreMulSum(2), [1 + 2j, 3j], 2 + 10j),
    ],
)
@pytest.mark.parametrize("wrap", [lambda data: data, OnlyDLPack, OldDLPack])
def test_types_and_ops(dtype, op, inputs, expected, wrap):
    @on_threads(2)
    def _(comm):
        data = np.array(inputs[comm.rank], dtype)
        comm.all_reduce(wrap(data), op)
        assert data.tobytes() == np.array(expected, dtype).tobytes()


@pytest.mark.parametrize(
    "make",
    [
        bytearray,
        lambda values: array.array("d", values),
        lambda values: (ctypes.c_long * 2)(*values),
        lambda values: memoryview(bytearray([9, *values]))[1:],
        lambda values: torch.tensor([9, *values], dtype=torch.bfloat16)[1:],
    ],
)
def test_other_exporters(make):
    @on_threads(2)
    def _(comm):
        data = make([1, comm.rank])
        comm.all_reduce(data)
        assert list(data) == [2, 1]


def test_complex_counts_and_small_floats():
    @on_threads(2)
    def _(comm):
        out = np.zeros(3, complex)
        comm.all_gather(np.full(comm.rank + 1, comm.rank + 1j), out=out, counts=[1, 2])
        assert_array_equal(out, [1j, 1 + 1j, 1 + 1j])
        small = torch.tensor([comm.rank + 1.5]).to(torch.float8_e5m2fnuz)
        comm.broadcast(small, root=1)
        assert small.float() == 2.5
        with pytest.raises(TypeError, match="op sum is not defined for a float of 8 bits"):
            comm.all_reduce(small)


def test_a_rank_that_only_sends_may_pass_read_only_memory():
    @on_threads(2)
    def _(comm):
        data = mmap.mmap(-1, 3, prot=mmap.PROT_READ) if comm.rank == 0 else bytearray(b"abc")
        comm.reduce(data, root=1)
        assert comm.rank == 0 or data == b"abc"
        comm.broadcast(data, root=0)
        assert bytes(data) == bytes(3)


def read_only():
    return np.frombuffer(bytes(8))


INVALID = oxccl.InvalidArgumentError


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda c: c.all_reduce(b"abc"), INVALID, "the array is read-only"),
        (lambda c: c.all_reduce(OnlyDLPack(read_only())), INVALID, "the array is read-only"),
        (lambda c: c.all_reduce(np.ones(1), out=read_only()), INVALID, "out is read-only"),
        (lambda c: c.all_reduce(np.ones(4)[::2]), INVALID, "the array is not contiguous"),
        (lambda c: c.all_reduce(np.ones((2, 2), order="F")), INVALID, "not contiguous in C order"),
        (lambda c: c.all_reduce(torch.ones(2, 3).t()), INVALID, "the array is not contiguous"),
        (lambda c: c.all_reduce([1.0]), TypeError, "of type list, which has neither the buffer protocol nor"),
        (lambda c: c.all_reduce(None), TypeError, "all_reduce needs an array"),
        (lambda c: c.all_reduce(np.array([None])), TypeError, 'format "O"'),
        (lambda c: c.all_reduce(np.ones(1, ">f4")), TypeError, "native byte order"),
        (lambda c: c.all_reduce(np.ones(1, "M8[s]")), TypeError, "no usable buffer"),
        (lambda c: c.all_reduce(np.ones(1), out=np.ones(1, "f")), TypeError, "holds f64, but out holds f32"),
        (lambda c: c.all_reduce(np.ones(1), out=np.ones(2)), INVALID, "has 2 elements, but needs 1"),
        (lambda c: c.all_reduce(np.ones(1), "median"), INVALID, "op is 'median', but must be sum"),
        (lambda c: c.all_reduce(np.ones(1), "xor"), INVALID, "op xor is for integers"),
        (lambda c: c.all_reduce(np.ones(1, complex), "max"), TypeError, "max is not defined for complex128"),
        (lambda c: c.all_reduce(np.ones(1, int), oxccl.PreMulSum(0.5)), TypeError, "needs an integer"),
        (lambda c: c.all_gather(np.ones(1), counts=[-1]), INVALID, "a count is negative"),
        (lambda c: c.all_to_all(np.ones(1), send_counts=[1]), INVALID, "give both"),
        (lambda c: c.start.broadcast(np.ones(1), root=-1), INVALID, "root -1 is not among the 1 ranks"),
        (lambda c: c.start.barrier().wait(-1), INVALID, "the timeout must be"),
        (lambda c: c.split(-1), INVALID, "the color is -1"),
        (lambda c: c.window(-1), INVALID, "cannot have -1 bytes"),
        (lambda c: c.window(2**60), oxccl.Error, "cannot allocate"),
    ],
)
def test_refusals(alone, call, error, message):
    with pytest.raises(error, match=message):
        call(alone)
    alone.barrier()


def test_a_call_refused_on_one_rank_does_not_pair_with_its_next():
    @on_threads(2)
    def _(comm):
        if comm.rank == 0:
            with pytest.raises(TypeError):
                comm.all_reduce("text")
        with pytest.raises(oxccl.MismatchError):
            comm.all_reduce(np.ones(1))


def test_arrays_in_windows():
    @on_threads(2)
    def _(comm):
        data, raw, empty = comm.zeros((512, 1024), "float32"), comm.window(4 + comm.rank), comm.zeros(0)
        assert isinstance(raw, oxccl.Window) and bytes(raw) == bytes(4 + comm.rank) and empty.shape == (0,)
        assert not data.any()
        data += comm.rank + 1
        comm.all_reduce(data)
        comm.barrier()
        comm.close()
        gc.collect()
        assert (data == 3).all()
        with open("/proc/self/maps") as maps:
            ranges = [line.split()[0].split("-") for line in maps if "oxccl-heap" in line]
        assert any(int(start, 16) <= data.ctypes.data < int(end, 16) for start, end in ranges)


class Elsewhere:
    """Claims to be on a device of which no machine has so many, and notes the stream that it is told of."""

    def __init__(self, kind):
        self.device, self.stream = (kind, 999), None

    def __dlpack_device__(self):
        return self.device

    def __dlpack__(self, stream=None):
        self.stream, capsule = stream, np.ones(1).__dlpack__()
        signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        tensor = signature(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
        (ctypes.c_int32 * 2).from_address(tensor + 8)[:] = self.device
        return capsule


def test_a_cuda_array_is_told_the_stream_and_needs_its_device(alone):
    for calls, stream in [
        (alone, 1),
        (alone.in_stream(0), 1),
        (alone.in_stream(SimpleNamespace(cuda_stream=16)), 16),
        (alone.in_stream(SimpleNamespace(ptr=32)), 32),
        (alone.in_stream(SimpleNamespace(__cuda_stream__=lambda: (0, 48))), 48),
    ]:
        with pytest.raises(oxccl.Error, match="CUDA"):
            calls.all_reduce(array := Elsewhere(2))
        assert array.stream == stream
    with pytest.raises(oxccl.InvalidArgumentError, match=r"nor in CUDA's \(DLPack device 14\)"):
        alone.all_reduce(Elsewhere(14))
    with pytest.raises(TypeError, match="'default' is not a CUDA stream"):
        alone.in_stream("default")
    alone.barrier()


def test_tags_any_source_and_the_received_count():
    @on_threads(3)
    def _(comm):
        if comm.rank > 0:
            for tag in 1, 2**64 - 1:
                comm.send(np.full(comm.rank, tag % 7, "int32"), 0, tag=tag)
            return
        inbox = np.full(3, -1, "int32")
        received = comm.recv(inbox, 2, tag=2**64 - 1)
        assert (received.source, received.count, received.nbytes, inbox.tolist()) == (2, 2, 8, [1, 1, -1])
        requests = [comm.start.recv(np.empty(3, "int32"), None, tag=1) for _ in range(2)]
        assert all(request.wait() and not request.cancel() for request in requests)
        assert sorted((each.received().source, each.received().count) for each in requests) == [
            (1, 1),
            (2, 2),
        ]
        with pytest.raises(oxccl.MismatchError, match="has room for 1"):
            comm.recv(bytearray(1), 1, tag=2**64 - 1)


def test_a_receive_with_a_tag_can_be_withdrawn():
    comm, peer = oxccl.Communicator.local(2)
    withdrawn, forgotten = (comm.start.recv(bytearray(1), None, tag=0) for _ in range(2))
    assert withdrawn.cancel() and withdrawn.received() is None
    for source, tag, message in (None, None, "needs a tag"), (1, -1, "the tag is -1"):
        with pytest.raises(oxccl.InvalidArgumentError, match=message):
            comm.recv(bytearray(1), source, tag=tag)
    comm.close()
    for request in withdrawn, forgotten:
        with pytest.raises(oxccl.AbortedError):
            request.wait()
    with pytest.raises(oxccl.RankLostError, match="rank 0 has left"):
        peer.recv(bytearray(1), 0, tag=0)


def test_the_bfloat16_of_ml_dtypes():
    @on_threads(2)
    def _(comm):
        # Their sum differs as bfloat16, as float16 and as integers.
        values = comm.zeros(3, ml_dtypes.bfloat16)
        values[:] = [256, 1e30, -0.5] if comm.rank else [3, 1e30, 2]
        comm.all_reduce(values)
        assert values.tolist() == np.array([260, 2e30, 1.5], ml_dtypes.bfloat16).tolist()
        with pytest.raises(oxccl.InvalidArgumentError, match="not contiguous"):
            comm.all_reduce(values[::2])


@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e5m2"])
@pytest.mark.parametrize("is_tensor", [False, True])
def test_every_pair_of_8_bit_floats(name, is_tensor):
    dtype = np.dtype(getattr(ml_dtypes, name))
    pairs = np.indices((256, 256), np.uint8).reshape(2, -1)
    (first, second), greatest = pairs.view(dtype).astype(np.float32), float(ml_dtypes.finfo(dtype).max)
    with np.errstate(invalid="ignore"):
        wide = [first + second, first * second, (first + second) / 2, first * -0.75 + second * -0.75]
    results = [*np.clip(wide, -greatest, greatest), np.minimum(first, second), np.maximum(first, second)]

    @on_threads(2)
    def _(comm):
        for op, result in zip(["sum", "prod", "avg", oxccl.PreMulSum(-0.75), "min", "max"], results):
            bits = pairs[comm.rank].copy()
            values = torch.from_numpy(bits).view(getattr(torch, name)) if is_tensor else bits.view(dtype)
            comm.all_reduce(values, op=op)
            assert_array_equal(bits.view(dtype).astype(np.float32), result.astype(dtype).astype(np.float32))
