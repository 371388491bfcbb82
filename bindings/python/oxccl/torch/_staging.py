"""Copies between tensors of any layout and the contiguous memory that the core works on."""

from collections.abc import Sequence

import torch
from torch import Tensor

from _oxccl_autoload import DEVICES

from .._errors import InvalidArgumentError


def as_bytes(plain: Tensor) -> Tensor:
    return plain.detach().as_strided((plain.numel(),), (1,)).view(torch.uint8)


class Staging:
    """Each method gives one plain tensor for the elements of several. `finish` copies the results back."""

    def __init__(self) -> None:
        self.copies_back: list[tuple[Tensor, Tensor]] = []

    def read(self, tensors: Sequence[Tensor]) -> Tensor:
        room = _room_for(tensors)
        for tensor, block in _blocks(room, tensors):
            block.copy_(tensor.detach())
        return room

    def write(self, tensors: Sequence[Tensor]) -> Tensor:
        room = _room_for(tensors)
        self.copies_back += _blocks(room, tensors)
        return room

    def update(self, tensors: Sequence[Tensor]) -> Tensor:
        room = self.read(tensors)
        self.copies_back += _blocks(room, tensors)
        return room

    def finish(self) -> None:
        if self.copies_back:
            # As with any backend, autograd does not see the write. Inference tensors need the mode.
            with torch.inference_mode():
                for tensor, staged in self.copies_back:
                    tensor.data.copy_(staged)
            self.copies_back = []


def _room_for(tensors: Sequence[Tensor]) -> Tensor:
    first = tensors[0]
    for tensor in tensors:
        if tensor.device.type not in DEVICES:
            raise InvalidArgumentError(
                f"oxccl takes tensors on {' or '.join(DEVICES)}, not on {tensor.device}"
            )
        if tensor.device != first.device:
            raise InvalidArgumentError(f"a call has tensors on both {first.device} and {tensor.device}")
        if tensor.layout is not torch.strided:
            raise InvalidArgumentError(f"this call takes dense tensors, not {tensor.layout}")
        if tensor.dtype != first.dtype:
            raise TypeError(f"a list of tensors holds both {first.dtype} and {tensor.dtype}")
    return torch.empty(sum(tensor.numel() for tensor in tensors), dtype=first.dtype, device=first.device)


def _blocks(room: Tensor, tensors: Sequence[Tensor]) -> list[tuple[Tensor, Tensor]]:
    blocks = room.split_with_sizes([tensor.numel() for tensor in tensors])
    return [(tensor, block.view(tensor.shape)) for tensor, block in zip(tensors, blocks, strict=True)]
