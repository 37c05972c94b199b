"""Turns what the supervisor says into HTTP: whole answers, live output, and files in both directions."""

import asyncio
import base64
import contextlib
import re
from collections.abc import AsyncIterator, Awaitable, Callable

from aiohttp import web

from hw_spec.limits import MIB
from hw_spec.reasons import NOT_KEPT
from hw_spec.service import EVENT_STREAM, UNPLACED_HEADER, Interim, Problem
from hw_worker.supervisor_link import Line, SupervisorUnavailable

JSON, _PROBLEM = "application/json", "application/problem+json"
_NOSNIFF = {"X-Content-Type-Options": "nosniff"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "1"}}
_EVENTS: dict[int, bytes] = {Interim.STDOUT: b"stdout", Interim.STDERR: b"stderr", 200: b"result"}
#: The supervisor writes the three ids, the mode and the status before the reason.
_UNPLACED = re.compile(rb'\{"schemaVersion":1,(?:"\w+":"[^"]*",){5}"reason":"(?:%b)"' % "|".join(NOT_KEPT).encode())
_KEEP_ALIVE_SECONDS = 15
_CHUNK_BYTES = 1 << 18


class Rejection(Exception):
    def __init__(self, status: int, detail: str, **headers: str) -> None:
        self.problem = Problem.of(status, detail)
        self.headers = headers


def whole(status: int, body: bytes, content_type: str | None = None) -> web.Response:
    content_type = content_type or (JSON if status == 200 else _PROBLEM)
    headers = {"Content-Type": content_type, **_NOSNIFF, **_HEADERS.get(status, {}), **_placing(body)}
    return web.Response(status=status, body=body, headers=headers)


def _placing(result: bytes) -> dict[str, str]:
    return {UNPLACED_HEADER: "1"} if _UNPLACED.match(result) and b'"sandboxProfileHash":null' in result else {}


def unavailable(error: SupervisorUnavailable) -> Problem:
    return Problem.of(503, f"{error} Send the same dispatch again shortly.")


def too_slow(seconds: int) -> Rejection:
    return Rejection(408, f"The body must arrive within {seconds} s for each MiB. Nothing ran; send it again.")


async def paced(read: Callable[[int], Awaitable[bytes]], size: int, seconds: int) -> AsyncIterator[tuple[bytes, float]]:
    """Up to `size` bytes, each chunk with the time by which its MiB must be through. Raises TimeoutError."""
    loop, done, deadline = asyncio.get_running_loop(), 0, 0.0
    while done < size:
        if done % MIB == 0:
            deadline = loop.time() + seconds
        async with asyncio.timeout_at(deadline):
            chunk = await read(min(_CHUNK_BYTES, size - done, MIB - done % MIB))
        if not chunk:
            return
        done += len(chunk)
        yield chunk, deadline


def invite_body(request: web.BaseRequest) -> None:
    if request.headers.get("Expect", "").lower() == "100-continue" and request.transport:
        request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")


async def upload(request: web.BaseRequest, line: Line, size: int, seconds: int) -> web.Response:
    """The body is read only once the supervisor has room for it."""
    code, body = await line.receive()
    if code != Interim.CONTINUE:
        return whole(code, body)
    invite_body(request)

    async def relay() -> None:
        with contextlib.suppress(SupervisorUnavailable):  # the answer says why
            async for chunk, _ in paced(request.content.read, size, seconds):
                await line.send_content(chunk)

    sending, answer = asyncio.create_task(relay()), asyncio.create_task(line.receive())
    try:
        # A cancel is answered while the body is still on its way.
        await asyncio.wait((sending, answer), return_when=asyncio.FIRST_COMPLETED)
        if sending.done():
            sending.result()
        return whole(*await answer)
    except TimeoutError:
        raise too_slow(seconds) from None
    finally:
        sending.cancel()
        answer.cancel()
        line.close()


async def download(request: web.BaseRequest, line: Line, seconds: int) -> web.StreamResponse:
    code, body = await line.receive()
    if code != Interim.CONTENT:
        return whole(code, body)
    response = web.StreamResponse(headers={"Content-Type": "application/octet-stream", **_NOSNIFF})
    left = response.content_length = int(body)
    await response.prepare(request)
    try:
        async for chunk, deadline in paced(line.reader.read, left, seconds):
            async with asyncio.timeout_at(deadline):
                await response.write(chunk)
            left -= len(chunk)
    except OSError:
        pass
    if left and request.transport:
        request.transport.abort()  # the status has been sent, so only a short body can say that it failed
    return response


async def events(request: web.BaseRequest, line: Line, seconds: int) -> web.StreamResponse:
    """The head waits for the first event, so that a refusal is still an HTTP status that a client acts on."""
    response = web.StreamResponse(headers={"Content-Type": EVENT_STREAM, "Cache-Control": "no-store", **_NOSNIFF})
    message = asyncio.ensure_future(line.receive())
    try:
        while True:
            code, text = 0, b":\n\n"
            if (await asyncio.wait([message], timeout=_KEEP_ALIVE_SECONDS))[0]:
                try:
                    code, body = message.result()
                except SupervisorUnavailable as error:
                    code, body = 503, unavailable(error).to_json()
                if code > 200 and not response.prepared:
                    return whole(code, body)
                if code == 200 and not response.prepared:
                    response.headers.update(_placing(body))
                if code < 200:
                    body, message = b'{"base64":"%b"}' % base64.b64encode(body), asyncio.ensure_future(line.receive())
                text = b"event: %b\ndata: %b\n\n" % (_EVENTS.get(code, b"problem"), body)
            async with asyncio.timeout(seconds):
                await response.prepare(request)
                await response.write(text)
            if code >= 200:
                return response
    except OSError:
        if request.transport:
            request.transport.abort()
        return response
    finally:
        message.cancel()
