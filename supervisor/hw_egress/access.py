"""Which hosts have their TLS opened, which requests may go there, and which credentials they get. Pure."""

import base64
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from string import Template
from typing import Any, NamedTuple, Self

from hw_egress import paths
from hw_egress.rules import Refused, is_listed

#: What a rule's `methods` call a request to upgrade. It is a GET, but can carry anything afterwards.
WEBSOCKET = "WEBSOCKET"
#: Their answer is the request itself.
_ECHOING = ("TRACE", "TRACK")
#: To overwrite a stand-in password, as in `KEY:x`, would damage every answer. No whole secret is this short.
_HIDDEN_MIN_CHARACTERS = 8


@dataclass(frozen=True)
class Rule:
    """An entry of `egress.rules`, or where a credential goes."""

    hosts: frozenset[str]
    #: None allows all.
    methods: Sequence[str] | None
    paths: Sequence[str] | None
    #: The certificates of its `caFile`. None stands for the host's roots.
    authority: str | None

    @classmethod
    def from_wire(cls, value: Mapping[str, Any]) -> Self:
        return cls(frozenset(value["hosts"]), value["methods"], value["paths"], value["authority"])


class Grant(NamedTuple):
    """What one request gets."""

    #: The header and its value, by the credential's name.
    headers: Mapping[str, tuple[bytes, bytes]]
    #: What the server's certificate is verified against.
    authority: str | None


class Access:
    def __init__(self, rules: Sequence[Mapping[str, Any]], credentials: Mapping[str, Any]) -> None:
        """`credentials` are those that the operation has asked for, by name. Their secrets come by `rotate`."""
        self._rules = dict(enumerate(map(Rule.from_wire, rules)))
        self._scopes = {name: Rule.from_wire(credential) for name, credential in credentials.items()}
        self._credentials = credentials
        self._headers: dict[str, tuple[bytes, bytes]] = {}
        #: What no answer may show. A secret stays here after it has been rotated.
        self.hidden: frozenset[bytes] = frozenset()

    def rotate(self, secrets: Mapping[str, str]) -> None:
        for name, secret in secrets.items():
            value, forms = _header_value(self._credentials[name]["format"], secret)
            self._headers[name] = self._credentials[name]["header"].encode(), value.encode()
            self.hidden |= {form.encode() for form in forms}

    def patterns(self, name: str) -> frozenset[str]:
        return self._scopes[name].hosts

    def opens(self, host: str) -> bool:
        return any(is_listed(host, rule.hosts) for rule in (*self._rules.values(), *self._scopes.values()))

    def has_certificate(self, host: str) -> bool:
        """A certificate's `*` stands for one label, and a policy's for any number."""
        names = {host, f"*.{host.partition('.')[2]}"}
        return any(names & rule.hosts for rule in (*self._rules.values(), *self._scopes.values()))

    def grant(self, host: str, method: str, target: str, is_secure: bool) -> Grant:
        """The request must fit one of the host's rules if it has any, and one of its credentials if it has any."""
        if any(is_listed(host, scope.hosts) for scope in self._scopes.values()):
            if not is_secure:
                raise Refused("tls_required")
            if method.upper() in _ECHOING:
                raise Refused("method_not_allowed")
        rules = _fitting(self._rules, host, method, target)
        scopes = _fitting(self._scopes, host, method, target)
        authority = next((rule.authority for rule in (scopes or rules).values()), None)
        headers: dict[str, tuple[bytes, bytes]] = {}
        for name, scope in scopes.items():
            is_taken = self._headers[name][0].lower() in (header.lower() for header, _ in headers.values())
            if scope.authority == authority and not is_taken:  # a secret goes only to a peer that it trusts itself
                headers[name] = self._headers[name]
        return Grant(headers, authority)


def _fitting(rules: Mapping[Any, Rule], host: str, method: str, target: str) -> dict[Any, Rule]:
    """Those of the host's rules that allow the request. Refuses it if there are some, and none does."""
    if not (fitting := {key: rule for key, rule in rules.items() if is_listed(host, rule.hosts)}):
        return {}
    if not (fitting := {key: rule for key, rule in fitting.items() if rule.methods is None or method in rule.methods}):
        raise Refused("method_not_allowed")
    path = target.partition("?")[0]
    if not (fitting := {key: r for key, r in fitting.items() if r.paths is None or paths.is_within(path, r.paths)}):
        raise Refused("path_not_allowed")
    return fitting


def _header_value(template: str, secret: str) -> tuple[str, set[str]]:
    """The value, and the forms of the secret to hide. Base64 has no colon, so `Basic user:password` needs encoding."""
    value = Template(template).substitute(secret=secret)
    scheme, _, pair = value.partition(" ")
    if scheme.lower() != "basic" or ":" not in pair:
        return value, {secret}
    encoded = base64.b64encode(pair.encode()).decode()
    forms = {secret, encoded.rstrip("="), secret.partition(":")[2]}  # the file may hold the user too
    return f"{scheme} {encoded}", {form for form in forms if len(form) >= _HIDDEN_MIN_CHARACTERS}
