"""Uses the package and the wheel's `libccl.so.2` in one process, each with a communicator."""

import ctypes
from array import array

import oxccl

INT32, SUM = 2, 0

library = ctypes.CDLL(oxccl.library_path(), ctypes.RTLD_GLOBAL)
theirs, total = ctypes.c_void_p(), ctypes.c_int32(1)
assert library.oxcclCommInitFromEnv(ctypes.byref(theirs)) == 0
ours, mine = oxccl.Communicator.from_env(), array("i", [10])

request = ours.start.all_reduce(mine)
buffers = [ctypes.byref(total)] * 2
assert library.onecclAllReduce(*buffers, ctypes.c_size_t(1), INT32, SUM, theirs, None) == 0
assert request.wait() and (total.value, mine[0], ours.size) == (2, 20, 2)
assert library.onecclCommDestroy(theirs) == 0
