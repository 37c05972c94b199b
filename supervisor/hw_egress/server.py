"""The proxy's main loop. Descriptor 0 is its control socket, whose other end the supervisor holds.

For each operation the supervisor sends two descriptors: the listener, and a channel. It writes the
policy to the channel as one line, and the proxy answers with an empty one. When the supervisor
shuts its side of the channel, the proxy closes every connection and writes its report.
"""

import asyncio
import contextlib
import json
import socket
from concurrent.futures import ThreadPoolExecutor

from hw_egress.listener import OperationListener
from hw_egress.rules import ProxyRules

_POLICY_MAX_BYTES = 1 << 22
_LOOKUP_THREADS = 256


async def _serve_operation(listener: socket.socket, channel: socket.socket) -> None:
    reader, writer = await asyncio.open_unix_connection(sock=channel, limit=_POLICY_MAX_BYTES)
    with listener, contextlib.closing(writer), contextlib.suppress(ConnectionError):
        operation = OperationListener(listener, ProxyRules.from_wire(json.loads(await reader.readline())))
        serving = asyncio.create_task(operation.serve())
        try:
            writer.write(b"\n")
            await reader.read()
        finally:
            serving.cancel()
            await asyncio.wait([serving])
        writer.write(json.dumps(operation.report()).encode())


async def _serve() -> None:
    loop, operations, ended = asyncio.get_running_loop(), set(), asyncio.Event()
    loop.set_default_executor(ThreadPoolExecutor(_LOOKUP_THREADS))
    supervisor = socket.socket(fileno=0)

    def receive() -> None:
        _, fds, _, _ = socket.recv_fds(supervisor, 1, 2)
        if len(fds) != 2:
            ended.set()
            return
        task = asyncio.create_task(_serve_operation(*(socket.socket(fileno=fd) for fd in fds)))
        operations.add(task)
        task.add_done_callback(operations.discard)

    loop.add_reader(supervisor, receive)
    await ended.wait()


def main() -> None:
    asyncio.run(_serve())
