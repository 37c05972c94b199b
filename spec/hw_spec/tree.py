"""The hash of a lasting folder, and the changes from one tree to the next. docs/folders.md defines both."""

import hashlib
from collections.abc import Mapping
from typing import Annotated, Literal, NamedTuple

from pydantic import Field

from hw_spec.wire import WireModel

#: Where a sandbox sees its run's lasting folder.
FOLDER_PATH = "/workspace/run"

#: A tree that cannot be hashed gets a random name in place of a hash, which holds until the next write.
TreeHash = Annotated[str, Field(pattern=r"^(sha256|unhashed):[0-9a-f]{64}$")]


class Change(WireModel):
    path: str
    kind: Literal["added", "modified", "deleted"]


class Entry(NamedTuple):
    """All that the hash covers of one name."""

    #: A file, a folder, a symbolic link or a named pipe.
    kind: Literal["f", "d", "l", "p"]
    mode: int
    #: The SHA-256, in hex, of a file's content or a link's target, and otherwise of no bytes.
    digest: str


def tree_hash(entries: Mapping[bytes, Entry]) -> str:
    """`entries` has everything below the top, by its path. No path ends in a slash."""
    named = {path + b"/" * (entry.kind == "d"): entry for path, entry in entries.items()}
    total = hashlib.sha256()
    for path, entry in sorted(named.items()):
        total.update(f"{entry.kind} {entry.mode:03o} {entry.digest} ".encode() + path + b"\0")
    return f"sha256:{total.hexdigest()}"


EMPTY_TREE = tree_hash({})
