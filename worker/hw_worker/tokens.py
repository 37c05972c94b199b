"""The bearer tokens that the worker accepts: one, or two during a rotation."""

import contextlib
import hashlib
import hmac
import logging
import re
import stat
from collections.abc import Mapping
from pathlib import Path

from hw_spec.errors import refuse
from hw_spec.wire import read_file

log = logging.getLogger(__name__)

_VARIABLES = ("SANDBOX_WORKER_TOKEN", "SANDBOX_WORKER_TOKEN_PREVIOUS")
_TOKEN = re.compile(r"[!-~]{16,512}")
_COMMENT = re.compile(r"(^|\s)#.*")
_MAKE_ONE = "make one with: python3 -c 'import secrets; print(secrets.token_urlsafe())'"
#: Valid tokens that are more likely a mistake, each with what to say. The `=` that pads base64 matches none of them.
_LIKELY_MISTAKES = {
    re.compile(r"=[^=]|^[A-Z0-9]+(_[A-Z0-9]+)+=$"): "looks like NAME=value, and the name is part of the token",
    re.compile(r"""^["'`]|["'`]$"""): "has quotes, and they are part of the token",
    re.compile(r"#"): "has a # that begins no comment, and what follows it is part of the token",
    re.compile(r"^(//|;)"): "looks like a comment, but only # begins one, so it is a token",
}


class Tokens:
    """Loads the tokens from the file, or else from the environment. No error or warning quotes any of their text."""

    def __init__(self, token_file: str | None, environment: Mapping[str, str]) -> None:
        if token_file:
            tokens, advice = _from_file(Path(token_file)), "keep one, or two, a line each (# begins a comment)"
        else:
            tokens = {name: environment[name] for name in _VARIABLES if environment.get(name)}
            advice = "set worker.tokenFile or this variable"
        for place, token in tokens.items():
            _check(place, token)
        if not 1 <= len(tokens) <= 2:
            message = f"the worker needs a token and found {len(tokens)}: {advice}; {_MAKE_ONE}"
            raise refuse("", message, token_file or _VARIABLES[0])
        self._digests = [_digest(token) for token in tokens.values()]

    def accept(self, authorization: str) -> bool:
        """Whether this `Authorization` header holds one of the tokens."""
        scheme, _, token = authorization.partition(" ")
        offered = _digest(token)
        matches = [hmac.compare_digest(offered, known) for known in self._digests]
        return scheme.lower() == "bearer" and any(matches)


def _from_file(path: Path) -> dict[str, str]:
    """What each line holds apart from its comment, keyed by how a message names that line."""
    # The bytes are split, because text also splits at a form feed, which would make a comment's end a token.
    lines = [line.decode("utf-8-sig", errors="replace") for line in read_file(path).splitlines()]
    with contextlib.suppress(OSError):  # it has been removed since
        if (mode := path.stat().st_mode) & (stat.S_IROTH | stat.S_IWOTH):
            access = "write" if mode & stat.S_IWOTH else "read"
            fix = "Put a new token in a file that only root and the worker can read"
            log.warning("%s: every user may %s this file. %s.", path, access, fix)
    found = {f"{path}, line {number}": _COMMENT.sub("", line).strip() for number, line in enumerate(lines, 1)}
    return {place: text for place, text in found.items() if text}


def _check(place: str, token: str) -> None:
    """Refuses what cannot be a token, and warns of what was probably not meant as one."""
    if "\0" in token:
        raise refuse("", "has NUL bytes, as UTF-16 does; save the file as UTF-8", place)
    if not _TOKEN.fullmatch(token):
        message = "a token is 16 to 512 ASCII characters without spaces, and stands alone with no name before it"
        raise refuse("", f"{message}; {_MAKE_ONE}", place)
    for pattern, problem in _LIKELY_MISTAKES.items():
        if pattern.search(token):
            log.warning("%s %s. Unless callers send all of it, leave only the token there.", place, problem)


def _digest(token: str) -> bytes:
    """Digests have one length, so comparing them does not reveal a token's."""
    return hashlib.sha256(token.encode(errors="surrogateescape")).digest()
