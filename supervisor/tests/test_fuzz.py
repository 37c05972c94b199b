"""Seeded fuzzers for the parsers that meet hostile bytes. FUZZ_SEED and FUZZ_ROUNDS choose another or a longer run.

Nothing is dialled or looked up: the proxy's upstream is one end of a socket pair.
"""

import asyncio
import contextlib
import os
import random
import re
import socket
import ssl
import subprocess
import sys
from collections import Counter
from ipaddress import ip_address
from pathlib import Path

import pytest

from hw_egress import connection
from hw_egress.access import Access
from hw_egress.client_hello import HelloReader
from hw_egress.dial_line import Dialled
from hw_egress.listener import OperationListener
from hw_egress.rules import ProxyRules, Refused, parse_address, split_authority, unmapped
from hw_egress.service import Service
from hw_egress.tls import Contexts
from hw_spec.egress import EgressPolicy, EgressReport

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 2000))
POLICY = ProxyRules.from_wire(EgressPolicy.from_wire({"hosts": ["site.test", "*.site.test"]}).to_wire())


@pytest.fixture
def chance():
    return random.Random(int(os.environ.get("FUZZ_SEED", 0)))


def damaged(chance, data, splices):
    for _ in range(chance.randint(1, 3)):
        at, other = chance.randint(0, len(data)), chance.randint(0, len(data))
        put = chance.choice([b"", chance.randbytes(1), data[other : other + 16], *chance.choices(splices, k=3)])
        data = data[:at] + put + data[at + chance.choice([0, 0, 1, len(put), 6]) :]
    return data


def is_listed(host):
    return bool(re.fullmatch(r"([a-z0-9_-]+\.)*site\.test", host))


def test_the_capability_shells_parser(tmp_path):
    pytest.importorskip("ziglang")
    source = Path(__file__).parents[1] / "native/protocol_fuzz.zig"
    argv = [sys.executable, "-m", "ziglang", "test", "--test-filter", "fuzz", source]
    done = subprocess.run(argv, cwd=tmp_path, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stderr
    assert "fuzz the request parser...OK" in done.stderr


AUTHORITIES = [b"site.test", b"A.Site.test.:443", b"evil.test:80", b"192.0.2.1", b"0xc0.0.513", b"[::ffff:c000:201]:80"]
IN_HOSTS = [*b". .. : @ [ ] % * 0 0x 08 - _ / \\ # \0 .site.test 4294967296".split(b" "), b" ", b"\n"]
IN_HOSTS += [letter.encode() for letter in "\u3002\u017f\u212a\u0661"]


def test_a_host_has_one_spelling_and_the_resolver_reads_it_as_the_proxy_did(chance):
    seen = Counter()
    for _ in range(5 * ROUNDS):
        authority = damaged(chance, chance.choice(AUTHORITIES), IN_HOSTS).decode(errors="replace")
        try:
            host, port = split_authority(authority, 80)
        except Refused:
            continue
        assert split_authority(f"[{host}]:{port}" if ":" in host else f"{host}:{port}", None) == (host, port)
        try:
            numeric = socket.getaddrinfo(host.encode(), None, flags=socket.AI_NUMERICHOST)[0][4][0]
            assert unmapped(ip_address(numeric)) == parse_address(host), authority
        except socket.gaierror:
            assert parse_address(host) is None, authority
            assert re.fullmatch(rf"{re.escape(host)}\.?(:[0-9]*)?", authority, re.ASCII | re.IGNORECASE)
        try:
            POLICY.check_host(host, port)
            allowed = True
        except Refused:
            allowed = False
        assert allowed == (is_listed(host) and port in (80, 443)), authority
        seen["address" if parse_address(host) else allowed] += 1
    assert min(seen[kind] for kind in ("address", True, False)) > ROUNDS / 100


def name_that_openssl_reads(context, stream):
    names, received = [], ssl.MemoryBIO()
    context.sni_callback = lambda _, name, __: names.append(name)
    received.write(stream)
    with contextlib.suppress(ssl.SSLError):
        context.wrap_bio(received, ssl.MemoryBIO(), server_side=True).do_handshake()
    return names[0] if names else None


def names_that_we_read(stream, step):
    reader = HelloReader()
    try:
        answers = (reader.feed(stream[at : at + step]) for at in range(0, len(stream), step))
        return next((names for names in answers if names is not None), None)
    except Refused:
        return None


def vector(length_bytes, data):
    return len(data).to_bytes(length_bytes) + data


def some_hello(chance):
    """A hello, and its names if it is whole. Damage is at one layer, and the lengths around it stay right."""
    layer, named = chance.randrange(6), []

    def at(depth, data):
        return damaged(chance, data, [b"\0", b"\0\0", b"\1", b"\xff", b"\0\0\0\0"]) if depth == layer else data

    def server_name(counts=True):
        names = chance.choices([b"site.test", b"evil.test"], k=chance.choice([1, 1, 1, 2]))
        named.extend(name.decode() for name in names if counts)
        return b"\0\0" + vector(2, at(0, vector(2, b"".join(b"\0" + vector(2, name) for name in names))))

    extensions = [b"\0\x0d" + vector(2, vector(2, b"\4\3\x08\4")), b"\0\x15" + vector(2, server_name(counts=False))]
    extensions += [server_name() for _ in range(chance.choice([0, 1, 1, 1, 2]))]
    chance.shuffle(extensions)
    body = b"\3\3" + bytes(32) + vector(1, b"") + vector(2, b"\xc0\x2b\xc0\x2f") + vector(1, b"\0")
    message = at(3, b"\1" + vector(3, at(2, body + vector(2, at(1, b"".join(extensions))))))
    size = chance.choice([1, 7, 50, 1000])
    records = b"".join(b"\x16\3\1" + vector(2, message[i : i + size]) for i in range(0, len(message), size))
    return at(4, records), sorted(named) if layer == 5 else None


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # Python's, for a name that is not ASCII
def test_no_hello_gets_a_name_past_the_proxy_that_openssl_would_read(chance):
    context, agreed = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), 0
    for _ in range(ROUNDS):
        stream, named = some_hello(chance)
        ours = names_that_we_read(stream, len(stream))
        assert named is None or sorted(ours) == named, stream
        assert names_that_we_read(stream, chance.randint(1, 40)) == ours, stream
        if ours is not None and (theirs := name_that_openssl_reads(context, stream)):
            assert theirs in ours, stream
            agreed += 1
    assert agreed > ROUNDS / 20


SMUGGLED = b"GET http://evil.test/ HTTP/1.1\r\nHost: evil.test\r\n\r\n"
REQUESTS = [
    b"GET http://site.test/a?b HTTP/1.1\r\nHost: evil.test\r\nProxy-Authorization: secret\r\nAccept: */*\r\n\r\n",
    b"POST http://a.site.test:443 HTTP/1.1\r\nHost: site.test\r\nContent-Length: 4\r\n\r\nbody",
    b"PUT http://site.test/ HTTP/1.1\r\nHost: x\r\nTransfer-Encoding: chunked\r\n\r\n4\r\nbody\r\n0\r\nA: b\r\n\r\n",
    b"GET http://site.test/ HTTP/1.0\r\nConnection: upgrade\r\nUpgrade: h2c\r\n\r\n",
    b"CONNECT site.test:443 HTTP/1.1\r\nHost: site.test\r\n\r\nhello",
]
REFUSED = [
    b"GET http://evil.test/.site.test HTTP/1.1\r\nHost: site.test\r\n\r\n",
    REQUESTS[2].replace(b"Host: x", b"Host: x\r\nContent-Length: 99"),
]
IN_REQUESTS = [*IN_HOSTS, b"\r", b"\r\n", b"\r\n ", b"\t", b"\x0b", b"\x85", b",", b";", b"?", SMUGGLED]
IN_REQUESTS += [b"\r\nContent-Length: 9", b"\r\nTransfer-Encoding: chunked", b"\r\nHost: evil.test", b"0\r\n\r\n"]
TOKEN = rb"[-!#$%&'*+.^_`|~0-9A-Za-z]+"
FIELDS = rb"(?:%s: [^\0\r\n]*\r\n)*\r\n" % TOKEN


def check_forwarded(data, host, port):
    """By RFC 9112 at its strictest, and without h11: one request, for the host that was checked, and no more."""
    head = re.match(rb"%s /[!-~]* HTTP/1\.1\r\n(%s)" % (TOKEN, FIELDS), data)
    assert head
    fields = [line.split(b": ", 1) for line in head[1].lower().split(b"\r\n") if line]

    def values(*names):
        return [value for name, value in fields if name in names]

    assert values(b"host") == [(host if port == 80 else f"{host}:{port}").encode()]
    assert values(b"connection", b"upgrade", b"proxy-authorization") == [b"close"]
    rest, (framing, *more) = data[head.end() :], values(b"content-length", b"transfer-encoding") or [b"0"]
    assert not more
    if framing != b"chunked":
        assert framing.isdigit()
        assert len(rest) <= int(framing)
        return
    while rest and not re.fullmatch(b"0\r\n" + FIELDS, rest):
        line, _, rest = rest.partition(b"\r\n")
        assert re.fullmatch(b"[1-9a-f][0-9a-f]*", line)
        size = int(line, 16)
        assert rest[size : size + 2] == b"\r\n"
        rest = rest[size + 2 :]


def test_no_request_reaches_another_host_or_carries_a_second_one(chance):
    dialled, outcomes = [], Counter()

    async def dial(wanted):
        ours, theirs = socket.socketpair()
        ours.setblocking(False)
        dialled.append((wanted.host, wanted.port, theirs))
        return Dialled(ours)

    async def exchange(listener, request):
        service = Service(POLICY, Access([], {}), Contexts(ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), None), dial)
        operation = OperationListener(listener, service)
        with socket.create_connection(listener.getsockname()) as client:
            client.sendall(request)
            client.shutdown(socket.SHUT_WR)
            (accepted := listener.accept()[0]).setblocking(False)
            served = connection.Connection(accepted, service)
            serving = asyncio.create_task(served.serve())
            for _ in range(40):  # nothing here waits for more than a turn of the loop
                await asyncio.sleep(0)
            for *_, upstream in dialled:
                with contextlib.suppress(BrokenPipeError):  # the request has been refused meanwhile
                    upstream.sendall(b"HTTP/1.1 204 No Content\r\n\r\n")
                upstream.shutdown(socket.SHUT_WR)
            await serving
            answer = client.recv(4096)
            served.close()
        operation._count(served)
        EgressReport.from_wire(operation.report()["egress"])
        assert re.match(rb"HTTP/1\.1 \d{3} ", answer)
        outcomes[served.refusal] += 1

    async def fuzz(listener):
        seeds = REQUESTS + REFUSED
        others = (damaged(chance, chance.choice(seeds), IN_REQUESTS) for _ in range(ROUNDS))
        for request in [*seeds, *(other + chance.choice([b"", SMUGGLED]) for other in others)]:
            try:
                await exchange(listener, request)
                assert len(dialled) <= 1
                for host, port, upstream in dialled:
                    with upstream, upstream.makefile("rb") as stream:
                        forwarded = b""
                        with contextlib.suppress(ConnectionResetError):
                            while more := stream.read1():
                                forwarded += more
                    assert is_listed(host)
                    assert forwarded or request not in REQUESTS
                    assert host.encode() in request.split(b" ")[1].lower()
                    if request.startswith(b"CONNECT "):
                        assert request.endswith(forwarded)
                    elif forwarded:
                        check_forwarded(forwarded, host, port)
                        outcomes["forwarded"] += 1
                dialled.clear()
            except Exception as error:
                error.add_note(f"the request was {request!r}")
                raise

    with socket.create_server(("127.0.0.1", 0)) as listener:
        asyncio.run(fuzz(listener))
    assert min(outcomes[kind] for kind in ("forwarded", "bad_request", "bad_host", "host_not_allowed")) > ROUNDS / 100
