"""The worker's line to the supervisor: one connection for each request, so there is no state to recover."""

import asyncio

from hw_spec.service import FRAME, Verb


class SupervisorUnavailable(Exception):
    pass


async def ask(path: str, verb: Verb, body: bytes = b"") -> tuple[int, bytes]:
    """The HTTP status and the JSON to answer with. Cancelling this call tells the supervisor of a hang-up."""
    try:
        reader, writer = await asyncio.open_unix_connection(path, limit=1 << 20)
    except OSError as error:
        raise SupervisorUnavailable(f"The supervisor cannot be reached ({error.strerror}); nothing ran.") from None
    try:
        writer.write(FRAME.pack(verb, len(body)) + body)
        status, length = FRAME.unpack(await reader.readexactly(FRAME.size))
        return status, await reader.readexactly(length)
    except (OSError, asyncio.IncompleteReadError):
        raise SupervisorUnavailable("The supervisor stopped before it answered, and its sandboxes with it.") from None
    finally:
        writer.transport.abort()
