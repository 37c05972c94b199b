"""A session's stdin and stdout, which carry one step at a time and its answer. native/session.zig has the format.

It never blocks, and it holds at most two frames of what the sandbox says. Only the last frame is parsed.
"""

import os
import select
import struct
from collections.abc import Mapping

from hw_spec.errors import InputError
from hw_supervisor.sandbox.report import REPORT_MAX_BYTES, StepReport
from hw_supervisor.sandbox.streams import Capture

_STEP, _FRAME = struct.Struct("<II"), struct.Struct("<cI")
_FRAME_MAX_BYTES = 1 << 16
_REPORT = b"R"


class ChannelBroken(Exception):
    """The shell has gone, or has said something that it never would."""


class Channel:
    def __init__(self, steps: int, answers: int) -> None:
        self._steps, self._answers = steps, answers
        self._unsent = bytearray()
        self._unread = bytearray()

    def send(self, step: bytes, stdin: bytes) -> None:
        self._unsent += _STEP.pack(len(step), len(stdin)) + step + stdin
        self._write()

    def interrupt(self) -> None:
        self.send(b"", b"")

    def receive(self, captures: Mapping[bytes, Capture], seconds: float) -> StepReport | None:
        """Waits for the next bytes, and hands each frame to the capture of its letter. None until the report."""
        watch = select.poll()
        watch.register(self._answers, select.POLLIN)
        if self._unsent:
            watch.register(self._steps, select.POLLOUT)
        ready = dict(watch.poll(seconds * 1000))
        if self._steps in ready:
            self._write()
        if self._answers in ready:
            if not (data := os.read(self._answers, _FRAME_MAX_BYTES)):
                raise ChannelBroken
            self._unread += data
        while len(self._unread) >= _FRAME.size:
            letter, length = _FRAME.unpack_from(self._unread)
            if length > (_FRAME_MAX_BYTES if letter in captures else REPORT_MAX_BYTES if letter == _REPORT else -1):
                raise ChannelBroken
            if len(self._unread) < (end := _FRAME.size + length):
                break
            body = bytes(self._unread[_FRAME.size : end])
            del self._unread[:end]
            if letter == _REPORT:
                return self._report(body)
            captures[letter].take(body)
        return None

    def _report(self, body: bytes) -> StepReport:
        if self._unread:  # it would be taken for the answer to the next step
            raise ChannelBroken
        try:
            return StepReport.from_json(body)
        except InputError:
            raise ChannelBroken from None

    def _write(self) -> None:
        try:
            del self._unsent[: os.write(self._steps, self._unsent)]
        except BlockingIOError:
            pass
        except ConnectionError:
            raise ChannelBroken from None
