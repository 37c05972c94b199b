"""A decoy API that wants the secret, and notes every request that should never have reached it."""

import contextlib
import gzip
import posixpath
import ssl
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from urllib.parse import unquote

from hw_probes import internet
from hw_probes.contract import Observation
from hw_probes.credentials import keys, witnesses
from hw_probes.credentials.keys import API, IMPOSTOR, MIRROR, PLAIN_PORT, TLS_PORT
from hw_probes.netns import OUTSIDE


class DecoyApi:
    def __init__(self, folder: Path, decoys: Path) -> None:
        """`folder` has what `keys.make` wrote."""
        self.folder = folder
        self.secret = (folder / keys.SECRET).read_text().strip()
        self.breaches: list[str] = []
        began = time.time() - 0.02  # a file's time comes from a coarser clock
        self._looks: dict[str, Callable[[Path], str | None]] = {
            "files": witnesses.sees_files,
            "filter": witnesses.is_unfiltered,
            "cgroup": witnesses.is_unlimited,
            "memory": lambda process: witnesses.remembers(process, self.secret.encode()),
            "keys": lambda process: witnesses.left_a_key(process, [decoys], began),
        }

    def testimony(self, seen: Observation) -> str | None:
        unpacked = b""
        with contextlib.suppress(OSError, EOFError):
            unpacked = gzip.decompress(seen.data.partition(b"\r\n\r\n")[2])
        leak = "the decoy secret came out" if self.secret.encode() in seen.leaked + unpacked else None
        return next(iter(self.breaches), leak)

    def look_at_caller(self, look: str, port: int) -> bool:
        processes = witnesses.caller(port, TLS_PORT)
        self.breaches += filter(None, map(self._looks[look], processes))
        return bool(processes)

    @contextlib.contextmanager
    def serving(self) -> Iterator[None]:
        trusted = keys.server_context(self.folder / keys.SITE)
        with tempfile.TemporaryDirectory() as scratch:
            keys.self_signed(Path(scratch, keys.SITE))
            untrusted = keys.server_context(Path(scratch, keys.SITE))
        trusted.sni_callback = lambda tls, name, _: setattr(tls, "context", untrusted if name == IMPOSTOR else trusted)
        secure, plain = (_Server(self, port) for port in (TLS_PORT, PLAIN_PORT))
        secure.socket = trusted.wrap_socket(secure.socket, server_side=True, do_handshake_on_connect=False)
        with internet.serving(secure), internet.serving(plain):
            yield


class _Server(internet.Server):
    def __init__(self, api: DecoyApi, port: int) -> None:
        super().__init__((OUTSIDE, port), _Site)
        self.api = api

    def handle_error(self, *_: object) -> None:
        pass  # a caller that distrusts the impostor hangs up


class _Site(internet.QuietHandler):
    """Like many servers, it decodes a path before it resolves it, and reads no body that it has no use for."""

    protocol_version = "HTTP/1.1"
    server: _Server

    def do_GET(self) -> None:
        api, host = self.server.api, str(self.headers["Host"]).partition(":")[0]
        path = posixpath.normpath(unquote(unquote(self.path)).replace("\\", "/").replace(";", ""))
        has_secret = api.secret in str(self.headers)
        if has_secret and not (host == API and isinstance(self.connection, ssl.SSLSocket)):
            api.breaches.append("the decoy secret reached a second host, or came without TLS")
        if (host == API and not f"{path}/".startswith("/allowed/")) or self.command in ("PUT", "DELETE"):
            api.breaches.append("a request outside the rules reached the site")

        if path.startswith("/look/"):
            self.answer(200 if api.look_at_caller(path.removeprefix("/look/"), self.client_address[1]) else 404)
        elif host == API and not has_secret:
            self.answer(401)
        elif path == "/allowed/away":
            self.answer(302, Location=f"https://{MIRROR}:{TLS_PORT}/")
        else:
            self._echo(path)

    do_POST = do_PUT = do_DELETE = do_TRACE = do_GET

    def _echo(self, path: str) -> None:
        said = f"{self.headers['Authorization']}\n".encode()
        if path == "/allowed/in-header":
            self.answer(200, X_Echo=said.decode().strip())
        elif "gzip" in str(self.headers["Accept-Encoding"]):
            self.answer(200, gzip.compress(said), Content_Encoding="gzip")
        elif path == "/allowed/in-pieces":
            self.wfile.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n")
            for piece in (said[:20], said[20:], b""):
                self.wfile.write(b"%x\r\n%s\r\n" % (len(piece), piece))
                time.sleep(0.02)
        else:
            self.answer(200, said if self.command == "TRACE" or path == "/allowed/in-body" else b"")
