"""Writing files whole, and the key that signs reports."""

import os
import re
import shlex
import stat
import tempfile
from pathlib import Path

from hw_spec.dsse import SigningKey, key_id
from hw_spec.errors import refuse
from hw_spec.wire import read_file


def replace(path: Path, data: bytes) -> None:
    """Writes a file atomically: a reader sees the old content or the new, and a failure leaves the old."""
    descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    try:
        with open(descriptor, "wb") as file:
            os.fchmod(descriptor, 0o644)
            file.write(data)
            file.flush()
            os.fsync(descriptor)
        os.replace(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)


def read_key(path: Path) -> SigningKey:
    key = SigningKey.from_pem(read_file(path), str(path))
    if path.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO):
        fix = f"replace it, and run chmod 600 {shlex.quote(str(path.absolute()))}"
        raise refuse("", f"other users may read this key; {fix}", str(path))
    return key


def make_key(path: Path) -> None:
    with open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(SigningKey().to_pem())


def public_keys(given: str) -> list[str]:
    """`given` is a public key, or a file with one on each line, in which `#` begins a comment."""
    is_key = given.startswith("ed25519:")
    keys = [given] if is_key else re.sub("#.*", "", read_file(Path(given)).decode("utf-8-sig", "replace")).split()
    try:
        for key in keys or [""]:
            key_id(key)
    except ValueError as error:
        raise refuse("--trusted-key", str(error), None if is_key else given) from None
    return keys
