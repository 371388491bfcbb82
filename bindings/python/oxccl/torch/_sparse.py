"""The sum of sparse tensors, which DDP needs for embeddings with sparse gradients."""

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from .._communicator import Communicator
from .._errors import MismatchError


def sum_sparse(comm: Communicator, tensor: Tensor) -> None:
    """Blocks, since the sizes must arrive before the entries can be asked for. It works on the host."""
    own = tensor.detach().coalesce().cpu()
    indices, values = own.indices().t(), own.values()
    headers = _gather(comm, torch.tensor([[len(values), own.sparse_dim(), *own.shape]]), [1] * comm.size)
    for rank, header in enumerate(headers):
        if not torch.equal(header[1:], headers[0, 1:]):
            raise MismatchError(f"rank 0 and rank {rank} disagree about the shape of a sparse tensor")
    entries = headers[:, 0].tolist()
    indices, values = _gather(comm, indices, entries), _gather(comm, values, entries)
    with torch.no_grad():
        total = torch.sparse_coo_tensor(indices.t(), values, own.shape, check_invariants=False).coalesce()
        tensor.copy_(total.to(tensor.device))


def _gather(comm: Communicator, own: Tensor, rows: list[int]) -> Tensor:
    row = own.shape[1:]
    whole = own.new_empty((sum(rows), *row))
    counts = [count * row.numel() for count in rows]
    comm.all_gather(to_dlpack(own.contiguous()), out=to_dlpack(whole), counts=counts)
    return whole
