"""Reads the files that a manifest names for the proxy: secrets, passwords and authorities. No error quotes one."""

import os
import re
import stat
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding

from hw_spec import ownership
from hw_spec.credentials import Credential
from hw_spec.egress import UpstreamProxy
from hw_spec.errors import refuse
from hw_spec.manifest import LoadedManifest, Manifest

_SECRET_MAX_BYTES, _AUTHORITY_MAX_BYTES = 8192, 1 << 20
#: The proxy overwrites a credential's secret in every answer, so a short one would damage those.
_CREDENTIAL_MIN_CHARACTERS = 8
_CONTROL_CHARACTER = re.compile("[\x00-\x1f\x7f]")


@dataclass(frozen=True)
class ProxyFiles:
    """The files' contents, as they were when the manifest was loaded."""

    #: Each with the table that names its file. So a secret can be replaced only by one that goes to the same places.
    secrets: list[tuple[Credential | UpstreamProxy, str]] = field(default_factory=list, repr=False)
    #: In PEM, by path.
    authorities: dict[str, str] = field(default_factory=dict, repr=False)

    def secret_of(self, table: Credential | UpstreamProxy | None) -> str | None:
        return next((secret for each, secret in self.secrets if each == table), None)

    def rotated(self, newest: "ProxyFiles") -> "ProxyFiles":
        """A secret is replaced where the newest manifest still has the very same table."""
        return replace(self, secrets=[(table, newest.secret_of(table) or secret) for table, secret in self.secrets])


def secret_paths(manifest: Manifest) -> tuple[str, ...]:
    return tuple(path for _, path in _secret_tables(manifest).values())


def read(loaded: LoadedManifest, sandbox_root: str) -> ProxyFiles:
    """Raises InputError. The supervisor's user is the root's owner, also when it is doctor that asks, as root."""
    own_uid = os.stat(sandbox_root).st_uid if os.geteuid() == 0 and os.path.isdir(sandbox_root) else os.geteuid()

    def checked(key: str, path: str, reader: Callable[[Path], str]) -> str:
        try:
            if opening := ownership.opening(Path(path), trusted_uid=own_uid, allow_sticky=True):
                os.stat(path)  # for the plainer message, if it is missing
                raise ValueError(f"could be read or replaced by others: {opening}")
            return reader(Path(path))
        except OSError as error:
            problem = f"cannot be read: {error.strerror}; it must exist, and belong to the supervisor's user"
        except ValueError as error:
            problem = str(error)
        raise refuse(key, f"{path} {problem}", loaded.source)

    manifest = loaded.manifest
    rules = {f"credentials.{name}": rule.ca_file for name, rule in manifest.credentials.items()}
    for key, policy in manifest.egress_policies.items():
        rules |= {f"{key}.rules.{n}": rule.ca_file for n, rule in enumerate(policy.rules)}
    return ProxyFiles(
        [
            (table, checked(key, path, _read_credential if isinstance(table, Credential) else _read_secret))
            for key, (table, path) in _secret_tables(manifest).items()
        ],
        {path: checked(f"{key}.caFile", path, _read_authority) for key, path in rules.items() if path},
    )


def _secret_tables(manifest: Manifest) -> dict[str, tuple[Credential | UpstreamProxy, str]]:
    tables: dict[str, tuple[Credential | UpstreamProxy, str]] = {
        f"credentials.{name}.secretFile": (each, each.secret_file) for name, each in manifest.credentials.items()
    }
    for key, policy in manifest.egress_policies.items():
        if policy.upstream and policy.upstream.password_file:
            tables[f"{key}.upstream.passwordFile"] = policy.upstream, policy.upstream.password_file
    return tables


def _read_regular(path: Path, max_bytes: int) -> tuple[bytes, int]:
    """The content and the mode. A pipe would keep a reload waiting for ever."""
    fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
    try:
        if not stat.S_ISREG(mode := os.fstat(fd).st_mode):
            raise ValueError("is not a regular file; name the file itself")
        if len(data := os.read(fd, max_bytes + 1)) > max_bytes:
            raise ValueError(f"is larger than {max_bytes} bytes; check that it is the right file")
        return data.removeprefix(b"\xef\xbb\xbf"), mode
    finally:
        os.close(fd)


def _read_secret(path: Path) -> str:
    data, mode = _read_regular(path, _SECRET_MAX_BYTES)
    if mode & (stat.S_IRWXG | stat.S_IRWXO):
        raise ValueError("can be read by other users; put a new secret in a file of its own, with mode 600")
    if b"\0" in data or data.decode(errors="ignore").encode() != data:
        raise ValueError("is not UTF-8 text; save it as UTF-8, and not as UTF-16")
    if not (secret := data.decode().strip()):
        raise ValueError("is empty; write the secret into it")
    if _CONTROL_CHARACTER.search(secret):
        raise ValueError("has more than one line, or a control character; it must hold the secret alone")
    return secret


def _read_credential(path: Path) -> str:
    if len(secret := _read_secret(path)) < _CREDENTIAL_MIN_CHARACTERS:
        raise ValueError(
            f"has fewer than {_CREDENTIAL_MIN_CHARACTERS} characters, which the proxy would overwrite wherever an "
            "answer has them; use a longer secret"
        )
    return secret


def _read_authority(path: Path) -> str:
    """Only the certificates are passed on, even if the file has a key too."""
    data, _ = _read_regular(path, _AUTHORITY_MAX_BYTES)
    try:
        return "".join(each.public_bytes(Encoding.PEM).decode() for each in x509.load_pem_x509_certificates(data))
    except ValueError:
        raise ValueError("holds no certificate in PEM; convert it with `openssl x509 -inform der`") from None
