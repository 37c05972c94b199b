"""The local ends of a connection: the folder that it starts from, and the one that gets its changes.

Only archives from the sandbox are written here, and only through `folder_sync`, which follows no link. No path that a
model gives is ever opened on this machine.
"""

import itertools
import os
from collections.abc import Collection
from pathlib import Path
from typing import IO, NamedTuple

from hw_client import folder_sync, folders
from hw_guest.archive.members import members
from hw_spec.tree import Entry, tree_hash


class Saved(NamedTuple):
    #: The local folder has something there that the sandbox has not seen, or is read-only there.
    conflicts: list[str]
    #: Links that lead out of the folder, and what git would run.
    withheld: list[str]


class LocalFolders:
    def __init__(self, source: Path | None, destination: Path | None) -> None:
        self.source, self.destination = source and source.resolve(), destination and destination.resolve()
        #: The sandbox's folder, as far as it needs no saving.
        self._known: dict[bytes, Entry] = {}

    def pack(self, archive: IO[bytes]) -> bool:
        """Starts anew from the source. False if there is none."""
        self._known = {}
        if self.source:
            folders.write_archive(self.source, archive, folders.USUAL_LIMITS)
            self._known = folders.entries_of(archive) if self.destination else {}
        return bool(self.source)

    def lacks(self, tree: str | None) -> bool:
        """Whether a folder with this hash has anything to save."""
        return bool(self.destination) and tree != tree_hash(self._known)

    def save(self, archive: IO[bytes], paths: Collection[str] | None = None) -> Saved:
        """`archive` has what there is of `paths`, or else the whole folder."""
        if not (folder := self.destination):
            return Saved([], [])
        with folders.refusing(folder):
            after = folders.entries_of(archive)
            unsafe = _unsafe(archive)
        before = self._known if paths is None else self._part({*map(os.fsencode, paths), *after}, after)
        changed = {path for path in before.keys() | after.keys() if before.get(path) != after.get(path)}
        withheld = changed & unsafe
        if not (changed := changed - withheld):
            return Saved([], sorted(map(os.fsdecode, withheld)))
        folder.mkdir(parents=True, exist_ok=True)
        if folder != self.source:  # it need not have the files that the sandbox started with
            absent = {path for path in changed if not folder_sync.entry_at(folder, os.fsdecode(path))}
            before = {path: entry for path, entry in before.items() if path not in absent}
        with folders.refusing(folder):
            conflicts = folder_sync.bring_back(folder, before, archive, withheld).conflicts
        for path in changed - set(map(os.fsencode, conflicts)):
            if path in after:
                self._known[path] = after[path]
            else:
                del self._known[path]
        return Saved(conflicts, sorted(map(os.fsdecode, withheld)))

    def _part(self, paths: set[bytes], after: dict[bytes, Entry]) -> dict[bytes, Entry]:
        """What is known of `paths`, and of everything below one that is no longer a folder."""
        gone = tuple(path + b"/" for path in paths if path not in after or after[path].kind != "d")
        return {path: entry for path, entry in self._known.items() if path in paths or path.startswith(gone)}


def _unsafe(archive: IO[bytes]) -> set[bytes]:
    """The members that would reach beyond the folder once they are on this machine. Leaves it at its start."""
    found = {
        member.path.encode(errors="surrogateescape")
        for member in members(archive)
        if folder_sync.is_obeyed_by_git(member.path, member.kind)
        or (member.kind == "l" and _may_lead_out(member.path, member.target))
    }
    archive.seek(0)
    return found


def _may_lead_out(path: str, target: str) -> bool:
    """A `..` after a name counts, since that name may be a link too."""
    parts = [part for part in target.split("/") if part not in ("", ".")]
    ups = len(list(itertools.takewhile("..".__eq__, parts)))
    return target.startswith("/") or ups > path.count("/") or ".." in parts[ups:]
