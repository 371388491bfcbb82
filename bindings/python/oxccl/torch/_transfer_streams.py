"""Sends and receives of CUDA tensors, as kernels in a stream for each peer and direction."""

from __future__ import annotations

import inspect
import os
import sys
from collections import defaultdict
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from functools import partial
from types import FrameType
from typing import Literal, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from .._errors import InvalidArgumentError
from .._native import Rank, Request, is_plain, new_stream
from ._staging import Staging, as_bytes
from ._streams import StreamWork
from ._work import Work

Direction: TypeAlias = Literal["send", "recv"]
_Channel: TypeAlias = tuple[int, Direction, int]
"""A device, a direction and a peer."""

# For each device. They are never destroyed, since the allocator may refer to them.
_spare_streams: dict[int, list[torch.cuda.Stream]] = defaultdict(list)
_BATCH = inspect.unwrap(dist.batch_isend_irecv).__code__
_FRAMES_TO_BATCH = 9


def batch_continues(devices: Container[str]) -> bool:
    """Whether this transfer is from `batch_isend_irecv`, and not its last on those types of device.

    PyTorch announces a batch only to a backend that gives one work for all of it.
    """
    frame: FrameType | None = sys._getframe(1)
    for _ in range(_FRAMES_TO_BATCH):
        if frame is None:
            break
        if frame.f_code is _BATCH:
            names = frame.f_locals
            ops = (op for op in reversed(names["p2p_op_list"]) if op.tensor.device.type in devices)
            return "p2p_op" in names and names["p2p_op"] is not next(ops)
        frame = frame.f_back
    return False


@dataclass(eq=False)
class DeviceTransfer:
    """The GPU's part of a send or a receive."""

    direction: Direction
    data: Tensor
    ready: torch.cuda.Event
    """After the work that the caller's stream had."""
    peer: int = -1
    stream: torch.cuda.Stream | None = None
    end: torch.cuda.Event | None = None
    """It has both once it is launched."""


class TransferStreams:
    """A transfer's kernel waits for the peer, so only one that must follow it may share its stream."""

    def __init__(self, handle: Rank) -> None:
        self._handle = handle
        self.has_one_queue = os.environ.get("CUDA_DEVICE_MAX_CONNECTIONS") == "1"
        self._streams: dict[_Channel, torch.cuda.Stream] = {}
        self._last: dict[_Channel, tuple[torch.cuda.Stream, torch.cuda.Event]] = {}

    def takes(self, tensor: Tensor) -> bool:
        return bool(tensor.is_cuda)

    def prepare(self, direction: Direction, data: Tensor) -> DeviceTransfer:
        return DeviceTransfer(direction, data, torch.cuda.current_stream(data.device).record_event())

    def launch(self, transfers: Sequence[DeviceTransfer]) -> list[Request]:
        """They run side by side, and end together."""
        channels = [(each.data.get_device(), each.direction, each.peer) for each in transfers]
        stream = self._stream_of(channels[0])
        for channel in set(channels) & self._last.keys():
            other, end = self._last[channel]
            if other is not stream:
                stream.wait_event(end)
        for transfer in transfers:
            stream.wait_event(transfer.ready)
        calls = [(each.direction, to_dlpack(each.data), each.peer) for each in transfers]
        requests = self._handle.start_transfers(stream.cuda_stream, calls)
        end = stream.record_event()
        for channel, transfer in zip(channels, transfers, strict=True):
            self._last[channel] = transfer.stream, transfer.end = stream, end
        return requests

    def start_on_host(self, direction: Direction, data: Tensor, peer: int) -> Request:
        """The core makes it wait for the transfers that have been launched for that peer and direction."""
        return self._handle.start(direction, to_dlpack(data), None, None, peer)

    def join(self, transfer: DeviceTransfer) -> None:
        """Makes the current stream wait for a transfer that has been launched."""
        assert transfer.end is not None
        torch.cuda.current_stream(transfer.data.device).wait_event(transfer.end)

    def finisher(self, gpu: torch.device, staging: Staging) -> Callable[[], None]:
        """What puts the results in place, in the stream that is current now, after the host has waited."""
        stream = torch.cuda.current_stream(gpu)

        def finish() -> None:
            if staging.copies_back:
                with torch.cuda.stream(stream):
                    staging.finish()
                stream.synchronize()

        return finish

    def close(self) -> None:
        for (device, _, _), stream in self._streams.items():
            _spare_streams[device].append(stream)
        self._streams.clear()
        self._last.clear()

    def _stream_of(self, channel: _Channel) -> torch.cuda.Stream:
        device, _, peer = channel
        if channel not in self._streams:
            # Streams that are made in a row get different hardware queues. PyTorch's pool would be too small.
            for direction in "send", "recv":
                spare = _spare_streams[device]
                stream = spare.pop() if spare else torch.cuda.ExternalStream(new_stream(device), device)
                self._streams[device, direction, peer] = stream
        return self._streams[channel]


class CapturedTransfers(TransferStreams):
    """A replay runs no Python, so these send no headers, and pair in order with the peer's captured ones."""

    def __init__(self, handle: Rank) -> None:
        super().__init__(handle)
        self._batch: list[DeviceTransfer] = []

    def post(self, direction: Direction, tensor: Tensor, peer: int | None, tag: int, has_more: bool) -> Work:
        if peer is None or tag != 0:
            self._batch = []
            raise InvalidArgumentError(f"a {direction} in a CUDA graph needs tag 0 and one peer")
        staging = Staging()
        stage = staging.read if direction == "send" else staging.write
        transfer = self.prepare(direction, as_bytes(tensor if is_plain(tensor) else stage([tensor])))
        transfer.peer = peer
        self._batch.append(transfer)
        if not has_more:
            self.end_batch()
        return StreamWork(partial(self._finish, transfer, staging), [tensor], source=lambda: peer)

    def end_batch(self) -> None:
        batch, self._batch = self._batch, []
        for transfer, request in zip(batch, self.launch(batch) if batch else [], strict=True):
            # It only raises a refusal: nothing runs yet.
            request.wait(0)
            transfer.data.record_stream(transfer.stream)

    def _finish(self, transfer: DeviceTransfer, staging: Staging) -> bool:
        self.end_batch()
        self.join(transfer)
        staging.finish()
        # Every capture ends with such joins, and the next may not wait for this one's events.
        self._last = {channel: last for channel, last in self._last.items() if last[1] is not transfer.end}
        return True
