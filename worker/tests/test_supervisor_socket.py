"""The worker's end of the supervisor's socket."""

import asyncio
import socket

import pytest

from hw_spec.service import FRAME, Verb
from hw_worker.supervisor_socket import Frame, SupervisorPool, SupervisorUnavailable


def test_an_answer_is_read_although_the_supervisor_has_closed_with_our_bytes_unread(open_folder):
    """The kernel then resets the connection, as it does after a cancelled upload."""

    async def ask(listener):
        with await SupervisorPool(listener.getsockname()).connect() as connection:
            connection.send_request(Verb.UPLOAD, b"unread")
            with listener.accept()[0] as supervisor:
                supervisor.sendall(FRAME.pack(400, 3) + b"why")
            while connection.is_open():
                await asyncio.sleep(0.01)
            await asyncio.sleep(0)  # for the reset to reach the reader
            assert await connection.receive() == Frame(400, b"why")
            with pytest.raises(SupervisorUnavailable):
                await connection.receive()

    with socket.create_server(str(open_folder / "socket"), family=socket.AF_UNIX) as listener:
        asyncio.run(ask(listener))
