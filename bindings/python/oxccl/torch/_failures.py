"""Keeps a program from using, or ending well after, a failed call on CUDA tensors, which it may never wait for.

Such a call stops its stream until the communicator is aborted or closed. So the group does neither on its own
before the program has been given the error, and the library ends a process whose stream stays stopped.
"""

from __future__ import annotations

import contextlib
import logging
import math
import os
import sys
from typing import NoReturn

import torch

from _oxccl_autoload import NAME

from .._errors import Error, InvalidArgumentError
from .._native import Rank
from ._messages import Messages
from ._streams import poll_until

# In seconds: how long a program that ends by an exception waits for its calls.
_PATIENCE_AFTER_EXCEPTION = 1.0


def is_ending_by_exception() -> bool:
    """The interpreter has printed one, or one is on its way out of a process of `multiprocessing`."""
    error = getattr(sys, "last_value", None) or sys.exception()
    return bool(error.code) if isinstance(error, SystemExit) else error is not None


class FailureGuard:
    def __init__(self, handle: Rank, messages: Messages) -> None:
        self._handle, self._messages = handle, messages
        self.gpu: torch.device | None = None
        """That of the group's last CUDA tensor."""
        self._has_graphs = self._is_reported = self._is_released = False

    def note_gpu(self, gpu: torch.device) -> bool:
        """To be called before a launch. Says whether that is being captured."""
        if self.gpu is None:
            self._handle.require_abort()
            self._messages.require_abort()
        self.gpu, is_capturing = gpu, bool(torch.cuda.is_current_stream_capturing())
        self._has_graphs |= is_capturing
        return is_capturing

    def note_error(self, error: Exception) -> None:
        """The program is being given `error`."""
        if isinstance(error, Error) and not isinstance(error, InvalidArgumentError):
            try:
                self.check()
            except Error:
                self._is_reported = True

    def check(self) -> None:
        self._handle.check_calls()
        self._messages.check()

    def release(self) -> None:
        """Lets stopped streams go on, since the program has aborted or destroyed the group."""
        self._is_released = True
        # Both at once: the calls of one may be behind a stream that the other has stopped.
        for check, abort in (
            (self._handle.check_calls, self._handle.abort),
            (self._messages.check, self._messages.abort),
        ):
            try:
                check()
            except Error:
                abort()

    def before_destroy(self) -> None:
        """Waits for the calls on CUDA tensors. It raises a failure that is news, and streams then stay stopped."""
        try:
            self._drain(math.inf)
        except Error:
            if not self._is_reported:
                self._is_reported = True
                raise

    def before_exit(self) -> None:
        """Waits for the calls on CUDA tensors, and ends the process if one fails."""
        try:
            if not self._drain(_PATIENCE_AFTER_EXCEPTION if is_ending_by_exception() else math.inf):
                _end_process("calls on CUDA tensors are still pending")
        except (Error, KeyboardInterrupt) as error:
            _end_process(f"the process group has failed: {str(error) or 'interrupted'}")

    def _drain(self, seconds: float) -> bool:
        if self.gpu is None or self._is_released:
            return True
        if not poll_until(lambda: self._messages.is_idle() and self._handle.is_idle(), self.check, seconds):
            return False
        if self._has_graphs:
            # Only CUDA knows of pending replays. If one fails, the library ends the process.
            torch.cuda.synchronize(self.gpu)
            self.check()
        return True


def _end_process(cause: str) -> NoReturn:
    """Nothing else sets the exit status this late."""
    logging.getLogger(NAME).critical("ending the process: %s", cause)
    for stream in sys.stdout, sys.stderr:
        with contextlib.suppress(Exception):
            stream.flush()
    os._exit(1)
