"""Accepts one operation's connections, and counts them for its egress report."""

import asyncio
import socket
from typing import Any

from hw_egress.connection import Connection, Quota
from hw_egress.rules import ProxyRules

_ROWS_MAX = 100
_LOOKUPS_AT_ONCE = 8


class OperationListener:
    """Each operation has a listening socket of its own, which is how the proxy knows who is calling."""

    def __init__(self, listener: socket.socket, rules: ProxyRules) -> None:
        self._listener = listener
        self._tasks: set[asyncio.Task[None]] = set()
        self._rows: dict[tuple[str, int, str | None], list[int]] = {}
        self._unlisted = 0
        self._rules = rules
        self.quota = Quota(rules.max_bytes, asyncio.Semaphore(_LOOKUPS_AT_ONCE))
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
                connection = Connection(client, self._rules, self.quota)
                if len(self._tasks) >= self._rules.max_connections:
                    connection.refuse_over_limit()
                    self._count(connection)
                else:
                    self._start(connection)
                await asyncio.sleep(0)  # a flood of connections must not starve other operations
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
        if not (connection.host or connection.refusal):
            return  # it asked for nothing
        key = connection.host, connection.port, connection.refusal
        # Refusals cannot crowd the hosts that were reached out of the list, nor the reverse.
        if key in self._rows or sum((other[2] is None) == (key[2] is None) for other in self._rows) < _ROWS_MAX:
            row = self._rows.setdefault(key, [0, 0, 0])
            row[:] = row[0] + 1, row[1] + connection.sent, row[2] + connection.received
        else:
            self._unlisted += 1

    def report(self) -> dict[str, Any]:
        """The result's `egress` field, in its wire form."""
        rows = [
            {"host": host, "port": port, "reason": reason, "connections": n, "bytesSent": out, "bytesReceived": back}
            for (host, port, reason), (n, out, back) in self._rows.items()
        ]
        return {
            "allowed": [row for row in rows if row["reason"] is None],
            "refused": [row for row in rows if row["reason"] is not None],
            "unlistedConnections": self._unlisted,
            "bytesSent": self.bytes_sent,
            "bytesReceived": self.bytes_received,
        }
