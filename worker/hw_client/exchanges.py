"""The ways to send a dispatch: plain, with live output, and with a file's content. Each is bounded."""

import base64
import contextlib
import hashlib
import inspect
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import IO, Any

from hw_client.file_hashes import Expected, FileHashes
from hw_client.files import BLOCK_BYTES, Source
from hw_client.live import STREAMS, Events, Transcript, UnverifiedOutput
from hw_client.sender import Attempts, Call, ErrorResponse, Reader, Sender
from hw_client.transport import ConnectionFailed, Response, StreamedBody
from hw_client.tree_tracker import TreeTracker
from hw_client.waiting import Waiter
from hw_spec.dispatch import Dispatch, encode_base64
from hw_spec.hashing import digest
from hw_spec.limits import KIB, MIB
from hw_spec.result import Result
from hw_spec.service import DISPATCH_HEADER, DOWNLOAD_ROUTE, EVENT_STREAM, OPS_ROUTE, UPLOAD_ROUTE
from hw_spec.verifier import EvidenceRejected, Violation

#: AsyncClient awaits what it returns, if that can be awaited.
OnOutput = Callable[[UnverifiedOutput], Awaitable[object] | object]
#: Is given the bytes of a transfer that have been moved, and their total. It may be called on another thread.
OnProgress = Callable[[int, int], object]

#: Beyond the operation's own timeout, for the queue, its launch and its export.
PATIENCE_SECONDS = 300
DEFAULT_TIMEOUT_MS = 900_000
_STDIO_MAX_BYTES = 16 * MIB
_SLOWEST_BYTES_PER_SECOND = 64 * KIB
#: More than the two streams' events take for one byte of output each.
_EVENT_BYTES_PER_BYTE = 128


@dataclass(frozen=True)
class Delivery:
    """One dispatch, with everything that is needed to send it."""

    sender: Sender
    waiter: Waiter
    dispatch: Dispatch
    #: The bytes that every attempt sends, the same parsed as JSON, and their `dispatchHash`.
    body: bytes
    sent: dict[str, Any]
    hash: str
    retry_seconds: float
    answer_max_bytes: int
    attempts: Attempts = field(default_factory=Attempts)

    async def send(self, call: Call, read: Reader[bytes]) -> bytes:
        return await self.sender.call(call, read, self.retry_seconds, self.attempts)

    def seconds(self, transfer_bytes: int = 0) -> float:
        """Returns how long to wait for the whole answer."""
        timeout_ms = (self.dispatch.limits and self.dispatch.limits.timeout_ms) or DEFAULT_TIMEOUT_MS
        return timeout_ms / 1000 + PATIENCE_SECONDS + transfer_bytes / _SLOWEST_BYTES_PER_SECOND

    async def read_result(self, response: Response) -> bytes:
        return await response.read(self.answer_max_bytes)


class Exchange:
    """Sends a dispatch and takes its result. The subclasses carry more beside them."""

    async def send(self, delivery: Delivery) -> bytes:
        """Returns the result's bytes, not yet verified."""
        call = Call(OPS_ROUTE, delivery.seconds(), delivery.dispatch, delivery.body)
        return await delivery.send(call, delivery.read_result)

    def vet(self, result: Result) -> None:
        """Raises EvidenceRejected for a verified result from which the run must learn nothing."""

    async def conclude(self, delivery: Delivery, result: Result) -> None:
        """Checks whatever travels beside the result against what was signed. Raises EvidenceRejected."""


class EventReader:
    """Reads an answer that comes as events, and passes its output to a callback meanwhile."""

    def __init__(self, on_output: OnOutput, stdio_max_bytes: int | None, answer_max_bytes: int) -> None:
        self._on_output, self._answer_max_bytes = on_output, answer_max_bytes
        self._stdio_max_bytes = stdio_max_bytes or _STDIO_MAX_BYTES
        self.transcript = Transcript(self._stdio_max_bytes)
        #: Is called when a session's dispatch begins to take calls.
        self.on_open: Callable[[], object] = lambda: None

    async def read(self, response: Response) -> bytes:
        if not response.headers.get("Content-Type", "").startswith(EVENT_STREAM):
            return await response.read(self._answer_max_bytes)
        events = Events(self._answer_max_bytes, self._answer_max_bytes + self._stdio_max_bytes * _EVENT_BYTES_PER_BYTE)
        self.transcript.rewind()
        while part := await response.receive():
            for name, data in events.feed(part):
                if name == "result":
                    with contextlib.suppress(ConnectionFailed):
                        await response.receive()  # the end of the body, which lets the connection be used again
                    return data
                if name == "problem":
                    raise ErrorResponse.parse(None, data)
                if name == "open":
                    self.on_open()
                if name in STREAMS and (piece := self.transcript.add(name, data)):
                    await self.show([piece])
        raise ConnectionFailed("its events ended without a result")

    async def show(self, pieces: list[UnverifiedOutput]) -> None:
        for piece in pieces:
            if inspect.isawaitable(answer := self._on_output(piece)):
                await answer


class LiveExchange(Exchange):
    """Passes the program's output to a callback while it runs."""

    def __init__(self, on_output: OnOutput) -> None:
        self._on_output = on_output

    async def send(self, delivery: Delivery) -> bytes:
        limits = delivery.dispatch.limits
        self._events = EventReader(
            self._on_output, limits.stdio_max_bytes if limits else None, delivery.answer_max_bytes
        )
        call = Call(OPS_ROUTE, delivery.seconds(), delivery.dispatch, delivery.body, {"Accept": EVENT_STREAM})
        return await delivery.send(call, self._events.read)

    async def conclude(self, delivery: Delivery, result: Result) -> None:
        await self._events.show(self._events.transcript.remainder(result))


def exchange_for(on_output: OnOutput | None) -> Exchange:
    return LiveExchange(on_output) if on_output else Exchange()


class UploadExchange(Exchange):
    """Sends a file's content as the request's body, and the dispatch in a header."""

    def __init__(self, source: Source, on_progress: OnProgress | None = None) -> None:
        self._source, self._on_progress = source, on_progress

    def _block_at(self, offset: int) -> bytes:
        block = self._source.block_at(offset)
        if self._on_progress:
            self._on_progress(offset + len(block), self._source.size)
        return block

    async def send(self, delivery: Delivery) -> bytes:
        size, headers = self._source.size, {DISPATCH_HEADER: encode_base64(delivery.body)}
        body = StreamedBody(size, self._block_at)
        call = Call(UPLOAD_ROUTE, delivery.seconds(size), delivery.dispatch, body, headers)
        return await delivery.send(call, delivery.read_result)


class HashRecordingExchange(Exchange):
    """Wraps another exchange, and notes the hashes in the verified result, whatever fails afterwards."""

    def __init__(self, exchange: Exchange, hashes: FileHashes | TreeTracker) -> None:
        self._exchange, self._hashes = exchange, hashes
        self._attempts: list[Attempts] = []

    @property
    def may_have_run(self) -> bool:
        return any(attempts.not_refused for attempts in self._attempts)

    async def send(self, delivery: Delivery) -> bytes:
        self._attempts.append(delivery.attempts)
        return await self._exchange.send(delivery)

    async def conclude(self, delivery: Delivery, result: Result) -> None:
        self._exchange.vet(result)
        self._hashes.record_result(delivery.dispatch, result)
        await self._exchange.conclude(delivery, result)


class ReadExchange(Exchange):
    """Takes a small file from the result itself, and checks that it is the one that the run expects."""

    def __init__(self, hashes: FileHashes, expected: Expected) -> None:
        self._hashes, self._expected = hashes, expected
        #: The whole file, if it fitted in the result.
        self.content: bytes | None = None

    async def conclude(self, delivery: Delivery, result: Result) -> None:
        if result.status == "ok" and result.payload and result.payload["eof"]:
            content = base64.b64decode(result.payload["contentBase64"])
            await self._hashes.check(self._expected, digest(content), delivery.waiter, delivery.retry_seconds)
            self.content = content


class DownloadExchange(Exchange):
    """Fetches the content that the result describes with a second request, and checks it against the result."""

    def __init__(
        self, sink: IO[bytes], hashes: FileHashes, expected: Expected, on_progress: OnProgress | None = None
    ) -> None:
        self._sink, self._hashes, self._expected, self._on_progress = sink, hashes, expected, on_progress

    async def conclude(self, delivery: Delivery, result: Result) -> None:
        if result.status != "ok":
            return
        size, sha256 = (result.payload or {})["sizeBytes"], (result.payload or {})["sha256"]
        await self._hashes.check(self._expected, sha256, delivery.waiter, delivery.retry_seconds)

        async def read(response: Response) -> bool:
            self._sink.seek(0)
            self._sink.truncate()
            left, total, block = size, hashlib.sha256(), bytearray()
            while part := await response.receive():
                if (left := left - len(part)) < 0:
                    return False
                total.update(part)
                block += part
                if len(block) >= BLOCK_BYTES or not left:
                    await delivery.waiter.call(self._sink.write, block)
                    block = bytearray()
                    if self._on_progress:
                        self._on_progress(size - left, size)
            return not left and f"sha256:{total.hexdigest()}" == sha256

        call = Call(DOWNLOAD_ROUTE, delivery.seconds(size), delivery.dispatch, delivery.body)
        if not await delivery.sender.call(call, read, delivery.retry_seconds):
            message = "signs another size or hash than the content that the worker sent has"
            raise EvidenceRejected([Violation("download_mismatch", "payload", message)])
