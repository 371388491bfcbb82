"""From tensors of any layout to the contiguous memory that the core works on, and back."""

from collections.abc import Sequence

import torch
from torch import Tensor

from _oxccl_autoload import DEVICES

from .._errors import InvalidArgumentError

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def is_plain(tensor: Tensor) -> bool:
    """Whether its memory is its elements, in order."""
    return (
        type(tensor) in _PLAIN_TYPES
        and (tensor.is_cpu or tensor.is_cuda)
        and tensor.layout is torch.strided
        and tensor.is_contiguous()
        and not tensor.is_neg()
        and not tensor.is_conj()
    )


def as_bytes(plain: Tensor) -> Tensor:
    return plain.detach().as_strided((plain.numel(),), (1,)).view(torch.uint8)


class Staging:
    """Lends plain tensors as they are, and copies others. `finish` copies the results back."""

    def __init__(self) -> None:
        self.copies_back: list[tuple[Tensor, Tensor]] = []

    def read(self, tensor: Tensor) -> Tensor:
        return tensor if is_plain(tensor) else _room_for([tensor]).view(tensor.shape).copy_(tensor.detach())

    def write(self, tensor: Tensor) -> Tensor:
        return tensor if is_plain(tensor) else self.write_blocks([tensor])

    def update(self, tensor: Tensor) -> Tensor:
        staged = self.read(tensor)
        if staged is not tensor:
            self.copies_back.append((tensor, staged))
        return staged

    def read_blocks(self, tensors: Sequence[Tensor]) -> Tensor:
        room = _room_for(tensors)
        for tensor, block in _blocks(room, tensors):
            block.copy_(tensor.detach())
        return room

    def write_blocks(self, tensors: Sequence[Tensor]) -> Tensor:
        room = _room_for(tensors)
        self.copies_back += _blocks(room, tensors)
        return room

    def finish(self) -> None:
        if self.copies_back:
            # As with any backend, autograd does not see the write. Inference tensors need the mode.
            with torch.inference_mode():
                for tensor, staged in self.copies_back:
                    tensor.data.copy_(staged)
            self.copies_back = []


def counts_of(tensors: Sequence[Tensor]) -> list[int]:
    return [tensor.numel() for tensor in tensors]


def on_two_devices(one: Tensor, other: Tensor) -> InvalidArgumentError:
    return InvalidArgumentError(f"a call has tensors on both {one.device} and {other.device}")


def _room_for(tensors: Sequence[Tensor]) -> Tensor:
    first = tensors[0]
    for tensor in tensors:
        if tensor.device.type not in DEVICES:
            raise InvalidArgumentError(
                f"oxccl takes tensors on {' or '.join(DEVICES)}, not on {tensor.device}"
            )
        if tensor.device != first.device:
            raise on_two_devices(first, tensor)
        if tensor.layout is not torch.strided:
            raise InvalidArgumentError(f"this call takes dense tensors, not {tensor.layout}")
        if tensor.dtype != first.dtype:
            raise TypeError(f"a list of tensors holds both {first.dtype} and {tensor.dtype}")
    return torch.empty(sum(counts_of(tensors)), dtype=first.dtype, device=first.device)


def _blocks(room: Tensor, tensors: Sequence[Tensor]) -> list[tuple[Tensor, Tensor]]:
    blocks = room.split_with_sizes(counts_of(tensors))
    return [(tensor, block.view(tensor.shape)) for tensor, block in zip(tensors, blocks, strict=True)]
