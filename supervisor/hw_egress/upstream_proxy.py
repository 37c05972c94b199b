"""The way out through another proxy. The dialer speaks to it first, so that only the dialer has its password."""

import asyncio
import base64
import re
import socket
from typing import Any

import h11

from hw_egress.dial_line import Destination
from hw_egress.rules import Refused, is_listed, join_authority, split_authority

_ANSWER_SECONDS = 30
_ANSWER_MAX_BYTES = 1 << 15
_METHOD_AND_PATH = re.compile(r"([-!#$%&'*+.^_`|~0-9A-Za-z]+) (/[!-~]*|\*)")


class UpstreamProxy:
    def __init__(self, settings: dict[str, Any]) -> None:
        self.host, self.port = split_authority(settings["url"].removeprefix("http://"), None)
        self.password: str | None = None
        self._user = settings["user"]
        self._direct_hosts = frozenset(settings["directHosts"])

    def serves(self, host: str) -> bool:
        return not is_listed(host, self._direct_hosts)

    def opening(self, wanted: Destination) -> bytes:
        """A whole CONNECT, or the first lines of a plain request: many proxies allow no tunnel to port 80."""
        token = base64.b64encode(f"{self._user}:{self.password}".encode()).decode()
        password = f"Proxy-Authorization: Basic {token}\r\n" if self.password else ""
        if wanted.request is None:
            authority = join_authority(wanted.host, wanted.port)
            return f"CONNECT {authority} HTTP/1.1\r\nHost: {authority}\r\n{password}\r\n".encode()
        if not (request := _METHOD_AND_PATH.fullmatch(wanted.request)):
            raise Refused("bad_request", 400)
        if request[1].upper() in ("CONNECT", "TRACE", "TRACK"):  # the last two would echo the password
            raise Refused("method_not_allowed")
        url = f"http://{join_authority(wanted.host, wanted.port, 80)}{'' if request[2] == '*' else request[2]}"
        return f"{request[1]} {url} HTTP/1.1\r\n{password}".encode()

    async def begin(self, connected: socket.socket, opening: bytes, is_tunnel: bool) -> None:
        try:
            async with asyncio.timeout(_ANSWER_SECONDS):
                await asyncio.get_running_loop().sock_sendall(connected, opening)
                status = await _read_status(connected) if is_tunnel else 200
        except (OSError, h11.ProtocolError):
            raise Refused("upstream_failed", 502) from None
        if status in (401, 407):  # tinyproxy answers a wrong password with 401
            raise Refused("upstream_auth_failed", 502)
        if not 200 <= status < 300:
            raise Refused("upstream_refused", 502)


async def _read_status(connected: socket.socket) -> int:
    """It reads a byte at a time, because whatever follows the answer belongs to the tunnel."""
    parser = h11.Connection(h11.CLIENT)
    parser.send(h11.Request(method="CONNECT", target="-", headers=[("Host", "-")]))
    for _ in range(_ANSWER_MAX_BYTES):
        parser.receive_data(await asyncio.get_running_loop().sock_recv(connected, 1))
        if isinstance(event := parser.next_event(), h11.Response):
            return event.status_code
    raise OSError("the answer is too long")
