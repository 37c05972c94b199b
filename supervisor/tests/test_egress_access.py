"""The proxy's parts with no sandbox: which request gets which credential, what is refused, what an answer may show."""

import asyncio
import base64
import socket
import ssl

import h11
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hw_egress import messages, paths
from hw_egress.access import Access
from hw_egress.client_hello import is_tls
from hw_egress.connection import Connection
from hw_egress.dial_line import Destination, Dialled
from hw_egress.dialer import Dialer
from hw_egress.masking import FrameMask, Mask
from hw_egress.rules import ProxyRules, Refused
from hw_egress.service import Service
from hw_egress.tls import Contexts
from hw_egress.upstream_proxy import UpstreamProxy
from hw_spec.egress import EgressPolicy
from hw_supervisor.network import authority

SECRET = "decoy-0123456789"
UPSTREAM = {"url": "http://127.0.0.1:1", "user": "worker", "directHosts": []}


def rule(**keys):
    return {"hosts": ["api.test"], "methods": None, "paths": None, "authority": None} | keys


def access(rules=(), secret=SECRET, **credentials):
    usual = rule(header="Authorization", format="Bearer ${secret}")
    made = Access(rules, {name: usual | keys for name, keys in credentials.items()})
    made.rotate(dict.fromkeys(credentials, secret))
    return made


def verdict(made, request, host="api.test", is_secure=True):
    try:
        return list(made.grant(host, *request.split(), is_secure).headers)
    except Refused as refused:
        return refused.reason


@pytest.mark.parametrize(
    ("pattern", "within", "outside"),
    [
        ("/a/*", "/a/ /a/b/c /a/b%20c /a/.git /a/b..c /a/%C3%BC /a/b;v=1 /a//b", "/a /ab /A/b /b/a/ /%61/b //a/b"),
        ("/a/*", "", r"/a/.. /a/../b /a/./b /a/%2e%2e/b /a/..%2fb /a/..\b /a/..;/b /a/..%20/b /a/%252e%252e/b"),
        ("/a/*", "", "/a/%c0%ae%c0%ae/b /a/%u002e%u002e/b /a/%ef%bc%8e%ef%bc%8e/b /a/b%00 /a/b%0d /a/%2525252525"),
        ("/a/*/c", "/a/b/c", "/a/b/b/c /a/b/c/ /a/b%2fb/c /a/b%5cb/c /a/b%3f/c /a/b%23/c /a/b;/c /a//c"),
        ("/a/*/c/*", "/a/b/c/d", "/a//c/d"),
        ("/a.b", "/a.b", "/axb /a.b/"),
    ],
)
def test_a_path_must_match_however_a_server_may_read_it(pattern, within, outside):
    assert [path for path in f"{within} {outside}".split() if paths.is_within(path, [pattern])] == within.split()


def test_a_request_must_fit_a_rule_of_its_host_and_a_credential_too():
    made = access([rule(methods=["GET", "PUT"])], a={"methods": ["GET", "POST"], "paths": ["/a"]})
    expected = {"GET /a?x=/..": ["a"], "GET /b?/a": "path_not_allowed"}
    expected |= dict.fromkeys(("PUT /a", "POST /a", "get /a", "WEBSOCKET /a"), "method_not_allowed")
    assert {request: verdict(made, request) for request in expected} == expected
    assert (verdict(made, "DELETE /b", "other.test"), made.opens("other.test")) == ([], False)


def test_one_rules_method_does_not_go_with_anothers_path():
    made = access([rule(methods=["GET"]), rule(methods=["POST"], paths=["/search"])])
    assert [verdict(made, each) for each in ("GET /a", "POST /search", "POST /a")] == [[], [], "path_not_allowed"]


def test_a_credential_goes_neither_in_the_clear_nor_with_a_method_that_echoes_it():
    assert verdict(access(a={}), "GET /", is_secure=False) == "tls_required"
    assert {verdict(access(a={}), f"{method} /") for method in ("TRACE", "track")} == {"method_not_allowed"}


def test_of_several_credentials_the_first_has_its_header_and_its_authority():
    made = access(a={}, b={"header": "authorization"}, c={"header": "X-Key"}, d={"header": "X-D", "authority": "own"})
    assert verdict(made, "GET /") == ["a", "c"]
    assert access([rule(authority="the rule's")], a={}).grant("api.test", "GET", "/", True).authority is None


@pytest.mark.parametrize(
    ("form", "secret", "pair", "hidden"),
    [
        ("Basic git:${secret}", SECRET, f"git:{SECRET}", set()),
        ("Basic ${secret}:d", SECRET, f"{SECRET}:d", set()),
        ("Basic ${secret}", f"git:{SECRET}", f"git:{SECRET}", {SECRET}),
        ("Basic ${secret}", f"{SECRET}:x", f"{SECRET}:x", set()),
    ],
)
def test_basic_authentication_is_encoded_and_only_its_secret_forms_are_hidden(form, secret, pair, hidden):
    made, encoded = access(secret=secret, a={"format": form}), base64.b64encode(pair.encode())
    assert made.grant("api.test", "GET", "/", True).headers["a"][1] == b"Basic " + encoded
    assert made.hidden == {secret.encode(), encoded.rstrip(b"="), *map(str.encode, hidden)}


def test_a_secret_stays_hidden_after_it_is_rotated():
    (made := access(a={})).rotate({"a": "decoy-the-next"})
    assert made.hidden == {SECRET.encode(), b"decoy-the-next"}


@given(st.sampled_from([SECRET.encode(), "a pass\u00e9!word".encode()]), st.integers(1, 40), st.integers(0, 300))
def test_a_secret_is_overwritten_however_a_body_or_a_frame_is_split(secret, size, padding):
    def through(feed, data):
        return b"".join(feed(data[at : at + size]) for at in range(0, len(data), size))

    body, mask = b"x" * padding + secret + b" " + secret, Mask([secret])
    masked = body.replace(secret, b"*" * len(secret))
    assert through(mask.feed, body) + mask.flush() == masked
    head = b"\x81" + (bytes([len(body)]) if len(body) < 126 else b"\x7e" + len(body).to_bytes(2))
    assert through(FrameMask(mask).feed, (head + body) * 2) == (head + masked) * 2


def test_what_is_held_back_does_not_tell_whether_it_begins_the_secret():
    passed = [Mask([SECRET.encode()]).feed(piece) for piece in (b"a: decoy-0", b"a: decoy-9", b"a: decoy-0\n")]
    assert passed == [b"a: ", b"a: ", b"a: decoy-0\n"]


def test_a_header_that_the_proxy_sets_is_dropped_in_each_spelling():
    headers = [("Host", "x"), ("x_api_KEY", "mine"), ("X-Api-Key", "mine"), ("Kept", "1")]
    passed = messages.passed_on(h11.Request(method="GET", target="/", headers=headers), [b"Host", b"X-Api-Key"])
    assert [name for name, _ in passed] == [b"Kept", b"Via"]


def policy(**keys):
    return ProxyRules.from_wire(EgressPolicy.from_wire(keys).to_wire())


def test_uses_on_very_many_hosts_are_all_counted_in_a_bounded_list():
    contexts = Contexts(ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), None)
    service = Service(policy(), access(a={"hosts": ["*.api.test"]}), contexts, None)
    for number in range(130):
        service.count_use("a", f"h{number}.api.test")
    assert (len(service.uses()), service.uses()[0]) == (101, {"name": "a", "host": "*.api.test", "requests": 30})


@pytest.mark.parametrize(
    ("host", "port", "reason"),
    [("127.0.0.2", 80, "host_not_allowed"), ("127.0.0.1", 1, "port_not_allowed"), ("a\r\nb", 80, "bad_host")],
)
def test_the_dialer_trusts_nothing_that_its_proxy_has_checked(host, port, reason):
    with pytest.raises(Refused, match=reason):
        asyncio.run(Dialer(policy(hosts=["127.0.0.1"]), None).dial(Destination(host, port)))


@pytest.mark.parametrize("line", ["GET / HTTP/1.1\r\nX: y", "GET @other.test/", "CONNECT /", "TRACE /", "track /"])
def test_a_proxy_cannot_aim_the_upstream_password_at_another_host_or_have_it_echoed(line):
    with pytest.raises(Refused):
        UpstreamProxy(UPSTREAM).opening(Destination("api.test", 80, line))


def test_an_operation_that_ends_before_the_proxy_has_read_its_clients_alert_still_shows_tls_failed():
    async def refusal(client, accepted, upstream):
        async def dial(wanted):
            return Dialled(upstream)

        contexts = Contexts(ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), authority.issue(["api.test"], 1000)[1])
        served = Connection(accepted, Service(policy(hosts=["api.test"]), access(api={}), contexts, dial))
        serving, receive = asyncio.create_task(served.serve()), asyncio.get_running_loop().sock_recv
        client.sendall(b"CONNECT api.test:443 HTTP/1.1\r\nHost: api.test\r\n\r\n")
        assert b" 200 " in await receive(client, 4096)
        tls = ssl.create_default_context().wrap_bio(ssl.MemoryBIO(), hello := ssl.MemoryBIO(), False, "api.test")
        with pytest.raises(ssl.SSLWantReadError):
            tls.do_handshake()
        client.sendall(hello.read())
        assert is_tls((await receive(client, 4096))[0])
        serving.cancel()
        await asyncio.wait([serving])
        return served.refusal

    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        socket.create_connection(listener.getsockname()) as client,
        listener.accept()[0] as accepted,
        socket.socket() as upstream,
    ):
        for end in (client, accepted):
            end.setblocking(False)
        assert asyncio.run(refusal(client, accepted, upstream)) == "tls_failed"
