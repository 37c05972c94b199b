"""The host key that signs every result. Only the supervisor's user can read it."""

import os
import shlex
import stat
from pathlib import Path

from hw_spec.config import SupervisorConfig
from hw_spec.dsse import SigningKey
from hw_spec.errors import refuse
from hw_spec.wire import read_file


def key_path(config: SupervisorConfig) -> Path:
    return Path(config.signing_key or Path(config.root, "signing-key.pem"))


def read_key(config: SupervisorConfig) -> SigningKey:
    path = key_path(config)
    key = SigningKey.from_pem(read_file(path), str(path))
    status = path.stat()
    if status.st_mode & (stat.S_IRWXG | stat.S_IRWXO):
        fix = f"replace it, and run chmod 600 {shlex.quote(str(path.absolute()))}"
        raise refuse("", f"other users may read this key; {fix}", str(path))
    return key


def host_key(config: SupervisorConfig) -> SigningKey:
    """Without `signingKey`, the first start makes one in the sandbox root."""
    path = key_path(config)
    if not config.signing_key and not os.path.lexists(path):
        draft = path.with_suffix(".draft")
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW, 0o600), "wb") as file:
            file.write(SigningKey().to_pem())
            file.flush()
            os.fsync(file.fileno())
        draft.rename(path)
    key = read_key(config)
    if path.stat().st_uid not in (0, os.geteuid()):
        raise refuse("", "this key belongs to another user; make a new one as the supervisor's user", str(path))
    return key
