"""Each of PyTorch's collectives, as calls of the core. Nothing here communicates."""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

from torch import Tensor
from torch.utils.dlpack import to_dlpack

from .._errors import InvalidArgumentError
from ._options import Options
from ._staging import Staging, counts_of, on_two_devices

Tensors: TypeAlias = Sequence[Tensor]
OneTensor: TypeAlias = Tensor | Tensors
"""A tensor, which PyTorch often wraps in a list."""
OneList: TypeAlias = Tensors | Sequence[Tensors]
"""A tensor for each rank, which PyTorch often wraps in another list."""


class Plan(Staging):
    """The calls to make, and the tensors that then hold the results."""

    def __init__(self, rank: int, size: int, options: Options) -> None:
        super().__init__()
        self.rank, self.size, self.options = rank, size, options
        self.calls: list[tuple[Any, ...]] = []
        self.results: list[Tensor] = []
        self.tensors: list[Tensor] = []
        """Those that the calls use."""
        self.first: Tensor | None = None
        """All the tensors are on its device."""

    def all_reduce(self, tensors: OneTensor) -> None:
        self.all_reduce_coalesced([only(tensors)])

    def all_reduce_coalesced(self, tensors: Tensors) -> None:
        for tensor in tensors:
            self._add("all_reduce", self.update(tensor))
        self.results += tensors

    def reduce(self, tensors: OneTensor) -> None:
        tensor = only(tensors)
        self._add("reduce", self.update(tensor) if self._is_root() else self.read(tensor))
        self.results.append(tensor)

    def broadcast(self, tensors: OneTensor) -> None:
        tensor = only(tensors)
        self._add("broadcast", self.read(tensor) if self._is_root() else self.write(tensor))
        self.results.append(tensor)

    def all_gather(self, outputs: OneList, inputs: OneTensor) -> None:
        self.all_gather_coalesced([[block] for block in self._blocks(outputs)], [only(inputs)])

    def all_gather_coalesced(self, outputs: Sequence[Tensors], inputs: Tensors) -> None:
        self._check_length(outputs)
        self.results = [tensor for block in outputs for tensor in block]
        own = self.read(inputs[0]) if len(inputs) == 1 else self.read_blocks(inputs)
        counts = _unless_equal([sum(counts_of(block)) for block in outputs])
        self._add("all_gather", own, self.write_blocks(self.results), counts)

    def all_gather_single(self, outputs: Tensors, inputs: Tensors) -> None:
        for output, block in _pairs(outputs, inputs):
            own, whole = self.read(block), self.write(output)
            self._add("all_gather", own.clone() if self._clashes(own, whole) else own, whole)
        self.results += outputs

    def reduce_scatter(self, outputs: OneTensor, inputs: OneList) -> None:
        output, blocks = only(outputs), self._blocks(inputs)
        counts = _unless_equal(counts_of(blocks))
        self._add("reduce_scatter", self.read_blocks(blocks), self.write(output), counts)
        self.results.append(output)

    def reduce_scatter_single(self, outputs: Tensors, inputs: Tensors) -> None:
        for output, blocks in _pairs(outputs, inputs):
            own, whole = self.write(output), self.read(blocks)
            self._add("reduce_scatter", whole.clone() if self._clashes(own, whole) else whole, own)
        self.results += outputs

    # Only the root knows whether the tensors of a list are equal, so those forms always use counts.

    def gather(self, outputs: OneList, inputs: OneTensor) -> None:
        self.results += self._blocks(outputs) if self._is_root() else []
        room = self.write_blocks(self.results) if self.results else None
        self._add("gather", self.read(only(inputs)), room, counts_of(self.results))

    def gather_single(self, output: Tensor, input: Tensor) -> None:
        self.results += [output] if self._is_root() else []
        self._add("gather", self.read(input), self.write(output) if self._is_root() else None)

    def scatter(self, outputs: OneTensor, inputs: OneList) -> None:
        output, blocks = only(outputs), self._blocks(inputs) if self._is_root() else []
        self._add(
            "scatter", self.read_blocks(blocks) if blocks else None, self.write(output), counts_of(blocks)
        )
        self.results.append(output)

    def all_to_all(self, outputs: Tensors, inputs: Tensors) -> None:
        sent, received = self.read_blocks(self._blocks(inputs)), self.write_blocks(self._blocks(outputs))
        self._add("all_to_all", sent, received, counts_of(inputs), counts_of(outputs))
        self.results += outputs

    def all_to_all_single(
        self, output: Tensor, input: Tensor, output_rows: Sequence[int], input_rows: Sequence[int]
    ) -> None:
        counts = [self._row_counts(input, input_rows), self._row_counts(output, output_rows)]
        sent, received = self.read(input), self.write(output)
        sent = sent.clone() if _overlap(sent, received) else sent
        self._add("all_to_all", sent, received, *(counts if input_rows or output_rows else []))
        self.results.append(output)

    def barrier(self) -> None:
        self._add("barrier", None)

    def _add(
        self, name: str, array: Tensor | None, out: Tensor | None = None, *counts: list[int] | None
    ) -> None:
        for tensor in array, out:
            if self.first is None:
                self.first = tensor
            elif tensor is not None and tensor.get_device() != self.first.get_device():
                raise on_two_devices(self.first, tensor)
        self.tensors += [tensor for tensor in (array, out) if tensor is not None]
        capsules = [None if tensor is None else to_dlpack(tensor) for tensor in (array, out)]
        op = self.options.op if "reduce" in name else None
        self.calls.append((name, *capsules, op, self.options.root, *counts))

    def _is_root(self) -> bool:
        return self.options.root == self.rank

    def _blocks(self, tensors: Any) -> list[Tensor]:
        blocks = list(tensors[0] if len(tensors) == 1 and not isinstance(tensors[0], Tensor) else tensors)
        self._check_length(blocks)
        return blocks

    def _check_length(self, blocks: Sequence[object]) -> None:
        if len(blocks) != self.size:
            raise InvalidArgumentError(
                f"the list has {len(blocks)} tensors, but the group has {self.size} ranks"
            )

    def _clashes(self, own: Tensor, whole: Tensor) -> bool:
        """Whether they overlap, other than as this rank's block and the whole do in place."""
        return _overlap(own, whole) and own.data_ptr() != whole.data_ptr() + self.rank * own.nbytes

    def _row_counts(self, tensor: Tensor, rows: Sequence[int]) -> list[int]:
        length, *row = tensor.shape or [1]
        if not rows and length % self.size:
            raise InvalidArgumentError(f"all_to_all: {length} rows do not divide among {self.size} ranks")
        return [count * math.prod(row) for count in rows or [length // self.size] * self.size]


def only(tensors: OneTensor) -> Tensor:
    if isinstance(tensors, Tensor):
        return tensors
    if len(tensors) != 1:
        raise InvalidArgumentError(f"a rank gives one tensor, not {len(tensors)}")
    return tensors[0]


def _pairs(outputs: Tensors, inputs: Tensors) -> "zip[tuple[Tensor, Tensor]]":
    if len(outputs) != len(inputs):
        raise InvalidArgumentError(f"there are {len(outputs)} outputs for {len(inputs)} inputs")
    return zip(outputs, inputs, strict=True)


def _unless_equal(counts: list[int]) -> list[int] | None:
    return None if min(counts) == max(counts) else counts


def _overlap(a: Tensor, b: Tensor) -> bool:
    return bool(a.data_ptr() < b.data_ptr() + b.nbytes and b.data_ptr() < a.data_ptr() + a.nbytes)
