"""The bearer tokens that the worker accepts: one, or two during a rotation."""

import hashlib
import hmac
import re
from collections.abc import Mapping
from pathlib import Path

from hw_spec.errors import refuse
from hw_spec.wire import read_file

_VARIABLES = ("SANDBOX_WORKER_TOKEN", "SANDBOX_WORKER_TOKEN_PREVIOUS")
_TOKEN = re.compile(r"[!-~]{16,512}")
_MAKE_ONE = "make one with: python3 -c 'import secrets; print(secrets.token_urlsafe())'"


def _digest(token: str) -> bytes:
    """Digests have one length, so comparing them does not reveal a token's."""
    return hashlib.sha256(token.encode(errors="surrogateescape")).digest()


class Tokens:
    def __init__(self, token_file: str | None, environment: Mapping[str, str]) -> None:
        if token_file:
            source = token_file
            lines = read_file(Path(token_file)).decode("utf-8-sig", errors="replace").splitlines()
            tokens = [line.strip() for line in lines if line.strip()]
        else:
            source = _VARIABLES[0]
            tokens = [environment[name] for name in _VARIABLES if environment.get(name)]
        if not 1 <= len(tokens) <= 2:
            advice = "set worker.tokenFile or this variable" if not token_file else "keep one, or two, a line each"
            raise refuse("", f"the worker needs a token and found {len(tokens)}: {advice}; {_MAKE_ONE}", source)
        if not all(map(_TOKEN.fullmatch, tokens)):
            raise refuse("", f"a token is 16 to 512 ASCII characters without spaces; {_MAKE_ONE}", source)
        self._digests = [_digest(token) for token in tokens]

    def accept(self, authorization: str) -> bool:
        scheme, _, token = authorization.partition(" ")
        offered = _digest(token)
        matches = [hmac.compare_digest(offered, known) for known in self._digests]
        return scheme.lower() == "bearer" and any(matches)
