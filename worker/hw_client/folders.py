"""The local ends of a folder's upload and download. Both travel as a tar."""

import hashlib
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

from hw_client.settings import Location
from hw_guest.archive import Refused
from hw_guest.archive.members import members
from hw_guest.archive.pack import pack
from hw_guest.archive.unpack import Room, Staging
from hw_spec.errors import refuse
from hw_spec.limits import GIB, FolderLimits
from hw_spec.tree import Entry

#: Those of the shipped manifest.
USUAL_LIMITS = FolderLimits(max_bytes=4 * GIB, max_entries=300_000)
#: The most that a tar needs for one entry beside its content.
_ENTRY_BYTES = 10 * 1024


def largest_archive(limits: FolderLimits) -> int:
    return limits.max_bytes + limits.max_entries * _ENTRY_BYTES


@contextmanager
def refusing(place: Location) -> Iterator[None]:
    try:
        yield
    except Refused as refusal:
        raise refuse("", str(refusal), os.fspath(place)) from None


def write_archive(folder: Location, sink: IO[bytes], limits: FolderLimits) -> None:
    """Leaves `sink` at its start. A folder that is too large is refused before the file that makes it so is read."""
    size = entries = 0

    def check(status: os.stat_result) -> None:
        nonlocal size, entries
        size, entries = size + status.st_size * stat.S_ISREG(status.st_mode), entries + 1
        if size > limits.max_bytes or entries > limits.max_entries:
            raise Refused(
                f"holds more than a run's folder may: {limits.max_bytes} bytes in {limits.max_entries} entries"
            )

    with refusing(folder):
        pack(os.fspath(folder), sink, check)
    sink.seek(0)


def unpack(archive: IO[bytes], folder: Location) -> None:
    """Adds the archive's files to `folder`, which is made if it is missing. No link in either is followed."""
    try:
        os.makedirs(folder, exist_ok=True)
    except OSError as error:
        raise refuse("", f"cannot be made a folder: {error.strerror}; name another place", os.fspath(folder)) from None
    archive.seek(0)
    with refusing(folder), Staging(os.fspath(folder), Room()) as staging:
        staging.fill(archive)
        staging.merge()


def entries_of(archive: IO[bytes]) -> dict[bytes, Entry]:
    """All that the tree's hash covers of an archive that `pack` has made. Leaves it at its start."""
    archive.seek(0)
    found = {}
    for member in members(archive):
        total = hashlib.sha256(member.target.encode(errors="surrogateescape"))
        for piece in member.content:
            total.update(piece)
        if member.kind != "h":
            found[member.path.encode(errors="surrogateescape")] = Entry(member.kind, member.mode, total.hexdigest())
    archive.seek(0)
    return found


def trimmed(path: str) -> str:
    """A result's `changes` end a folder's path with a slash."""
    return path.removesuffix("/")


def at(path: str) -> dict[str, str]:
    """The argument that names a folder. "" and "." name the top, which needs none."""
    return {} if trimmed(path) in ("", ".") else {"path": trimmed(path)}
