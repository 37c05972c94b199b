"""A WebSocket on which a caller sends one call at a time, and gets its answer. The worker does not look into either.

An answer is a binary message. A problem is a text message, after which the socket is closed, unless it only says that
the answer is too large. Whatever goes wrong here, the caller can post the same call: it runs at most once.
"""

import contextlib
from collections.abc import Callable

from aiohttp import WSMsgType, web

from hw_spec.errors import refuse
from hw_spec.service import CALL_SOCKET_MAX_BYTES, CALLS_ROUTE, Interim, Problem, Verb
from hw_worker.connections import Connection
from hw_worker.responses import unavailable
from hw_worker.supervisor_socket import Frame, SupervisorPool, SupervisorUnavailable

_TOO_LARGE = Problem.of(413, f"The call is over, but its answer is too large. Post the same call to {CALLS_ROUTE}.")


async def serve(
    request: web.BaseRequest,
    connection: Connection,
    pool: SupervisorPool,
    max_bytes: int,
    in_flight: Callable[[], contextlib.AbstractContextManager[bool]],
) -> web.StreamResponse:
    """`in_flight` counts one call for a drain, and says whether the token still holds."""
    socket = web.WebSocketResponse(compress=False, max_msg_size=min(max_bytes, CALL_SOCKET_MAX_BYTES))
    if not socket.can_prepare(request):
        raise refuse("Upgrade", f"this route is a WebSocket; open one, or post each call to {CALLS_ROUTE}")
    with contextlib.suppress(ConnectionError):
        await socket.prepare(request)
        connection.end_request()  # between calls it is an idle connection like any other
        while (message := await socket.receive()).type == WSMsgType.BINARY:
            with in_flight() as is_authorized:
                if not is_authorized:
                    break
                connection.begin_request(is_whole=True)
                answer = await _ask(pool, message.data)
                connection.end_request()
                await (socket.send_bytes(answer.body) if answer.code == 200 else socket.send_str(answer.body.decode()))
            if answer.code not in (200, _TOO_LARGE.status):
                break
    return socket


async def _ask(pool: SupervisorPool, call: bytes) -> Frame:
    try:
        with await pool.connect() as supervisor:
            supervisor.send_request(Verb.CALL, call)
            if (frame := await supervisor.receive()).code != Interim.RESULT:
                return frame
            if supervisor.unread_bytes > CALL_SOCKET_MAX_BYTES:
                return Frame(_TOO_LARGE.status, _TOO_LARGE.to_json())
            return Frame(200, await supervisor.read_piece(supervisor.unread_bytes))
    except SupervisorUnavailable as error:
        return Frame(503, unavailable(error).to_json())
