"""What a receipt signs: the whole result, with everything that could tell a secret replaced by a salted digest."""

import hmac
from collections.abc import Mapping
from typing import Any

from hw_spec.hashing import canonical, canonical_plain

PAYLOAD_TYPE = "application/vnd.humanwork.sandbox-receipt.v1+json"

#: The program chooses these, or they quote it, or they are plain hashes of its files, which could be guessed.
SEALED = (
    "egress",
    "inputHash",
    "message",
    "outputs",
    "payload",
    "skippedOutputs",
    "stderr",
    "stderrBase64",
    "stdout",
    "stdoutBase64",
)


def seal(name: str, value: Any, nonce: str | None) -> str:
    """HMAC-SHA256, keyed with the nonce, of the field's name, a colon, and its value in RFC 8785 form."""
    return "hmac-sha256:" + hmac.digest((nonce or "").encode(), f"{name}:".encode() + canonical(value), "sha256").hex()


def statement(result: Mapping[str, Any], nonce: str | None) -> bytes:
    """The payload of the receipt of `result`, which is in wire form and has every field. A null stays null."""
    signed = dict(result)
    del signed["receipt"]
    for name in SEALED:
        if signed[name] is not None:
            signed[name] = seal(name, signed[name], nonce)
    if retry := signed["cleanupRetry"]:
        signed["cleanupRetry"] = retry | {"cause": seal("cleanupRetry.cause", retry["cause"], nonce)}
    return canonical_plain(signed)
