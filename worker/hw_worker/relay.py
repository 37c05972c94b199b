"""Moves results, live output and files between a caller and the supervisor, a piece at a time.

The next piece is read only when the last has been taken, so the slower side sets the pace and nothing is held whole.
The worker never looks into these bytes.
"""

import asyncio
import base64
from collections.abc import AsyncIterator, Awaitable, Callable

from aiohttp import web

from hw_spec.config import WorkerConfig
from hw_spec.limits import MIB
from hw_spec.service import EVENT_STREAM, UNPLACED_HEADER, Interim, LiveOutput, ResultHead
from hw_worker.responses import JSON, NOSNIFF, respond, too_slow, unavailable
from hw_worker.supervisor_socket import PIECE_BYTES, Frame, SupervisorConnection, SupervisorUnavailable, stuck

_OUTPUT_EVENTS: dict[int, bytes] = {Interim.STDOUT: b"stdout", Interim.STDERR: b"stderr", Interim.OPEN: b"open"}
_EVENT_END = b"\n\n"
_KEEP_ALIVE = b":" + _EVENT_END
_KEEP_ALIVE_SECONDS = 15


async def read_pieces(
    read: Callable[[int], Awaitable[bytes]], size: int, seconds: int
) -> AsyncIterator[tuple[bytes, float]]:
    """Yields up to `size` bytes in pieces. Each MiB gets `seconds`, and each piece comes with its MiB's deadline.

    Raises TimeoutError if a read passes the deadline.
    """
    loop, done, deadline = asyncio.get_running_loop(), 0, 0.0
    while done < size:
        if done % MIB == 0:
            deadline = loop.time() + seconds
        async with asyncio.timeout_at(deadline):
            piece = await read(min(PIECE_BYTES, size - done, MIB - done % MIB))
        if not piece:
            return
        done += len(piece)
        yield piece, deadline


def send_continue(request: web.BaseRequest) -> None:
    """Tells a caller who sent `Expect: 100-continue` to go on with the body."""
    if request.headers.get("Expect", "").lower() == "100-continue" and request.transport:
        request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")


class Relay:
    """Answers one HTTP request with what the supervisor says on `supervisor`, where the request has been sent."""

    def __init__(self, request: web.BaseRequest, supervisor: SupervisorConnection, config: WorkerConfig) -> None:
        self._request = request
        self._supervisor = supervisor
        self._config = config

    async def result(self) -> web.StreamResponse:
        """Waits for the operation to end, and answers with its result as JSON."""
        return await self._result_or_problem(await self._supervisor.receive())

    async def upload(self, size: int) -> web.StreamResponse:
        """Passes the request's body on once the supervisor has room for it, and answers with the result."""
        frame = await self._supervisor.receive()
        if frame.code == Interim.CONTINUE:
            self._supervisor.is_reusable = False  # the supervisor may stop reading in the middle of the body
            send_continue(self._request)
            sending, answer = (
                asyncio.create_task(self._send_body(size)),
                asyncio.create_task(self._supervisor.receive()),
            )
            try:
                # A cancelled upload is answered while its body is still on the way.
                await asyncio.wait((sending, answer), return_when=asyncio.FIRST_COMPLETED)
                if not answer.done():
                    sending.result()
                frame = await answer
            finally:
                sending.cancel()
                answer.cancel()
        return await self._result_or_problem(frame)

    async def download(self) -> web.StreamResponse:
        """Answers with the bytes of a stored file."""
        frame = await self._supervisor.receive_within(self._config.idle_seconds)
        if frame.code != Interim.CONTENT:
            return respond(frame.code, frame.body)
        return await self._raw_body({"Content-Type": "application/octet-stream"}, self._config.request_seconds)

    async def events(self) -> web.StreamResponse:
        """Answers with server-sent events: the output as it comes, and last a `result` or a `problem`.

        The HTTP head waits for the first event, so that a refusal is still an HTTP status that a client acts on.
        """
        response = web.StreamResponse(headers={"Content-Type": EVENT_STREAM, "Cache-Control": "no-store", **NOSNIFF})
        try:
            while (frame := await self._receive_with_keep_alive(response)).code in _OUTPUT_EVENTS:
                output = LiveOutput(base64=base64.b64encode(frame.body).decode())
                data = b"{}" if frame.code == Interim.OPEN else output.to_json()
                await self._write(response, _event_start(_OUTPUT_EVENTS[frame.code]) + data + _EVENT_END)
            if frame.code == Interim.RESULT:
                if not response.prepared:
                    response.headers.update(_placement_header(frame))
                await self._copy(response, self._config.idle_seconds, _event_start(b"result"), _EVENT_END)
            elif response.prepared:
                await self._write(response, _event_start(b"problem") + frame.body + _EVENT_END)
            else:
                return respond(frame.code, frame.body)
        except (OSError, SupervisorUnavailable):
            self._abort()
        return response

    async def _result_or_problem(self, frame: Frame) -> web.StreamResponse:
        if frame.code != Interim.RESULT:
            return respond(frame.code, frame.body)
        return await self._raw_body({"Content-Type": JSON, **_placement_header(frame)}, self._config.idle_seconds)

    async def _raw_body(self, headers: dict[str, str], seconds: int) -> web.StreamResponse:
        """Answers 200 with the raw bytes that the last frame announced. A single piece leaves in one write."""
        size, headers = self._supervisor.unread_bytes, headers | NOSNIFF
        response = web.StreamResponse(headers=headers)
        response.content_length = size
        try:
            if size <= PIECE_BYTES:
                async with asyncio.timeout(seconds):
                    return web.Response(body=await self._supervisor.read_piece(size), headers=headers)
            await self._copy(response, seconds)
        except (OSError, SupervisorUnavailable):
            self._abort()
        return response

    async def _copy(self, response: web.StreamResponse, seconds: int, before: bytes = b"", after: bytes = b"") -> None:
        """Writes the announced raw bytes between `before` and `after`. Raises TimeoutError if a MiB takes too long."""
        supervisor = self._supervisor
        async for piece, deadline in read_pieces(supervisor.read_piece, supervisor.unread_bytes, seconds):
            async with asyncio.timeout_at(deadline):
                await response.prepare(self._request)
                await response.write(before + piece + (b"" if supervisor.unread_bytes else after))
            before = b""

    async def _write(self, response: web.StreamResponse, data: bytes) -> None:
        async with asyncio.timeout(self._config.idle_seconds):
            await response.prepare(self._request)
            await response.write(data)

    async def _receive_with_keep_alive(self, response: web.StreamResponse) -> Frame:
        """Waits for the next frame, and writes comments meanwhile. A supervisor that stops gives a 503 frame."""
        receiving = asyncio.create_task(self._supervisor.receive())
        try:
            while not (await asyncio.wait([receiving], timeout=_KEEP_ALIVE_SECONDS))[0]:
                await self._write(response, _KEEP_ALIVE)
            return receiving.result()
        except SupervisorUnavailable as error:
            return Frame(503, unavailable(error).to_json())
        finally:
            receiving.cancel()

    async def _send_body(self, size: int) -> None:
        """Copies the request's body to the supervisor. Raises if either side is too slow."""
        caller_seconds, supervisor_seconds = self._config.request_seconds, self._config.idle_seconds
        try:
            async for piece, _ in read_pieces(self._request.content.read, size, caller_seconds):
                try:
                    async with asyncio.timeout(supervisor_seconds):
                        await self._supervisor.send_content(piece)
                except SupervisorUnavailable:
                    return  # it has stopped reading, and its answer says why
                except TimeoutError:
                    raise stuck(supervisor_seconds) from None
        except TimeoutError:
            raise too_slow(caller_seconds) from None

    def _abort(self) -> None:
        """Drops the caller's connection. Once a 200 is under way, nothing else can say that it failed."""
        if self._request.transport:
            self._request.transport.abort()


def _event_start(name: bytes) -> bytes:
    return b"event: " + name + b"\ndata: "


def _placement_header(result: Frame) -> dict[str, str]:
    return {} if ResultHead.from_json(result.body).placed else {UNPLACED_HEADER: "1"}
