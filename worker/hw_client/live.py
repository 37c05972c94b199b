"""Live output: reading the worker's events, and checking them against the signed result afterwards. No I/O."""

import base64
import codecs
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from hw_client.errors import WorkerError
from hw_spec.result import Result
from hw_spec.service import LiveOutput
from hw_spec.verifier import EvidenceRejected, Violation
from hw_spec.wire import check_value_count

Stream = Literal["stdout", "stderr"]
STREAMS: tuple[Stream, ...] = ("stdout", "stderr")

#: An output event is one object with one string. A result has its own cap, and a problem is cut short.
_OUTPUT_MAX_VALUES = 16


@dataclass(frozen=True)
class UnverifiedOutput:
    """A piece of a program's output. Show it if you like; act only on the result, which vouches for it."""

    stream: Stream
    data: bytes


class Events:
    """Parses server-sent events, however their bytes are split."""

    def __init__(self, max_bytes: int, max_bytes_in_all: int) -> None:
        self._max_bytes, self._left = max_bytes, max_bytes_in_all
        self._line, self._data, self._name = bytearray(), bytearray(), ""

    def feed(self, part: bytes) -> Iterator[tuple[str, bytes]]:
        """Yields the name and data of each event that this part completes."""
        self._left -= len(part)
        if self._left < 0 or len(self._line) + len(self._data) + len(part) > self._max_bytes:
            raise WorkerError(f"The worker's answer is longer than the limit of {self._max_bytes} bytes.")
        *ends, rest = part.split(b"\n")
        for end in ends:
            line, self._line = (self._line + end).removesuffix(b"\r"), bytearray()
            field, _, value = line.partition(b":")
            if field == b"event":
                self._name = value.strip().decode("latin-1")
            elif field == b"data":
                self._data += value + b"\n"
            elif not line:
                name, data, self._name, self._data = self._name, bytes(self._data), "", bytearray()
                if data:
                    yield name, data
        self._line += rest


class Transcript:
    """Keeps the output that the caller has seen, so that each byte is shown once however often a dispatch is sent."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._known = {stream: bytearray() for stream in STREAMS}
        self._shown = dict.fromkeys(STREAMS, 0)
        self.rewind()

    def rewind(self) -> None:
        """Gets ready for another attempt, whose events begin at the first byte again."""
        self._received = dict.fromkeys(STREAMS, 0)

    def add(self, stream: Stream, event: bytes) -> UnverifiedOutput | None:
        """Takes one event's data, and returns the output in it that has not been shown yet."""
        try:
            check_value_count(event, _OUTPUT_MAX_VALUES)
            data = base64.b64decode(LiveOutput.from_json(event).base64, validate=True)
        except ValueError:
            raise _rejected(stream, "has a live event that is not base64 in JSON") from None
        known = self._known[stream]
        known += data[len(known) - self._received[stream] :]
        self._received[stream] += len(data)
        if self._received[stream] > self._max_bytes:
            raise _rejected(stream, "has more live output than stdioMaxBytes")
        # Half a character waits for its other half: if stdioMaxBytes falls there, the result has neither.
        tail = known[-3:]
        end = len(known) - len(tail) + codecs.utf_8_decode(tail, "ignore", False)[1]
        fresh, self._shown[stream] = bytes(known[self._shown[stream] : end]), end
        return UnverifiedOutput(stream, fresh) if fresh else None

    def remainder(self, result: Result) -> list[UnverifiedOutput]:
        """Returns the output that has not been shown. Raises EvidenceRejected if the result's began otherwise."""
        if result.limits is None and result.status != "ok":
            # A restart cut the operation short, say. There is no signed output, and no success that relies on it.
            return []
        return self.rest_of(result.stdout_bytes, result.stderr_bytes)

    def rest_of(self, stdout: bytes, stderr: bytes) -> list[UnverifiedOutput]:
        """The same, given the signed streams."""
        pieces = []
        for stream, signed in zip(STREAMS, (stdout, stderr), strict=True):
            if not signed.startswith(shown := self._known[stream][: self._shown[stream]]):
                raise _rejected(stream, "does not begin with the live output; discard what was shown")
            pieces.append(UnverifiedOutput(stream, signed[len(shown) :]))
        return [piece for piece in pieces if piece.data]


def _rejected(stream: Stream, message: str) -> EvidenceRejected:
    return EvidenceRejected([Violation("live_output_mismatch", stream, message)])
