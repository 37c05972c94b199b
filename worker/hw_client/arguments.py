"""Turns what a caller passes to a run or a session into the arguments that are sent."""

from collections.abc import Mapping, Sequence
from typing import Any

from hw_spec.dispatch import encode_base64


def as_bytes(content: bytes | str) -> bytes:
    return content.encode() if isinstance(content, str) else content


def program_args(
    argv: Sequence[str], stdin: bytes | str, cwd: str | None, env: Mapping[str, str] | None
) -> dict[str, Any]:
    """A string is left whole, so that it is refused as a command line."""
    args = {"argv": argv if isinstance(argv, str) else list(argv), "stdinBase64": encode_base64(as_bytes(stdin))}
    return args | {name: value for name, value in (("cwd", cwd), ("env", dict(env or {}))) if value}
