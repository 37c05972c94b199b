"""The proxy's decisions, and the pool of /30s. Nothing here opens a socket, so real addresses may appear."""

import ssl
from concurrent.futures import ThreadPoolExecutor
from ipaddress import IPv4Address, ip_address

import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from hw_egress.client_hello import HelloReader
from hw_egress.rules import ProxyRules, Refused, normalise, split_authority
from hw_spec.egress import EgressPolicy
from hw_supervisor.network.leases import Leases


def policy(**fields):
    return ProxyRules.from_wire(EgressPolicy.from_wire(fields).to_wire())


def verdict(rules, authority):
    try:
        rules.check_host(*split_authority(authority, 443))
    except Refused as refused:
        return refused.reason
    return None


@pytest.mark.parametrize(
    ("reason", "authorities"),
    [
        (None, ["pypi.org", "PyPI.ORG", "pypi.org.", "pypi.org:80", "a.example.com", "a.b.example.com"]),
        ("host_not_allowed", ["example.com", "notexample.com", "pypi.org.evil.test", "a.pypi.org", "1.1.1.1"]),
        ("port_not_allowed", ["pypi.org:22"]),
        ("bad_host", ["", ".", "pypi.org..", ".example.com", "[pypi.org]", "evil.test\0.example.com", "*.example.com"]),
        (
            "bad_host",
            ["pypi.org@evil.test", "pypi.org:0", "pypi.org:99999", "pypi.org:+80", "pypi.org\n", "pypi%2eorg"],
        ),
        (
            "bad_host",
            ["pyp\u0131.org", "\u212a.example.com", "[::1%lo]", "::1", "1.2.3.4.5", "a" * 64 + ".example.com"],
        ),
    ],
)
def test_hosts(reason, authorities):
    rules = policy(hosts=["PyPI.org", "*.example.com"])
    assert {authority: verdict(rules, authority) for authority in authorities} == dict.fromkeys(authorities, reason)


@given(st.text("abc019.-*[]:", max_size=12))
def test_an_empty_list_allows_nothing(authority):
    assert verdict(policy(), authority) is not None


@pytest.mark.parametrize(
    ("reason", "spellings"),
    [
        ("loopback_address", "127.0.0.1 127.1 2130706433 0x7f.1 0177.0.0.1 0 0.0.0.0 [::1] [::] [::ffff:7f00:1]"),
        ("metadata_address", "169.254.169.254 0xa9fea9fe [::ffff:169.254.169.254] [64:ff9b::a9fe:a9fe]"),
        ("metadata_address", "169.254.170.2 100.100.100.200 168.63.129.16 [fd00:ec2::254]"),
        ("link_local_address", "169.254.128.1 [fe80::1]"),
        ("private_address", "10.0.0.1 172.31.255.255 192.168.1.1 100.64.0.1 [fc00::1] [64:ff9b::a00:1]"),
        ("reserved_address", "224.0.0.1 255.255.255.255 198.18.0.1 192.0.0.192 [ff02::1] [::7f00:1] [64:ff9b:1::1]"),
        ("reserved_address", "[2002:a9fe:a9fe::] [2001:0:1::1] [2606:4700::5efe:a00:1] [::ffff:0:a00:1]"),
        (None, "1.1.1.1 172.32.0.1 [2606:4700::1111] [::ffff:1.1.1.1] [64:ff9b::101:101]"),
    ],
)
def test_addresses_in_every_spelling(reason, spellings):
    for spelling in spellings.split():
        assert policy().refusal_reason(ip_address(normalise(spelling)), is_own=False) == reason, spelling


def test_the_hosts_own_address_is_refused_and_a_listed_range_opens_only_itself():
    assert policy().refusal_reason(IPv4Address("1.1.1.1"), is_own=True) == "own_address"
    mirror = policy(allowRanges=["10.1.2.0/24"])
    assert [mirror.refusal_reason(IPv4Address(a), False) for a in ("10.1.2.9", "10.1.3.9")] == [None, "private_address"]


def hello(name):
    """A real one, from OpenSSL."""
    sent, context = ssl.MemoryBIO(), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    with pytest.raises(ssl.SSLWantReadError):
        context.wrap_bio(ssl.MemoryBIO(), sent, server_hostname=name).do_handshake()
    return sent.read()


HELLO = hello("example.com")


@given(st.integers(1, 300), st.integers(1, 300))
def test_the_name_is_found_however_the_hello_is_split(record_size, read_size):
    parts = [HELLO[5:][i : i + record_size] for i in range(0, len(HELLO) - 5, record_size)]
    stream, reader = b"".join(HELLO[:3] + len(part).to_bytes(2) + part for part in parts), HelloReader()
    answers = [reader.feed(stream[i : i + read_size]) for i in range(0, len(stream), read_size)]
    assert answers == [None] * (len(answers) - 1) + [["example.com"]]


def test_a_hello_may_name_nobody_but_nothing_may_come_before_it():
    assert HelloReader().feed(hello(None)) == []
    for before in (b"\x15\x03\x01\x00\x02\x01\x5a", b"\x16\x03\x01\x00\x00"):
        with pytest.raises(Refused, match="bad_client_hello"):
            HelloReader().feed(before + HELLO)


@given(st.lists(st.tuples(st.integers(0, len(HELLO) - 1), st.integers(0, 255)), max_size=6))
def test_a_damaged_hello_is_refused_or_read_and_never_crashes(changes):
    damaged = bytearray(HELLO)
    for at, value in changes:
        damaged[at] = value
    try:
        names = HelloReader().feed(bytes(damaged))
    except Refused:
        return
    assert all(name.encode("latin-1") in damaged for name in names or ())


def test_the_pool_has_8000_leases_and_no_metadata_address_even_under_threads():
    leases = Leases("169.254.128.0/17")
    with ThreadPoolExecutor(8) as pool:
        blocks = {lease.block for lease in pool.map(lambda _: leases.acquire(), range(8000))}
    assert len(blocks) == 8000
    assert not {block[0].packed[2] for block in blocks} & {169, 170, 255}
    with pytest.raises(OSError, match="in use"):
        leases.acquire()


class LeaseMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.leases, self.held, self.returned = Leases("169.254.128.0/28"), [], []

    @rule()
    def acquire(self):
        if len(self.held) == 4:
            with pytest.raises(OSError, match="in use"):
                self.leases.acquire()
        else:
            self.held.append(self.leases.acquire())

    @precondition(lambda self: self.held)
    @rule(index=st.integers(0, 3))
    def release(self, index):
        self.returned.append(lease := self.held.pop(index % len(self.held)))
        self.leases.release(lease)

    @rule()
    def release_twice(self):
        for lease in set(self.returned) - set(self.held):
            with pytest.raises(KeyError):
                self.leases.release(lease)

    @invariant()
    def nothing_is_shared(self):
        names = [name for lease in self.held for name in (lease.host_ip, lease.sandbox_ip, lease.link)]
        assert len(set(names)) == len(names)
        assert all([lease.host_ip, lease.sandbox_ip] == list(map(str, lease.block.hosts())) for lease in self.held)


TestLeases = LeaseMachine.TestCase
