"""A backend for `torch.distributed`: `init_process_group("oxccl")`.

What works
----------
- Every collective, with its list, coalesced and uneven forms, the object collectives, and subgroups.
- Sends and receives with tags, from any rank, into a longer tensor, and in `batch_isend_irecv`.
- Every `ReduceOp`, bool and complex tensors, and the sum of sparse tensors.
- DDP and its hooks, FSDP2, DTensor, functional collectives, distributed checkpoints and `torch.compile`.
- `make_fx`, fake and meta tensors, `torch.func`, `CommDebugMode` and other dispatch modes.
- `DataLoader` workers that fork, and restarts by `torchrun`.

An asynchronous collective or receive of up to 64 KiB waits up to 20 microseconds for its peers before it returns.
`Work.wait(timeout)` on a send or a receive replaces the group's timeout, which `group.set_timeout` changes.

CUDA tensors
------------
- One rank's tensors in a call must be on one device. You may drop a tensor while its call is pending.
- A collective runs in the current stream. With `async_op=True` it runs in the group's side stream, after the
  current stream's work so far, and `wait()` or the future makes the current stream wait for it.
- A send or a receive runs in a stream for that peer and direction, and `wait()` makes the current stream wait.
- `wait(timeout)`, and the future of a send or a receive, block the host until the call has ended.
- `wait()` blocks the host until the peer has called, for a receive from any rank or with a tag other than 0. It
  blocks until the message has come, for a tensor that is not contiguous, and for a message that a receive with
  another tag has passed over or any later one from that peer. Such a message goes through host memory, as do sparse
  sums.
- `barrier` waits for the current stream on the device of the group's last CUDA tensor. Before the group has had any
  tensor, it takes the current device. A group that has had only CPU tensors waits for no GPU.
- `destroy_process_group`, and the end of the program, wait for pending calls; after a capture, for the device.
- If CUDA is not initialised when the group is made, `wait()` for a receive blocks the host until its peer has sent
  this rank a CUDA tensor. If it is, CPU tensors with tag 0 to this rank take the slower path of CUDA tensors.

Sends and receives of CUDA tensors
----------------------------------
A receive is launched once its peer has called `isend`. A send is launched once its peer has called `irecv`, or at
once if it has at most 4 MiB and the peer has taken all earlier ones. So a program may synchronise the device, free
memory or load a kernel between the two halves of a swap, even with `CUDA_DEVICE_MAX_CONNECTIONS=1`.

- A transfer is launched sooner if it is waited for, and a send is launched with any other transfer of its group.
  Sends, and receives of over 4 MiB from one peer, are also launched with the process's next collective or wait.
  From then on, as with NCCL, whatever waits for the whole device also waits for the peer.
- Between hosts, and among more than 8 ranks, both limits are 0 and not 4 MiB.
- The transfers of one `batch_isend_irecv` with tag 0 are one kernel, and end together.
- As with NCCL, a receive with tag 0 that is launched sooner takes its peer's next message. If that has another tag
  or length, the group's sends and receives fail.

CUDA graphs
-----------
A graph can record a collective with `async_op=True`, and the group's first call. Replays mix with direct calls in
the same order on every rank, so wait for pending asynchronous calls first. A recorded send or receive needs tag 0
and one peer, and pairs only with a recorded one. Do not replay a graph after its group has been destroyed.
"""

import math

import torch
import torch.distributed as dist

from _oxccl_autoload import register

from .._communicator import Communicator, Shape, lengths_of
from .._errors import InvalidArgumentError
from ._group import ProcessGroup, backend_of

__all__ = ["ProcessGroup", "communicator", "zeros"]

register()


def communicator(group: dist.ProcessGroup | None = None) -> Communicator:
    """What carries the group's collectives. Calls made on it directly join their order."""
    backend = backend_of(group or dist.distributed_c10d._get_default_group())
    if backend is None:
        raise InvalidArgumentError('this needs a process group whose backend is "oxccl"')
    return backend.communicator


def zeros(
    shape: Shape, dtype: torch.dtype | None = None, group: dist.ProcessGroup | None = None
) -> torch.Tensor:
    """A collective that allocates a tensor in a window, where the group's ranks read it with no copy."""
    dtype, lengths = dtype or torch.get_default_dtype(), lengths_of(shape)
    elements = math.prod(lengths)
    # `frombuffer` refuses an empty buffer.
    window = communicator(group).window((elements or 1) * dtype.itemsize)
    return torch.frombuffer(window, dtype=dtype)[:elements].view(lengths)
