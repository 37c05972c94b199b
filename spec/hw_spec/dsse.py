"""Ed25519 keys, and the DSSE envelope that receipts and reports travel in."""

import base64
import binascii
from collections.abc import Iterable
from functools import lru_cache
from typing import Annotated, Self

from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat, load_pem_private_key
from pydantic import AfterValidator, Field

from hw_spec.errors import refuse
from hw_spec.hashing import digest
from hw_spec.wire import WireModel

_PREFIX = "ed25519:"


def decode_base64(text: str) -> bytes:
    """Accepts one spelling of the bytes, so that no character of an envelope can change unnoticed."""
    data = binascii.a2b_base64(text, strict_mode=True)
    if binascii.b2a_base64(data, newline=False).decode() != text:
        raise ValueError("not canonical base64")
    return data


@lru_cache(maxsize=4096)
def _parse(key: str) -> tuple[str, Ed25519PublicKey]:
    """The key's id and its object. Cached, because every result is checked against all the keys of a policy."""
    try:
        raw = decode_base64(key.removeprefix(_PREFIX)) if key.startswith(_PREFIX) else b""
        return digest(raw), Ed25519PublicKey.from_public_bytes(raw)
    except ValueError:
        raise ValueError(f"a public key is {_PREFIX!r} and the base64 of its 32 bytes; copy it again") from None


def _check_public_key(key: str) -> str:
    _parse(key)
    return key


PublicKey = Annotated[str, AfterValidator(_check_public_key)]


def key_id(key: str) -> str:
    """The digest of the key's 32 bytes."""
    return _parse(key)[0]


def _signed_bytes(payload_type: str, payload: bytes) -> bytes:
    kind = payload_type.encode()
    return b"DSSEv1 %d %b %d %b" % (len(kind), kind, len(payload), payload)


class Signature(WireModel):
    keyid: str
    sig: str


class NotAuthentic(Exception):
    """An envelope that no trusted key has signed."""


class UntrustedKey(NotAuthentic):
    """An envelope whose `keyid` belongs to none of the trusted keys."""


class Envelope(WireModel):
    payload_type: str
    payload: str
    signatures: list[Signature] = Field(min_length=1, max_length=1)

    def open(self, payload_type: str, trusted_keys: Iterable[str]) -> bytes:
        """The payload, if it is of this type and a trusted key signed it. Otherwise raises NotAuthentic."""
        if self.payload_type != payload_type:
            raise NotAuthentic(f"its payloadType is not {payload_type}")
        (signature,) = self.signatures
        key = dict(map(_parse, trusted_keys)).get(signature.keyid)
        if key is None:
            raise UntrustedKey("the key that signed it is not among the trusted ones")
        try:
            payload = decode_base64(self.payload)
            key.verify(decode_base64(signature.sig), _signed_bytes(payload_type, payload))
        except (ValueError, InvalidSignature):
            raise NotAuthentic("its signature does not match its content") from None
        return payload


class SigningKey:
    def __init__(self, key: Ed25519PrivateKey | None = None) -> None:
        """Generates a new key if `key` is not given."""
        self._key = key or Ed25519PrivateKey.generate()
        self.public = _PREFIX + base64.b64encode(self._key.public_key().public_bytes_raw()).decode()
        self._id = key_id(self.public)

    @classmethod
    def from_pem(cls, data: bytes, source: str) -> Self:
        try:
            key = load_pem_private_key(data, None)
        except (ValueError, TypeError, UnsupportedAlgorithm):
            key = None
        if not isinstance(key, Ed25519PrivateKey):
            advice = "make one with: openssl genpkey -algorithm ed25519"
            raise refuse("", f"is not an Ed25519 private key in PEM form without a passphrase; {advice}", source)
        return cls(key)

    def to_pem(self) -> bytes:
        return self._key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())

    def sign(self, payload_type: str, payload: bytes) -> Envelope:
        return Envelope.from_wire(self.sign_to_wire(payload_type, payload))

    def sign_to_wire(self, payload_type: str, payload: bytes) -> dict[str, object]:
        signature = base64.b64encode(self._key.sign(_signed_bytes(payload_type, payload))).decode()
        return {
            "payloadType": payload_type,
            "payload": base64.b64encode(payload).decode(),
            "signatures": [{"keyid": self._id, "sig": signature}],
        }
