"""Every hash in the evidence is `sha256:` and 64 lowercase hex digits."""

import hashlib
from typing import Annotated, Any

import rfc8785
from pydantic import Field

Digest = Annotated[str, Field(pattern=r"^sha256:[0-9a-f]{64}$")]


def digest(data: bytes) -> str:
    return "sha256:" + hashlib.sha256(data).hexdigest()


def canonical_digest(value: Any) -> str:
    """The digest of a JSON value in RFC 8785 form."""
    return digest(rfc8785.dumps(value))
