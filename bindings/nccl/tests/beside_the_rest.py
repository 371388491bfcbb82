"""All three libraries and the Python package in one process: beside_the_rest.py FOLDER-OF-THE-LIBRARIES"""

import ctypes
import sys
from array import array
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p

import oxccl

INT32, SUM = 2, 0

# Global, so that any name that two of them had would clash.
ccl, nccl, plugin = (
    ctypes.CDLL(f"{sys.argv[1]}/lib{name}.so", ctypes.RTLD_GLOBAL) for name in ("ccl", "nccl", "nccl_net")
)
ours = oxccl.Communicator.from_env()
assert ours.size == 2

nccl_id = (ctypes.c_ubyte * 128)()
assert ours.rank != 0 or nccl.ncclGetUniqueId(nccl_id) == 0
text = bytearray(nccl_id)
ours.broadcast(text, root=0)


class Id(ctypes.Structure):
    _fields_ = (("text", ctypes.c_ubyte * 128),)


in_ccl, in_nccl = c_void_p(), c_void_p()
assert ccl.oxcclCommInitFromEnv(byref(in_ccl)) == 0
assert nccl.ncclCommInitRank(byref(in_nccl), 2, Id.from_buffer(text), ours.rank) == 0


def add(function, value, comm):
    return function(byref(value), byref(value), c_size_t(1), INT32, SUM, comm, None)


# Each has its own groups, handles and last error.
first, second, third = c_int(1), c_int(10), array("i", [100])
request = ours.start.all_reduce(third)
assert nccl.ncclGroupStart() == 0 and add(nccl.ncclAllReduce, first, in_nccl) == 0
assert add(ccl.onecclAllReduce, second, in_ccl) == 0
assert (first.value, second.value) == (1, 20)
assert nccl.ncclGroupEnd() == 0 and request.wait()
assert (first.value, third[0]) == (2, 200)
nccl.ncclGetLastError.restype = ccl.onecclGetLastError.restype = c_char_p
assert nccl.ncclCommDestroy(in_ccl) != 0 and b"not a live" in nccl.ncclGetLastError(None)
assert ccl.onecclGetLastError(None) == b""


class Plugin(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("init", ctypes.CFUNCTYPE(c_int, c_void_p)),
        ("devices", ctypes.CFUNCTYPE(c_int, c_void_p)),
    )


table, devices = Plugin.in_dll(plugin, "ncclNetPlugin_v9"), c_int()
assert table.init(None) == 0 and table.devices(byref(devices)) == 0 and devices.value == 1
assert add(nccl.ncclAllReduce, first, in_nccl) == 0 and first.value == 4
assert nccl.ncclCommDestroy(in_nccl) == 0 and ccl.onecclCommDestroy(in_ccl) == 0
