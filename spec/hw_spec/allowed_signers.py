"""Explains why ssh-keygen found no key for a signer in allowed_signers. It never decides who has signed."""

import base64
import contextlib
import hashlib
import re

_KEY = re.compile(r"(?:^|\s)(?:ssh|ecdsa|sk)-[\w@.-]+\s+(AAAA[A-Za-z0-9+/=]+)")
#: What may stand between the name and the key.
_OPTION = re.compile(r"cert-authority|namespaces=|valid-after=|valid-before=", re.IGNORECASE)


def why_refused(name: str, fingerprint: str, allowed: bytes) -> str:
    """For a signature that is good in itself, by the key with this fingerprint."""
    if b"\0" in allowed:
        return f"the key of {name} cannot be found: allowed_signers has NUL bytes, as UTF-16 does; save it as UTF-8"
    unknown = f"{name} signed with an unknown key: allowed_signers does not give {fingerprint} that name today"
    for number, line in enumerate(allowed.decode(errors="replace").replace("\ufeff", "").split("\n"), start=1):
        if not (key := _KEY.search(line)) or _fingerprint(key[1]) != fingerprint:
            continue
        before = line[: key.start()].strip()
        if not before or _OPTION.match(before):
            return (
                f"line {number} of allowed_signers is missing the name (the principal) before its key, as a .pub file "
                f"is; if that key, {fingerprint}, is {name}'s, begin the line with {name} and a space"
            )
        if not before.startswith("#"):
            unknown += f" (see the name and the options in its line {number})"
    return unknown


def _fingerprint(encoded: str) -> str | None:
    with contextlib.suppress(ValueError):
        return "SHA256:" + base64.b64encode(hashlib.sha256(base64.b64decode(encoded)).digest()).decode().rstrip("=")
    return None
