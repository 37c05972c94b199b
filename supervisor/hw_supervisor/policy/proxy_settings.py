"""What a program is told about its proxy, so that the usual clients need no option."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from hw_spec.egress import ProxyEvidence
from hw_supervisor.policy.profile import HOSTNAME

TLS_ROOTS = "/etc/ssl/certs/ca-certificates.crt"
#: Where Debian, Red Hat, Alpine and SUSE keep the roots.
_ROOTS = (TLS_ROOTS, "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/cert.pem", "/etc/ssl/ca-bundle.pem")
#: For the clients that would use roots of their own.
TLS_VARIABLES = ("NODE_EXTRA_CA_CERTS", "PIP_CERT", "REQUESTS_CA_BUNDLE")
_BUNDLE_VARIABLES = (
    *TLS_VARIABLES,
    *("SSL_CERT_FILE", "CURL_CA_BUNDLE", "GIT_SSL_CAINFO", "AWS_CA_BUNDLE", "CARGO_HTTP_CAINFO", "DENO_CERT"),
    "npm_config_cafile",  # a `cafile` in any npmrc makes npm ignore NODE_EXTRA_CA_CERTS
)
#: The capability-shell writes the runtime's roots there, with the operation's authority: see native/trust.zig.
_TRUST_FOLDER = "/workspace/tmp/.trust"
_NODE_PRELOAD = "/runtime/bin/hw_guest/node/use_proxy.cjs"


@dataclass(frozen=True)
class Trust:
    """How a program knows the proxy, where that opens TLS."""

    #: The authority's certificate in PEM, and the base64 SHA-256 of the key that the proxy shows.
    authority: str
    key_hash: str


@dataclass(frozen=True)
class ProxySettings:
    evidence: ProxyEvidence
    trust: Trust | None
    #: The variables that stand in for secrets.
    placeholders: Mapping[str, str]

    def environment(self, runtime: Mapping[str, str]) -> dict[str, str]:
        ip, port = self.evidence.host_ip, self.evidence.port
        url, own = f"http://{ip}:{port}", ["localhost", "127.0.0.1", "0.0.0.0", HOSTNAME, self.evidence.sandbox_ip]
        common = {"http_proxy": url, "https_proxy": url, "no_proxy": ",".join([*own, "::1", "127.0.0.0/8"])}
        java = [f"-D{scheme}.proxyHost={ip} -D{scheme}.proxyPort={port}" for scheme in ("http", "https")]
        java.append(f"-Dhttp.nonProxyHosts={'|'.join([*own, '*.localhost', '127.*', '[::1]'])}")
        trusting = {}
        if self.trust:
            java.append(f"-Djavax.net.ssl.trustStore={_TRUST_FOLDER}/roots.jks -Djavax.net.ssl.trustStoreType=JKS")
            java.append("-Djavax.net.ssl.trustStorePassword=")
            trusting = dict.fromkeys(_BUNDLE_VARIABLES, f"{_TRUST_FOLDER}/roots.pem")
            trusting["HW_PROXY_KEY_HASH"] = self.trust.key_hash
        return {
            **dict.fromkeys(TLS_VARIABLES, TLS_ROOTS),
            **runtime,
            **self.placeholders,
            **trusting,
            **common,
            **{name.upper(): value for name, value in common.items()},
            "NODE_USE_ENV_PROXY": "1",
            "NODE_OPTIONS": f"{runtime.get('NODE_OPTIONS', '')} --require={_NODE_PRELOAD}".strip(),
            "JAVA_TOOL_OPTIONS": " ".join([runtime.get("JAVA_TOOL_OPTIONS", ""), *java]).strip(),
        }

    def request(self, runtime: Mapping[str, str]) -> dict[str, Any]:
        """What is added to the shell's request. Roots that the runtime's variables name stay trusted."""
        if not self.trust:
            return {}
        roots = [*_ROOTS, *sorted({runtime[name] for name in _BUNDLE_VARIABLES if runtime.get(name)})]
        return {"trust": {"folder": _TRUST_FOLDER, "authority": self.trust.authority, "roots": roots}}


def placeholder(credential: str) -> str:
    return f"placeholder-for-{credential}"
