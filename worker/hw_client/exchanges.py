"""The ways to send a dispatch: plain, with live output, and with a file's content. Each is bounded."""

import base64
import contextlib
import hashlib
import inspect
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import IO

from hw_client.connection import Broken, Parts
from hw_client.files import BLOCK_BYTES, Source
from hw_client.link import Answer, Call, Link, Refused, Tally, Upload
from hw_client.live import STREAMS, Events, Transcript, UnverifiedOutput
from hw_client.waiting import Waiter
from hw_client.written import Expected, Written
from hw_spec.dispatch import Dispatch, encode_base64
from hw_spec.hashing import digest
from hw_spec.limits import KIB, MIB
from hw_spec.result import Result
from hw_spec.service import DISPATCH_HEADER, DOWNLOAD_ROUTE, EVENT_STREAM, OPS_ROUTE, UPLOAD_ROUTE
from hw_spec.verifier import EvidenceRejected, Violation

#: AsyncClient awaits what it returns, if that can be awaited.
OnOutput = Callable[[UnverifiedOutput], Awaitable[object] | object]

#: Beyond the operation's own timeout, for the queue, its launch and its export.
PATIENCE_SECONDS = 300
_DEFAULT_TIMEOUT_MS = 900_000
_STDIO_MAX_BYTES = 16 * MIB
_SLOWEST_BYTES_PER_SECOND = 64 * KIB
#: More than the two streams' events take for one byte of output each.
_EVENT_BYTES_PER_BYTE = 128


@dataclass(frozen=True)
class Sending:
    """One dispatch on its way."""

    link: Link
    waiter: Waiter
    dispatch: Dispatch
    body: bytes
    retry_seconds: float
    answer_max_bytes: int
    tally: Tally = field(default_factory=Tally)

    async def deliver(self, call: Call, read: Callable[[Answer], Awaitable[bytes]]) -> bytes:
        return await self.link.call(call, read, self.retry_seconds, self.tally)

    def seconds(self, transfer_bytes: int = 0) -> float:
        timeout_ms = (self.dispatch.limits and self.dispatch.limits.timeout_ms) or _DEFAULT_TIMEOUT_MS
        return timeout_ms / 1000 + PATIENCE_SECONDS + transfer_bytes / _SLOWEST_BYTES_PER_SECOND

    async def whole(self, answer: Answer) -> bytes:
        return await answer.whole(self.answer_max_bytes)


class Exchange:
    """A dispatch out and a result back. The others add to it."""

    async def send(self, sending: Sending) -> bytes:
        """The result, not yet verified."""
        call = Call(OPS_ROUTE, sending.seconds(), sending.dispatch, sending.body)
        return await sending.deliver(call, sending.whole)

    async def conclude(self, sending: Sending, result: Result) -> None:
        """Holds whatever travels beside the result to what was signed. Raises EvidenceRejected."""


class Live(Exchange):
    def __init__(self, on_output: OnOutput) -> None:
        self._on_output = on_output

    async def send(self, sending: Sending) -> bytes:
        limits = sending.dispatch.limits
        stdio_max_bytes = (limits and limits.stdio_max_bytes) or _STDIO_MAX_BYTES
        self._transcript = Transcript(stdio_max_bytes)

        async def read(answer: Answer) -> bytes:
            if not answer.headers.get("content-type", "").startswith(EVENT_STREAM):
                return await sending.whole(answer)
            in_all = sending.answer_max_bytes + stdio_max_bytes * _EVENT_BYTES_PER_BYTE
            return await self._listen(answer, Events(sending.answer_max_bytes, in_all))

        call = Call(OPS_ROUTE, sending.seconds(), sending.dispatch, sending.body, {"Accept": EVENT_STREAM})
        return await sending.deliver(call, read)

    async def conclude(self, sending: Sending, result: Result) -> None:
        for piece in self._transcript.rest(result):
            await self._show(piece)

    async def _listen(self, answer: Answer, events: Events) -> bytes:
        self._transcript.rewind()
        while part := await answer.receive():
            for name, data in events.feed(part):
                if name == "result":
                    with contextlib.suppress(Broken):
                        await answer.receive()  # the end of the body, which lets the connection be used again
                    return data
                if name == "problem":
                    raise Refused.of(None, data)
                if name in STREAMS and (piece := self._transcript.hear(name, data)):
                    await self._show(piece)
        raise Broken("its events ended without a result")

    async def _show(self, piece: UnverifiedOutput) -> None:
        if inspect.isawaitable(answer := self._on_output(piece)):
            await answer


class Uploading(Exchange):
    def __init__(self, source: Source) -> None:
        self._source = source

    async def send(self, sending: Sending) -> bytes:
        def rewind() -> Parts:
            offset = 0

            async def part() -> bytes:
                nonlocal offset
                block = await sending.waiter.call(self._source.block_at, offset)
                offset += len(block)
                return block

            return part

        size, headers = self._source.size, {DISPATCH_HEADER: encode_base64(sending.body)}
        call = Call(UPLOAD_ROUTE, sending.seconds(size), sending.dispatch, Upload(size, rewind), headers)
        return await sending.deliver(call, sending.whole)


class Learning(Exchange):
    """Any other exchange, for a run that notes the files in each verified result, whatever fails afterwards."""

    def __init__(self, exchange: Exchange, written: Written) -> None:
        self._exchange, self._written = exchange, written

    async def send(self, sending: Sending) -> bytes:
        return await self._exchange.send(sending)

    async def conclude(self, sending: Sending, result: Result) -> None:
        self._written.learn(sending.dispatch, result)
        await self._exchange.conclude(sending, result)


class Reading(Exchange):
    def __init__(self, written: Written, expected: Expected) -> None:
        self._written, self._expected = written, expected
        #: The whole file, if it fitted in the result.
        self.content: bytes | None = None

    async def conclude(self, sending: Sending, result: Result) -> None:
        if result.status == "ok" and result.payload and result.payload["eof"]:
            content = base64.b64decode(result.payload["contentBase64"])
            await self._written.check(self._expected, digest(content), sending.waiter, sending.retry_seconds)
            self.content = content


class Downloading(Exchange):
    def __init__(self, sink: IO[bytes], written: Written, expected: Expected) -> None:
        self._sink, self._written, self._expected = sink, written, expected

    async def conclude(self, sending: Sending, result: Result) -> None:
        if result.status != "ok":
            return
        size, sha256 = (result.payload or {})["sizeBytes"], (result.payload or {})["sha256"]
        await self._written.check(self._expected, sha256, sending.waiter, sending.retry_seconds)

        async def read(answer: Answer) -> bool:
            self._sink.seek(0)
            self._sink.truncate()
            left, total, block = size, hashlib.sha256(), bytearray()
            while part := await answer.receive():
                if (left := left - len(part)) < 0:
                    return False
                total.update(part)
                block += part
                if len(block) >= BLOCK_BYTES or not left:
                    await sending.waiter.call(self._sink.write, block)
                    block = bytearray()
            return not left and f"sha256:{total.hexdigest()}" == sha256

        call = Call(DOWNLOAD_ROUTE, sending.seconds(size), sending.dispatch, sending.body)
        if not await sending.link.call(call, read, sending.retry_seconds):
            message = "signs another size or hash than the content that the worker sent has"
            raise EvidenceRejected([Violation("download_mismatch", "payload", message)])
