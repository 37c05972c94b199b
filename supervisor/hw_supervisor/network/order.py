"""What one operation's proxy and dialer are told. Each gets only the secrets that it needs."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from hw_spec.credentials import Credential
from hw_spec.egress import EgressPolicy, HostRule
from hw_supervisor.manifests.secrets import ProxyFiles
from hw_supervisor.policy import proxy_settings

DIALER, PROXY = "dialer", "proxy"


@dataclass(frozen=True)
class ProxyOrder:
    policy: EgressPolicy
    #: Those that the operation has been granted.
    credentials: Mapping[str, Credential]
    #: Of the manifest that admitted it.
    files: ProxyFiles
    life_ms: int

    @property
    def opened_hosts(self) -> set[str]:
        return {host for rule in (*self.policy.rules, *self.credentials.values()) for host in rule.hosts}

    @property
    def placeholders(self) -> dict[str, str]:
        return {each.env: proxy_settings.placeholder(name) for name, each in self.credentials.items() if each.env}

    def plans(self, leaf: str | None) -> dict[str, dict[str, Any]]:
        """By process, and without the secrets. hw_egress/server.py reads them."""
        policy = self.policy.to_wire()
        credentials = {name: self._rule(each) for name, each in self.credentials.items()}
        rules = [self._rule(rule) for rule in self.policy.rules]
        return {
            DIALER: {"policy": policy},
            PROXY: {"policy": policy, "rules": rules, "credentials": credentials, "leaf": leaf},
        }

    def rotated(self, newest: ProxyFiles) -> "ProxyOrder":
        return replace(self, files=self.files.rotated(newest))

    def secrets(self) -> dict[str, object]:
        """By process."""
        granted = {name: self.files.secret_of(each) for name, each in self.credentials.items()}
        return {DIALER: self.files.secret_of(self.policy.upstream), PROXY: granted}

    def _rule(self, rule: HostRule) -> dict[str, Any]:
        return rule.to_wire() | {"authority": self.files.authorities[rule.ca_file] if rule.ca_file else None}
