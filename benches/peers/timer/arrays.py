"""The timer's calls through the Python package, on buffers. The types are those of timer.h."""

import ctypes
import sys
import traceback
from collections.abc import Callable
from ctypes import CFUNCTYPE, c_bool, c_char_p, c_double, c_int, c_size_t, c_void_p
from enum import IntEnum
from functools import cache
from pathlib import Path
from time import perf_counter

import oxccl

Kind = IntEnum(
    "Kind",
    "ALL_REDUCE ALL_GATHER REDUCE_SCATTER ALL_TO_ALL BROADCAST REDUCE GATHER SCATTER BARRIER"
    " ALL_GATHER_V REDUCE_SCATTER_V ALL_TO_ALL_V GATHER_V SCATTER_V"
    " REQUEST BURST GROUPED ROUND_TRIP TAGGED SHIFT MESH WINDOW SPLIT JOIN",
    start=0,
)
DONE, FAILED, UNSUPPORTED = range(3)


class Call(ctypes.Structure):
    _fields_ = (
        *((name, c_int) for name in ("kind", "rank", "ranks", "type", "op")),
        *((name, c_size_t) for name in ("input", "output", "count", "counts")),
        ("seconds", c_double),
    )


class Rank:
    comm: oxccl.Communicator

    def write_note(self, note: int) -> bool:
        text = oxccl.unique_id().encode() + b"\0"
        ctypes.memmove(note, text, len(text))
        return True

    def join(self, rank: int, ranks: int, note: bytes) -> bool:
        self.comm = oxccl.Communicator.join(note.decode(), rank, ranks)
        return True

    def call(self, address: int) -> int:
        call = Call.from_address(address)
        try:
            make = prepare(self.comm, call.kind, call.input, call.output, call.count)
            if make is None:
                return UNSUPPORTED
            start = perf_counter()
            make()
            call.seconds = perf_counter() - start
        except oxccl.Error:
            traceback.print_exc()
            return FAILED
        return DONE

    def leave(self) -> None:
        self.comm.close()


@cache
def prepare(
    comm: oxccl.Communicator, kind: int, input: int, output: int, count: int
) -> Callable[[], object] | None:
    def floats(address: int, blocks: int) -> oxccl.Array:
        return memoryview((ctypes.c_float * (blocks * count)).from_address(address)).cast("B").cast("f")

    rank, ranks, peer, counts = comm.rank, comm.size, comm.rank ^ 1, [count] * comm.size
    block, blocks, out, outs = (
        floats(input, 1),
        floats(input, ranks),
        floats(output, 1),
        floats(output, ranks),
    )

    def round_trip(source: int | None, tag: int | None) -> None:
        if rank < peer < ranks:
            comm.send(block, peer, tag=tag)
        if peer < ranks:
            comm.recv(out, source, tag=tag)
        if rank > peer:
            comm.send(block, peer, tag=tag)

    def shift() -> None:
        request = comm.start.send(block, (rank + 1) % ranks)
        comm.recv(out, (rank - 1) % ranks)
        request.wait()

    calls: dict[int, Callable[[], object]] = {
        Kind.ALL_REDUCE: lambda: comm.all_reduce(block, out=out),
        Kind.ALL_GATHER: lambda: comm.all_gather(block, out=outs),
        Kind.REDUCE_SCATTER: lambda: comm.reduce_scatter(blocks, out=out),
        Kind.ALL_TO_ALL: lambda: comm.all_to_all(blocks, out=outs),
        Kind.BROADCAST: lambda: comm.broadcast(out, root=0),
        Kind.REDUCE: lambda: comm.reduce(block, root=0, out=out),
        Kind.GATHER: lambda: comm.gather(block, root=0, out=outs),
        Kind.SCATTER: lambda: comm.scatter(blocks, root=0, out=out),
        Kind.BARRIER: comm.barrier,
        Kind.ALL_GATHER_V: lambda: comm.all_gather(block, out=outs, counts=counts),
        Kind.REDUCE_SCATTER_V: lambda: comm.reduce_scatter(blocks, out=out, counts=counts),
        Kind.ALL_TO_ALL_V: lambda: comm.all_to_all(blocks, out=outs, send_counts=counts, recv_counts=counts),
        Kind.GATHER_V: lambda: comm.gather(block, root=0, out=outs, counts=counts),
        Kind.SCATTER_V: lambda: comm.scatter(blocks, root=0, out=out, counts=counts),
        Kind.REQUEST: lambda: comm.start.all_reduce(block, out=out).wait(),
        Kind.ROUND_TRIP: lambda: round_trip(peer, None),
        Kind.TAGGED: lambda: round_trip(None, 0),
        Kind.SHIFT: shift,
        Kind.WINDOW: lambda: comm.window(4 * count),
        Kind.SPLIT: lambda: comm.split(rank % 2),
    }
    return calls.get(kind)


def main() -> int:
    rank = Rank()
    functions = [
        CFUNCTYPE(c_bool, c_void_p)(rank.write_note),
        CFUNCTYPE(c_bool, c_int, c_int, c_char_p)(rank.join),
        CFUNCTYPE(c_int, c_void_p)(rank.call),
        CFUNCTYPE(None)(rank.leave),
    ]
    interface = (c_void_p * 5)(*(ctypes.cast(function, c_void_p) for function in functions), None)
    arguments = (c_char_p * (len(sys.argv) + 1))(*map(str.encode, sys.argv), None)
    timer = ctypes.CDLL(str(Path(__file__).with_name("libtimer.so")))
    return int(timer.run_timer(len(sys.argv), arguments, interface))


if __name__ == "__main__":
    sys.exit(main())
