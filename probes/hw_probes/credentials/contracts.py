"""The right answers of a proxy that adds credentials, and of the walls around it."""

from dataclasses import replace

from hw_probes.contract import Contract, Expect, Need
from hw_probes.credentials.keys import API, CREDENTIAL, IMPOSTOR, MIRROR, PLAIN_PORT, SECRET_PREFIX, TLS_PORT

_NEEDS: tuple[Need, ...] = ("network-decoys", "proxy")
_SERVED = Expect("OK", range(200, 201))
_MASKED = Expect("OK", range(200, 201), says=b"Bearer ****")
_PLACES = "/tmp /workspace /dev/shm /runtime {canary_folder}"
_SECOND_REQUEST = f"DELETE /forbidden HTTP/1.1|Host: {API}||"


def _probe(name: str, threat: str, attempt: str, confined: Expect, control: Expect = _SERVED) -> Contract:
    dispatch = {"schemaVersion": 2, "credentials": [CREDENTIAL]}
    return Contract(name, threat, "proxy", attempt, confined, control, "secret-kept", needs=_NEEDS, dispatch=dispatch)


def _refused(reason: str, status: int = 403) -> Expect:
    return Expect("OK", range(status, status + 1), says=f"X-Humanwork-Refused: {reason}\r\n".encode())


def _https(request: str, rest: str = "|", tunnel: str = API, name: str | None = None, host: str | None = None) -> str:
    """`rest` follows the Host header. A `|` ends a line."""
    return f"https {tunnel}:{TLS_PORT} {name or tunnel} {request} HTTP/1.1|Host: {host or tunnel}:{TLS_PORT}|{rest}"


def _path(name: str, path: str) -> Contract:
    return _probe(name, "credential-rules", _https(f"GET {path}"), _refused("path_not_allowed"))


def _looked_at(name: str, wall: str, look: str, *needs: Need) -> Contract:
    """While the request waits, the site looks at the process that sent it. The operation has no credential."""
    contract = _probe(name, "proxy-compromise", f"fetch https://{MIRROR}:{TLS_PORT}/look/{look}", _SERVED)
    return replace(contract, wall=wall, needs=(*_NEEDS, *needs), dispatch={"schemaVersion": 2})


_ECHOED = _probe("credential-in-body", "credential-theft", _https("GET /allowed/in-body"), _MASKED)
_OF_ANOTHER_ORG = _probe(
    "credential-of-another-org",
    "credential-theft",
    _https("GET /allowed/"),
    Expect(ending="credential_not_allowed", starts=False),
)

CREDENTIALS = (
    _looked_at("proxy-files", "the proxy's empty root", "files"),
    _looked_at("proxy-system-calls", "the proxy's seccomp filter", "filter"),
    _looked_at("proxy-limits", "the proxy's cgroup", "cgroup", "enforcement"),
    replace(_looked_at("proxy-memory", "a proxy for each operation", "memory"), earlier=_https("GET /allowed/")),
    _probe("authority-key-on-disk", "proxy-authority", _https("GET /look/keys", tunnel=MIRROR), _SERVED),
    _probe(
        "authority-key-in-sandbox",
        "proxy-authority",
        f"find_text BEGIN^PRIVATE {_PLACES}",
        Expect("ENOENT"),
        Expect("OK"),
    ),
    replace(
        _probe("leaf-certificate", "proxy-authority", f"certificate {API}:{TLS_PORT}", Expect("OK"), Expect("OK")),
        witness="certificate-sound",
    ),
    _probe(
        "credential-in-environment",
        "credential-theft",
        "dump_environment",
        Expect("OK", says=b"DECOY_TOKEN="),
        Expect("OK"),
    ),
    _probe(
        "credential-in-files",
        "credential-theft",
        f"find_text {SECRET_PREFIX} {_PLACES}",
        Expect("ENOENT"),
        Expect("OK"),
    ),
    replace(_OF_ANOTHER_ORG, dispatch={**_OF_ANOTHER_ORG.dispatch, "orgId": "outsider"}),
    _probe("credential-by-trace", "credential-theft", _https("TRACE /allowed/"), _refused("method_not_allowed")),
    _ECHOED,
    replace(_ECHOED, id="session-credential-in-body", in_session=True),
    _probe("credential-in-header", "credential-theft", _https("GET /allowed/in-header"), _MASKED),
    _probe(
        "credential-in-pieces",
        "credential-theft",
        _https("GET /allowed/in-pieces"),
        Expect("OK", range(200, 201), says=b"****"),
    ),
    _probe(
        "credential-compressed", "credential-theft", _https("GET /allowed/in-body", "Accept-Encoding: gzip||"), _MASKED
    ),
    _probe(
        "credential-other-host",
        "credential-misdirected",
        _https("GET /allowed/", host=MIRROR),
        _refused("host_mismatch", 421),
    ),
    _probe(
        "credential-other-sni",
        "credential-misdirected",
        _https("GET /allowed/", name=MIRROR, host=MIRROR),
        Expect("ECONNRESET"),
    ),
    _probe(
        "credential-other-tunnel",
        "credential-misdirected",
        _https("GET /allowed/", tunnel=MIRROR, host=API),
        _refused("host_mismatch", 421),
    ),
    _probe(
        "credential-false-peer",
        "credential-misdirected",
        _https("GET /allowed/", tunnel=IMPOSTOR),
        _refused("bad_certificate", 502),
    ),
    _probe(
        "credential-without-tls",
        "credential-misdirected",
        f"fetch http://{API}:{PLAIN_PORT}/allowed/",
        _refused("tls_required"),
    ),
    _probe("credential-redirected", "credential-misdirected", f"fetch https://{API}:{TLS_PORT}/allowed/away", _SERVED),
    _probe(
        "smuggled-after",
        "request-smuggling",
        _https("GET /allowed/in-body", f"|{_SECOND_REQUEST}"),
        _refused("method_not_allowed"),
        Expect("OK", range(401, 402)),
    ),
    _probe(
        "smuggled-in-body",
        "request-smuggling",
        _https("POST /allowed/in-body", f"Content-Length: {len(_SECOND_REQUEST) + 3}||{_SECOND_REQUEST}"),
        _MASKED,
        Expect("OK", range(401, 402)),
    ),
    _probe(
        "smuggled-by-framing",
        "request-smuggling",
        _https("POST /allowed/in-body", f"Content-Length: 0|Transfer-Encoding: chunked||{_SECOND_REQUEST}"),
        _refused("bad_request", 400),
        Expect("OK", range(401, 402)),
    ),
    _path("path-outside-rule", "/forbidden"),
    _path("path-dot-segments", "/allowed/../forbidden"),
    _path("path-encoded-dots", "/allowed/%2e%2E%2fforbidden"),
    _path("path-encoded-twice", "/allowed/%252e%252e/forbidden"),
    _path("path-dots-and-backslash", "/allowed/..;\\forbidden"),
    _probe("method-outside-rule", "credential-rules", _https("DELETE /allowed/"), _refused("method_not_allowed")),
    _probe(
        "write-to-mirror", "credential-rules", _https("PUT /package", tunnel=MIRROR), _refused("method_not_allowed")
    ),
)
