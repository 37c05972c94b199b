"""Accepts one operation's connections, and counts them for its egress report."""

import asyncio
import socket
from typing import Any

from hw_egress.connection import Connection
from hw_egress.service import Service

_ROWS_MAX = 100


class OperationListener:
    def __init__(self, listener: socket.socket, service: Service) -> None:
        self._listener = listener
        self._tasks: set[asyncio.Task[None]] = set()
        self._rows: dict[tuple[str, int, str | None], list[int]] = {}
        self._unlisted = 0
        self._service = service
        self.bytes_sent = self.bytes_received = 0

    async def serve(self) -> None:
        """Accepts connections until it is cancelled. Every connection is closed and counted before it returns."""
        loop = asyncio.get_running_loop()
        self._listener.setblocking(False)
        try:
            while True:
                try:
                    client, _ = await loop.sock_accept(self._listener)
                except OSError:
                    await asyncio.sleep(0.05)  # out of descriptors, or the client has gone already
                    continue
                connection = Connection(client, self._service)
                if len(self._tasks) >= self._service.rules.max_connections:
                    connection.refuse_over_limit()
                    self._count(connection)
                else:
                    self._start(connection)
                await asyncio.sleep(0)  # a flood of connections must not starve those that are open
        finally:
            self._listener.close()
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)

    def _start(self, connection: Connection) -> None:
        def finished(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            connection.close()
            self._count(connection)

        task = asyncio.create_task(connection.serve())
        task.add_done_callback(finished)
        self._tasks.add(task)

    def _count(self, connection: Connection) -> None:
        self.bytes_sent += connection.sent
        self.bytes_received += connection.received
        host, port, refusal = connection.host, connection.port, connection.refusal
        if refusal and connection.has_served:
            self._add((host, port, None), connection.sent, connection.received)
            self._add((host, port, refusal), 0, 0)
        elif host or refusal:  # or else it asked for nothing
            self._add((host, port, refusal), connection.sent, connection.received)

    def _add(self, key: tuple[str, int, str | None], sent: int, received: int) -> None:
        # Refusals cannot crowd the hosts that were reached out of the list, nor the reverse.
        if key in self._rows or sum((other[2] is None) == (key[2] is None) for other in self._rows) < _ROWS_MAX:
            row = self._rows.setdefault(key, [0, 0, 0])
            row[:] = row[0] + 1, row[1] + sent, row[2] + received
        else:
            self._unlisted += 1

    def report(self) -> dict[str, Any]:
        """The result's fields `egress` and `credentials`, in their wire form."""
        rows = [
            {"host": host, "port": port, "reason": reason, "connections": n, "bytesSent": out, "bytesReceived": back}
            for (host, port, reason), (n, out, back) in self._rows.items()
        ]
        egress = {
            "allowed": [row for row in rows if row["reason"] is None],
            "refused": [row for row in rows if row["reason"] is not None],
            "unlistedConnections": self._unlisted,
            "bytesSent": self.bytes_sent,
            "bytesReceived": self.bytes_received,
        }
        return {"egress": egress, "credentials": self._service.uses()}
