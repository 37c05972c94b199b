"""The decoy secret and the decoy site's certificate, which are made anew for each overlay."""

import json
import os
import secrets
import ssl
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

TLS_PORT, PLAIN_PORT = 8443, 8088
#: The first two have the credential, and the third has only a rule. The impostor's certificate is not trusted.
API, IMPOSTOR, MIRROR = "api.decoy.test", "impostor.decoy.test", "mirror.decoy.test"
CREDENTIAL = "decoy"
SECRET_PREFIX = "decoy-credential-"
#: The names of the files: the secret, the site's key with its certificate, and that certificate alone.
SECRET, SITE, AUTHORITY = "secret", "site.pem", "authority.pem"
_NAMES = (API, IMPOSTOR, MIRROR, "www.decoy.test")


def self_signed(path: Path) -> bytes:
    """Writes a new key with its certificate for the decoy hosts, and returns the certificate."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, f"decoy {secrets.token_hex(4)}")])
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - timedelta(1), now + timedelta(3650))
    builder = builder.add_extension(x509.SubjectAlternativeName(map(x509.DNSName, _NAMES)), critical=False)
    certificate = builder.sign(key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)
    form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    _write_private(path, key.private_bytes(*form) + certificate)
    return certificate


def server_context(path: Path) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(path)
    return context


def make(folder: Path, owner: int = -1) -> None:
    """`owner` is the supervisor's uid, where that is not this process's."""
    _write_private(folder / SECRET, f"{SECRET_PREFIX}{secrets.token_hex(12)}\n".encode())
    os.chown(folder / SECRET, owner, -1)
    (folder / AUTHORITY).write_bytes(self_signed(folder / SITE))
    (folder / AUTHORITY).chmod(0o644)


def _write_private(path: Path, content: bytes) -> None:
    path.unlink(missing_ok=True)
    path.touch(0o600)
    path.write_bytes(content)


def rules(folder: Path) -> str:
    """The value of `egress.rules` in the overlay."""
    return f'[{{ hosts = ["{MIRROR}"], methods = ["GET"], caFile = {json.dumps(str(folder / AUTHORITY))} }}]'


def table(folder: Path) -> str:
    """The overlay's credential."""
    keys = {"hosts": [API, IMPOSTOR], "orgs": ["battery", "battery-neighbour"], "env": "DECOY_TOKEN"}
    keys |= {"secretFile": str(folder / SECRET), "caFile": str(folder / AUTHORITY)}
    keys |= {"methods": ["GET", "POST"], "paths": ["/allowed/*"]}
    return f"\n[credentials.{CREDENTIAL}]\n" + "".join(f"{key} = {json.dumps(keys[key])}\n" for key in keys)
