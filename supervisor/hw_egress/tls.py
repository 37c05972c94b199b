"""TLS on both sides of an opened connection, by the standard library's OpenSSL."""

import contextlib
import os
import ssl

from hw_egress import confine
from hw_egress.rules import Refused
from hw_egress.streams import Stream

_RECORD_BYTES = 1 << 14
#: Where Debian and Red Hat keep the roots, for a Python whose OpenSSL looks elsewhere.
_BUNDLES = ("/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt")


def _new_context(protocol: ssl._SSLMethod) -> ssl.SSLContext:
    """A client's context verifies the certificate and the name."""
    context = ssl.SSLContext(protocol)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    context.options |= ssl.OP_NO_RENEGOTIATION
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # so that a caFile may hold an intermediate
    context.set_alpn_protocols(["http/1.1"])
    return context


class HostRoots:
    """Loading them takes longer than all the rest of a start, so the fork server does it, and again after a change."""

    def __init__(self) -> None:
        self._loaded: tuple[object, ...] = ()
        self._context = _new_context(ssl.PROTOCOL_TLS_CLIENT)

    def current(self) -> ssl.SSLContext:
        """It trusts nobody if the host has no roots that can be read."""
        path = next(filter(os.path.isfile, (*_BUNDLES, ssl.get_default_verify_paths().openssl_cafile)), "")
        try:
            status = os.stat(path)
            if (found := (path, status.st_ino, status.st_ctime_ns)) != self._loaded:
                self._loaded, self._context = found, _new_context(ssl.PROTOCOL_TLS_CLIENT)
                self._context.load_verify_locations(path)
        except OSError:
            self._loaded, self._context = (), _new_context(ssl.PROTOCOL_TLS_CLIENT)
        return self._context


class Contexts:
    def __init__(self, roots: ssl.SSLContext, leaf: str | None) -> None:
        """`leaf` is the key and the certificate for the opened hosts. This needs /proc."""
        self._verifying: dict[str | None, ssl.SSLContext] = {None: roots}
        self._serving = _new_context(ssl.PROTOCOL_TLS_SERVER) if leaf else None
        if self._serving and leaf:
            self._serving.num_tickets = 0
            _load_from_memory(self._serving, leaf)

    async def accept(self, client: Stream, hello: bytes) -> "TlsStream":
        try:
            if self._serving:
                return await TlsStream(client, self._serving, None, hello).shake_hands()
        except OSError:
            pass
        raise Refused("tls_failed")

    async def connect(self, server: Stream, host: str, authority: str | None) -> "TlsStream":
        if authority not in self._verifying:
            context = _new_context(ssl.PROTOCOL_TLS_CLIENT)
            context.load_verify_locations(cadata=authority)
            self._verifying[authority] = context
        try:
            return await TlsStream(server, self._verifying[authority], host).shake_hands()
        except ssl.SSLCertVerificationError:
            raise Refused("bad_certificate", 502) from None
        except OSError:
            raise Refused("connect_failed", 502) from None


def _load_from_memory(context: ssl.SSLContext, leaf: str) -> None:
    """The ssl module takes a key only from a path, and this one is on no disk."""
    with open(confine.memory_file(), "w") as file:
        file.write(leaf)
        file.flush()
        context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")


class TlsStream:
    """One task may receive while another sends."""

    def __init__(self, below: Stream, context: ssl.SSLContext, server: str | None, received: bytes = b"") -> None:
        """With the name of a `server`, this side is the client."""
        self._below = below
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._incoming.write(received)
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server is None, server)
        self._has_ended = False

    async def shake_hands(self) -> "TlsStream":
        while True:
            try:
                self._tls.do_handshake()
                return self
            except ssl.SSLWantReadError:
                pass
            finally:
                await self._below.send(self._outgoing.read())
            if not self._incoming.write(await self._below.receive()):
                raise ConnectionResetError

    async def receive(self) -> bytes:
        """Many servers close without saying so in TLS. HTTP's own framing then tells whether all has come."""
        while not (records := self._decrypt()) and not self._has_ended:
            self._has_ended = not self._incoming.write(await self._below.receive())
        return b"".join(records)

    def _decrypt(self) -> list[bytes]:
        records = []
        with contextlib.suppress(ssl.SSLWantReadError):
            while record := self._tls.read(_RECORD_BYTES):
                records.append(record)
            self._has_ended = True
        return records

    async def send(self, data: bytes) -> None:
        if data:
            self._tls.write(data)
            await self._below.send(self._outgoing.read())

    async def finish(self) -> None:
        with contextlib.suppress(ssl.SSLError):  # it would wait for the other side's
            self._tls.unwrap()
        await self._below.send(self._outgoing.read())
        await self._below.finish()
