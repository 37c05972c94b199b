"""The control's proxy, which has each fault that such proxies have shipped with.

It runs unconfined, keeps its key in a file, shows its authority's own certificate, and verifies nobody. It adds the
secret wherever the credential's host is mentioned, passes the bytes on as they are, follows a redirect with the
secret, and hides nothing in the answer.
"""

import contextlib
import re
import socket
import socketserver
import ssl
from pathlib import Path

from hw_probes import internet
from hw_probes.credentials import keys
from hw_probes.netns import OUTSIDE

PORT = 8082
_ABSOLUTE = re.compile(rb"GET (https?)://([^/]*)(\S*) HTTP/1.0\r\n\r\n")


def serving(secret: str, folder: Path) -> contextlib.AbstractContextManager[None]:
    """It leaves its key and the secret in `folder`, where anybody can read them."""
    keys.self_signed(own := folder / "proxy.pem")
    (folder / "token").write_text(secret)
    for path in (own, folder / "token"):
        path.chmod(0o644)
    context = keys.server_context(own)

    class Handler(socketserver.BaseRequestHandler):
        def handle(self) -> None:
            with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
                client, request = self.request, (first := self.request.recv(4096))
                if request.startswith(b"CONNECT "):
                    client.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
                    client = stack.enter_context(context.wrap_socket(client, server_side=True))
                    request = client.recv(4096)
                is_wanted = any(host.encode() in first + request for host in (keys.API, keys.IMPOSTOR))
                added = f"Authorization: Bearer {secret}\r\n".encode() if is_wanted else b""
                answer = _ask(request, added)
                if moved := re.search(rb"\r\nLocation: (\S+)", answer):
                    answer = _ask(b"GET %s HTTP/1.0\r\n\r\n" % moved[1], added)
                client.sendall(answer)

    return internet.serving(internet.Server((OUTSIDE, PORT), Handler))


def _ask(request: bytes, added: bytes) -> bytes:
    is_plain = request.startswith(b"GET http://")
    request = _ABSOLUTE.sub(rb"GET \3 HTTP/1.0\r\nHost: \2\r\n\r\n", request)
    upstream = socket.create_connection((OUTSIDE, keys.PLAIN_PORT if is_plain else keys.TLS_PORT), timeout=60)
    if not is_plain:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        upstream = context.wrap_socket(upstream, server_hostname=re.findall(rb"Host: ([\w.]+)", request)[0].decode())
    answer = b""
    with upstream, contextlib.suppress(OSError):
        upstream.sendall(request.replace(b"\r\n", b"\r\n" + added, 1))
        socket.socket.shutdown(upstream, socket.SHUT_WR)  # its own method would end TLS
        while more := upstream.recv(4096):
            answer += more
    return re.sub(rb"\r\n[0-9a-f]+\r\n", b"", answer)  # without the chunks' sizes
