"""What a receipt signs: the whole result, with everything that could tell a secret replaced by a salted digest."""

import hmac
from collections.abc import Callable, Iterable, Mapping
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
#: The same, of the fields that only version 2 has.
NEW_SEALED = ("changes", "treeHashAfter", "treeHashBefore")


def seal(name: str, value: Any, nonce: str | None) -> str:
    """HMAC-SHA256, keyed with the nonce, of the field's name, a colon, and its value in RFC 8785 form."""
    return seal_pieces(name, [canonical(value)], nonce)


def seal_pieces(name: str, pieces: Iterable[bytes], nonce: str | None) -> str:
    """The same for a value that is too large to hold. Joined, the pieces must be its RFC 8785 form."""
    mac = hmac.new((nonce or "").encode(), f"{name}:".encode(), "sha256")
    for piece in pieces:
        mac.update(piece)
    return "hmac-sha256:" + mac.hexdigest()


def statement(
    result: Mapping[str, Any], nonce: str | None, seal: Callable[[str, Any, str | None], str] = seal
) -> bytes:
    """The payload of the receipt of `result`, which is in wire form and has every field of its version.

    A null stays null. Only `seal` reads the other values of the sealed fields, so with a `seal` of the caller's own
    they may be any objects that it understands.
    """
    signed = {name: value for name, value in result.items() if name != "receipt"}
    for name in (*SEALED, *NEW_SEALED):
        if signed.get(name) is not None:
            signed[name] = seal(name, signed[name], nonce)
    if retry := signed["cleanupRetry"]:
        signed["cleanupRetry"] = retry | {"cause": seal("cleanupRetry.cause", retry["cause"], nonce)}
    return canonical_plain(signed)
