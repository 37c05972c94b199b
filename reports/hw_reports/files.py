"""The key that signs reports, and the keys that check them."""

import os
import re
import shlex
import stat
from pathlib import Path

from hw_spec.destinations import replace as replace
from hw_spec.dsse import SigningKey, key_id
from hw_spec.errors import refuse
from hw_spec.wire import read_file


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
