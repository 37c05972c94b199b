"""The worker's line to the supervisor: one connection for each request, so there is no state to recover."""

import asyncio
import socket

from hw_spec.service import FRAME, Verb

_CHUNK_BYTES = 1 << 16


class SupervisorUnavailable(Exception):
    pass


async def ask(path: str, verb: Verb, body: bytes = b"") -> tuple[int, bytes]:
    """The HTTP status and the JSON to answer with. Cancelling this call tells the supervisor of a hang-up."""
    loop = asyncio.get_running_loop()
    with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as line:
        try:
            line.connect(path)  # a Unix socket connects at once, or not at all
        except OSError as error:
            raise SupervisorUnavailable(f"The supervisor cannot be reached ({error.strerror}); nothing ran.") from None
        answer = bytearray()
        try:
            await loop.sock_sendall(line, FRAME.pack(verb, len(body)) + body)
            while chunk := await loop.sock_recv(line, _CHUNK_BYTES):
                answer += chunk
                if len(answer) >= FRAME.size:
                    status, length = FRAME.unpack_from(answer)
                    if len(answer) == FRAME.size + length:
                        return status, bytes(answer[FRAME.size :])
        except OSError:
            pass
    raise SupervisorUnavailable("The supervisor stopped before it answered, and its sandboxes with it.")
