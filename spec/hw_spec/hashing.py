"""Every hash in the evidence is `sha256:` and 64 lowercase hex digits."""

import hashlib
import json
from typing import Annotated, Any

import rfc8785
from pydantic import Field

Digest = Annotated[str, Field(pattern=r"^sha256:[0-9a-f]{64}$")]
_SORTED = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), sort_keys=True)


def digest(data: bytes) -> str:
    return "sha256:" + hashlib.sha256(data).hexdigest()


def canonical(value: Any) -> bytes:
    """A JSON value in RFC 8785 form. Raises ValueError if it has none."""
    return canonical_plain(value) if _is_plain(value) else rfc8785.dumps(value)


def canonical_plain(value: Any) -> bytes:
    """The RFC 8785 form of a value that has only ASCII keys, no floats, and integers below 2^53.

    For such a value the standard library writes the same bytes as the rfc8785 package, and is several times faster.
    The two differ only in how they sort other keys and how they write other numbers.
    """
    return _SORTED.encode(value).encode()


def _is_plain(value: Any) -> bool:
    """Whether `canonical_plain` can write `value`."""
    kind = type(value)
    if kind is dict:
        return all(type(key) is str and key.isascii() and _is_plain(item) for key, item in value.items())
    if kind is list or kind is tuple:
        return all(map(_is_plain, value))
    return kind is str or kind is bool or value is None or (kind is int and abs(value) < 2**53)


def canonical_digest(value: Any) -> str:
    return digest(canonical(value))
