"""Makes the certificate that one operation's proxy shows for its opened hosts.

The authority signs that one certificate, for names from the manifest. Its key never leaves this function.
"""

import base64
import hashlib
import secrets
from collections.abc import Collection
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat, PublicFormat

from hw_supervisor.policy.proxy_settings import Trust

#: Before and after the operation's time, in case the clock is set meanwhile.
_MARGIN = timedelta(minutes=30)


def issue(hosts: Collection[str], life_ms: int) -> tuple[Trust, str]:
    """What the sandbox is to trust, and the proxy's key with its certificate. Both pass OpenSSL's strict checks."""
    authority_key, leaf_key = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
    issuer, now = _name(f"Humanwork sandbox authority {secrets.token_hex(4)}"), datetime.now(UTC)

    def sign(subject: x509.Name, key: ec.EllipticCurvePrivateKey, is_authority: bool, *more: x509.ExtensionType) -> str:
        period = now - _MARGIN, now + timedelta(milliseconds=life_ms) + _MARGIN
        builder = x509.CertificateBuilder(issuer, subject, key.public_key(), x509.random_serial_number(), *period)
        usage = x509.KeyUsage(not is_authority, False, False, False, False, is_authority, False, False, False)
        for critical in (x509.BasicConstraints(is_authority, 0 if is_authority else None), usage):
            builder = builder.add_extension(critical, critical=True)
        for other in (
            x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(authority_key.public_key()),
            *more,
        ):
            builder = builder.add_extension(other, critical=False)
        return builder.sign(authority_key, hashes.SHA256()).public_bytes(Encoding.PEM).decode()

    names = x509.SubjectAlternativeName(map(_alternative_name, sorted(hosts)))
    serving = x509.ExtendedKeyUsage([x509.oid.ExtendedKeyUsageOID.SERVER_AUTH])
    leaf = sign(_name("Humanwork egress proxy"), leaf_key, False, names, serving)
    public = leaf_key.public_key().public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo)
    trust = Trust(sign(issuer, authority_key, True), base64.b64encode(hashlib.sha256(public).digest()).decode())
    return trust, leaf_key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()).decode() + leaf


def _name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, text)])


def _alternative_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ip_address(host))
    except ValueError:
        return x509.DNSName(host)
