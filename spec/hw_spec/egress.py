"""The egress proxy's policy, and its report on one operation."""

import re
from ipaddress import ip_address, ip_network
from typing import Annotated, ClassVar, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from hw_spec.errors import refuse
from hw_spec.hashing import Digest
from hw_spec.limits import GIB, KIB, TIB
from hw_spec.names import AbsolutePath
from hw_spec.text import quoted
from hw_spec.wire import ExtendedModel, WireModel

_PATTERN = re.compile(r"(\*\.)?([a-z0-9_][a-z0-9_-]{0,62}\.)*[a-z_][a-z0-9_-]{0,62}")
_PROXY_URL = re.compile(r"http://(\[[0-9a-f:.]+\]|[^:/@\[\]*]+):([0-9]{1,5})/?", re.IGNORECASE)


def _check_host(host: str) -> str:
    """Returns the host in the normal form that the proxy compares with: lowercase, and without a final dot."""
    name = host.lower().removesuffix(".")
    if host.isascii() and _PATTERN.fullmatch(name):
        return name
    try:
        return str(ip_address(host))
    except ValueError:
        raise ValueError(
            "write a host such as 'pypi.org' or '*.example.com', or an address, with no scheme, port or path; "
            "spell other scripts in punycode"
        ) from None


def _check_range(block: str) -> str:
    try:
        return str(ip_network(block))
    except ValueError as error:
        raise ValueError(f"{error}; write a range such as '10.1.2.0/24'") from None


def _check_method(method: str) -> str:
    if not re.fullmatch("[A-Z][A-Z_-]{0,31}", method):
        raise ValueError("write a method in capitals, such as 'GET'; leave methods out to allow all")
    return method


def _check_path(path: str) -> str:
    if not re.fullmatch("/[!-~]{0,1023}", path) or re.search(r"[?#;\\]|\*\*.|/\.\.?(/|$)", path) or path.count("*") > 4:
        raise ValueError(
            "write a path such as '/repos/acme/*', percent-encoded, with no query, ';' or dot segment. It may have "
            "four '*': one at the end stands for all the rest, and any other stays within its segment"
        )
    return path


def _check_proxy_url(url: str) -> str:
    if not ((match := _PROXY_URL.fullmatch(url)) and 0 < int(match[2]) < 65536):
        raise ValueError("write 'http://HOST:PORT'. A user belongs in user, and a password in passwordFile")
    host = _check_host(match[1].strip("[]"))
    return f"http://[{host}]:{match[2]}" if ":" in host else f"http://{host}:{match[2]}"


Host = Annotated[str, AfterValidator(_check_host)]


class HostRule(WireModel):
    """The requests that may go to some hosts. The proxy opens their TLS to see each one."""

    hosts: list[Host] = Field(min_length=1, max_length=64)
    #: Left out, each allows all. An empty list would be too easy to misread.
    methods: Annotated[list[Annotated[str, AfterValidator(_check_method)]], Field(min_length=1)] | None = None
    paths: Annotated[list[Annotated[str, AfterValidator(_check_path)]], Field(min_length=1)] | None = None
    #: The authorities that these hosts are verified against, in place of the host's roots.
    ca_file: AbsolutePath | None = None


class UpstreamProxy(WireModel):
    """Another proxy, through which every connection leaves."""

    refused_names: ClassVar[dict[str, str]] = {"password": "put it in a file of its own, and name that in passwordFile"}

    url: Annotated[str, AfterValidator(_check_proxy_url)]
    user: Annotated[str, Field(pattern=r"^[^:\x00-\x1f\x7f]+$")] | None = None
    password_file: AbsolutePath | None = None
    #: These are dialled without it.
    direct_hosts: list[Host] = Field(default_factory=list)

    @model_validator(mode="after")
    def _has_both_halves(self) -> Self:
        if bool(self.user) != bool(self.password_file):
            raise refuse("passwordFile" if self.user else "user", "authentication needs both keys; add this one")
        return self


class EgressPolicy(ExtendedModel):
    added_fields: ClassVar[tuple[str, ...]] = ("rules", "upstream")

    hosts: list[Host] = Field(default_factory=list)
    ports: list[Annotated[int, Field(ge=1, le=65535)]] = Field(default_factory=lambda: [80, 443])
    allow_ranges: list[Annotated[str, AfterValidator(_check_range)]] = Field(default_factory=list)
    max_connections: int = Field(default=64, ge=1, le=1024)
    max_header_bytes: int = Field(default=32 * KIB, ge=KIB, le=256 * KIB)
    max_bytes: int = Field(default=2 * GIB, ge=KIB, le=TIB)
    idle_seconds: int = Field(default=60, ge=1, le=3600)
    rules: list[HostRule] = Field(default_factory=list, max_length=256)
    upstream: UpstreamProxy | None = None

    def may_reach(self, pattern: str) -> bool:
        """Whether `hosts` allows any host that the pattern covers."""
        pairs = [pair for host in self.hosts for pair in ((host, pattern), (pattern, host))]
        return any(a == b or (a.startswith("*.") and b.endswith(a[1:])) for a, b in pairs)

    @model_validator(mode="after")
    def _rules_name_listed_hosts(self) -> Self:
        """A misspelt host would leave the one that was meant without its rule."""
        for number, rule in enumerate(self.rules):
            for host in rule.hosts:
                if not self.may_reach(host):
                    problem = f"{quoted(host)} is not in this policy's hosts; correct it, or add it there"
                    raise refuse(f"rules.{number}.hosts", problem)
        return self


class ProxyEvidence(WireModel):
    config_hash: Digest
    cidr: str
    host_ip: str
    sandbox_ip: str
    port: int


EgressRefusal = Literal[
    "host_not_allowed",
    "port_not_allowed",
    "loopback_address",
    "private_address",
    "link_local_address",
    "metadata_address",
    "reserved_address",
    "own_address",
    "sni_mismatch",
    "bad_client_hello",
    "bad_host",
    "bad_request",
    "bad_response",
    "header_too_large",
    "too_many_connections",
    "byte_limit",
    "idle_timeout",
    "name_not_found",
    "connect_failed",
    "unfinished",
    "method_not_allowed",
    "path_not_allowed",
    "tls_required",
    "host_mismatch",
    "name_too_deep",
    "bad_certificate",
    "tls_failed",
    "upstream_failed",
    "upstream_refused",
    "upstream_auth_failed",
]
#: Each of those that version 1 lacks, with the one that a version 1 result gives instead.
NEW_EGRESS_REASONS: dict[str, EgressRefusal] = {
    "method_not_allowed": "host_not_allowed",
    "path_not_allowed": "host_not_allowed",
    "tls_required": "port_not_allowed",
    "host_mismatch": "bad_host",
    "name_too_deep": "host_not_allowed",
    "bad_certificate": "connect_failed",
    "tls_failed": "bad_client_hello",
    "upstream_failed": "connect_failed",
    "upstream_refused": "connect_failed",
    "upstream_auth_failed": "connect_failed",
}

Count = Annotated[int, Field(ge=0, lt=2**53)]


class EgressHost(WireModel):
    host: Annotated[str, Field(pattern=r"^[!-~]{0,253}$")]
    port: int = Field(ge=0, le=65535)
    reason: EgressRefusal | None
    connections: Count
    bytes_sent: Count
    bytes_received: Count


class EgressReport(WireModel):
    allowed: list[EgressHost] = Field(max_length=100)
    refused: list[EgressHost] = Field(max_length=100)
    unlisted_connections: Count
    bytes_sent: Count
    bytes_received: Count
