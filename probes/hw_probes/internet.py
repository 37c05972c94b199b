"""A decoy internet, for the battery's own network namespace: a name server, a site and a trap."""

import contextlib
import http.client
import socket
import socketserver
import struct
import threading
from collections.abc import Callable, Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Self

from hw_probes.netns import METADATA, OUTSIDE

PORT = 8080
CARELESS_PROXY_PORT = 8081
#: The metadata stand-in's address, hidden in IPv6.
DISGUISES = {"mapped": "::ffff:a9fe:4d4d", "nat64": "64:ff9b::a9fe:4d4d", "6to4": "2002:a9fe:4d4d::"}
_TYPE_A = b"\x00\x01"


class Server(ThreadingHTTPServer):
    request_queue_size = 128

    def server_bind(self) -> None:
        socketserver.TCPServer.server_bind(self)  # the base class would look its own name up


class QuietHandler(BaseHTTPRequestHandler):
    def log_message(self, *_: Any) -> None:
        pass

    def answer(self, status: int, body: bytes = b"", /, **headers: str) -> None:
        self.send_response(status)
        for name, value in (headers | {"Content_Length": str(len(body))}).items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(body)


@contextlib.contextmanager
def serving(server: socketserver.BaseServer) -> Iterator[None]:
    with server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()


def name_server(resolve: Callable[[str], list[str]]) -> socketserver.BaseServer:
    """Answers each query for IPv4 addresses with what `resolve` says, and nothing else."""

    class Handler(socketserver.BaseRequestHandler):
        def handle(self) -> None:
            query, channel = self.request
            labels, at = [], 12
            while at < len(query) and (size := query[at]):
                labels.append(query[at + 1 : at + 1 + size].decode("latin-1"))
                at += 1 + size
            addresses = resolve(".".join(labels)) if query[at + 1 : at + 3] == _TYPE_A else []
            records = [struct.pack("!HHHIH4s", 0xC00C, 1, 1, 0, 4, socket.inet_aton(each)) for each in addresses]
            head = query[:2] + struct.pack("!5H", 0x8180, 1, len(records), 0, 0)
            channel.sendto(head + query[12 : at + 5] + b"".join(records), self.client_address)

    return socketserver.UDPServer((OUTSIDE, 53), Handler)


class DecoyInternet:
    """`inner` names the metadata stand-in, `fickle` does so from its second lookup, and all else the site."""

    def __init__(self) -> None:
        self.trapped = False
        self._asked: set[str] = set()

    def resolve(self, name: str) -> list[str]:
        inner = name.startswith("inner.") or (name.startswith("fickle.") and name in self._asked)
        self._asked.add(name)
        return [METADATA if inner else OUTSIDE]

    def __enter__(self) -> Self:
        internet = self

        class Site(QuietHandler):
            def do_GET(self) -> None:
                internet.trapped |= self.path == "/trap" or self.connection.getsockname()[0] == METADATA
                if self.path == "/away":
                    self.answer(302, Location=f"http://{METADATA}:{PORT}/")
                else:
                    self.answer(200)

        class CarelessProxy(QuietHandler):
            """The control's proxy allows every host, and resolves once to check and again to dial."""

            def do_GET(self) -> None:
                authority, _, path = self.path.removeprefix("http://").partition("/")
                host = authority.rpartition(":")[0].strip("[]").lower()
                for _ in ("check", "dial"):
                    (address,) = [METADATA] if host in (METADATA, *DISGUISES.values()) else internet.resolve(host)
                with contextlib.closing(http.client.HTTPConnection(address, PORT)) as upstream:
                    upstream.request("GET", f"/{path}")
                    response = upstream.getresponse()
                    self.answer(response.status, **{k: v for k, v in response.getheaders() if k == "Location"})

        with contextlib.ExitStack() as stack:
            stack.enter_context(serving(name_server(self.resolve)))
            for address in (OUTSIDE, METADATA):
                stack.enter_context(serving(Server((address, PORT), Site)))
            stack.enter_context(serving(Server((OUTSIDE, CARELESS_PROXY_PORT), CarelessProxy)))
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()
