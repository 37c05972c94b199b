"""The fork server, which starts each operation's two processes. It never sees a secret or a byte of traffic.

Descriptor 0 is its control socket. For each operation the supervisor sends two channels there, the dialer's and the
proxy's, and writes a plan to each as one line of JSON. Each process confines itself and answers `ready`, or else
with what went wrong. Once it has checked their walls, the supervisor sends the listener to the proxy, and
then the secrets, as a line to each. It sends those again when they are rotated.

When the supervisor shuts its side of the proxy's channel, the proxy closes every connection and writes its report.
When it closes the dialer's, the dialer exits, and the kernel kills the proxy.
"""

import asyncio
import contextlib
import encodings.idna  # noqa: F401  (nothing can be imported from an empty file system)
import gc
import json
import os
import signal
import socket
import ssl
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any, NoReturn

from hw_egress import confine, resolver, tls
from hw_egress.access import Access
from hw_egress.dial_line import DialLine, serve_dials
from hw_egress.dialer import Dialer
from hw_egress.listener import OperationListener
from hw_egress.rules import ProxyRules
from hw_egress.service import Service

_LINE_MAX_BYTES = 1 << 24


def main() -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that the kernel reaps them
    supervisor, roots = socket.socket(fileno=0), tls.HostRoots()
    resolver.load_libraries()
    gc.freeze()  # or each child's collector would touch, and so copy, all of this memory
    while len(fds := socket.recv_fds(supervisor, 1, 2)[1]) == 2:
        with socket.socket(fileno=fds[0]) as dialers, socket.socket(fileno=fds[1]) as proxys:
            context = roots.current()
            with contextlib.suppress(OSError):  # the supervisor sees the channels close
                if os.fork() == 0:
                    _start_both(dialers, proxys, context)


def _start_both(dialers: socket.socket, proxys: socket.socket, roots: ssl.SSLContext) -> NoReturn:
    try:
        # The supervisor's log is no place for what these processes might say.
        confine.silence_standard_streams()
        asking, answering = socket.socketpair(type=socket.SOCK_SEQPACKET)
        if os.fork() == 0:
            dialers.close()
            answering.close()
            _be_proxy(proxys, asking, roots)
        else:
            proxys.close()
            asking.close()
            _be_dialer(dialers, answering)
    finally:
        os._exit(0)


def _be_dialer(channel: socket.socket, line: socket.socket) -> None:
    with _starting(channel) as plan:
        loop = asyncio.new_event_loop()
        dialer = Dialer(ProxyRules.from_wire(plan["policy"]), plan["policy"].get("upstream"))
        confine.enter(resolver.files(), bytes.fromhex(plan["filter"]))
    serving = loop.create_task(serve_dials(line, dialer.dial))
    loop.run_until_complete(_rotate_until_shut(channel, dialer.rotate))
    serving.cancel()


def _be_proxy(channel: socket.socket, line: socket.socket, roots: ssl.SSLContext) -> None:
    with _starting(channel) as plan:
        loop = asyncio.new_event_loop()
        access, contexts = Access(plan["rules"], plan["credentials"]), tls.Contexts(roots, plan["leaf"])
        confine.enter({}, bytes.fromhex(plan["filter"]))
    listener = socket.socket(fileno=socket.recv_fds(channel, 1, 1)[1][0])
    service = Service(ProxyRules.from_wire(plan["policy"]), access, contexts, DialLine(line, loop).dial)
    report = loop.run_until_complete(_serve_until_shut(OperationListener(listener, service), channel, access.rotate))
    channel.setblocking(True)
    channel.sendall(json.dumps(report).encode())


@contextlib.contextmanager
def _starting(channel: socket.socket) -> Iterator[dict[str, Any]]:
    """Gives the plan. The supervisor sends nothing more until it has the answer."""
    try:
        with channel.makefile("rb") as stream:
            yield json.loads(stream.readline(_LINE_MAX_BYTES))
    except OSError as error:
        channel.sendall(str(error).encode())
        raise
    channel.sendall(b"ready")


async def _serve_until_shut(
    operation: OperationListener, channel: socket.socket, rotate: Callable[[Any], None]
) -> dict[str, Any]:
    serving = asyncio.create_task(operation.serve())
    await _rotate_until_shut(channel, rotate)
    serving.cancel()
    await asyncio.wait([serving])
    return operation.report()


async def _rotate_until_shut(channel: socket.socket, rotate: Callable[[Any], None]) -> None:
    async for line in _lines(channel):
        rotate(json.loads(line))


async def _lines(channel: socket.socket) -> AsyncIterator[bytes]:
    channel.setblocking(False)
    rest = b""
    while more := await asyncio.get_running_loop().sock_recv(channel, 1 << 16):
        *whole, rest = (rest + more).split(b"\n")
        for line in whole:
            yield line
