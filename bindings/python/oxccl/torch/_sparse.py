"""The sum of sparse tensors, which DDP needs for embeddings with sparse gradients."""

from collections.abc import Callable
from datetime import timedelta

import torch
from torch import Tensor
from torch._C._distributed_c10d import AllgatherOptions

from .._errors import MismatchError


def sum_sparse(allgather: Callable[..., object], size: int, tensor: Tensor, timeout: timedelta) -> None:
    """Blocks, since the sizes must arrive before the entries can be asked for. It works on the host."""
    blocking = AllgatherOptions()
    blocking.asyncOp, blocking.timeout = False, timeout

    def gather(own: Tensor, rows: list[int]) -> Tensor:
        whole = own.new_empty((sum(rows), *own.shape[1:]))
        allgather([list(whole.split(rows))], [own], blocking)
        return whole

    own = tensor.detach().coalesce().cpu()
    indices, values = own.indices().t(), own.values()
    headers = gather(torch.tensor([[len(values), own.sparse_dim(), *own.shape]], device="cpu"), [1] * size)
    for rank, header in enumerate(headers):
        if not torch.equal(header[1:], headers[0, 1:]):
            raise MismatchError(f"rank 0 and rank {rank} disagree about the shape of a sparse tensor")
    entries = headers[:, 0].tolist()
    indices, values = gather(indices, entries), gather(values, entries)
    with torch.no_grad():
        total = torch.sparse_coo_tensor(indices.t(), values, own.shape, check_invariants=False).coalesce()
        tensor.copy_(total.to(tensor.device))
