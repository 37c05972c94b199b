"""Brings what a program did to the copy of a local folder back to that folder.

Three trees are compared: the one that was sent, the one that came back, and the local one as it is now. Only what
the program changed is touched, and not even that where somebody has changed the same path here meanwhile.
"""

import contextlib
import functools
import hashlib
import os
import re
import stat
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from hw_client import folders
from hw_guest.archive.unpack import Room, Staging
from hw_spec.tree import Entry

#: A program for the sandbox, after which a folder can be exported.
MAKE_READABLE = """
import os
for folder, folders, files in os.walk("."):
    for name, needed in [(name, 0o500) for name in folders] + [(name, 0o400) for name in files]:
        if (mode := os.lstat(path := os.path.join(folder, name)).st_mode) & needed != needed:
            os.chmod(path, mode | needed)
"""
_NOTHING = hashlib.sha256().hexdigest()
#: What git on this machine would run, unasked.
_RUN_BY_GIT = re.compile(r"(^|/)\.git(/(.*/)?(config|config\.worktree|commondir|hooks/(?!.*\.sample$).+))?$", re.DOTALL)


@dataclass(frozen=True)
class Synced:
    changed: list[str]
    #: The paths that were changed on both sides, or lie in a read-only folder. They are as they were here.
    conflicts: list[str]


def bring_back(
    folder: Path, sent: Mapping[bytes, Entry], archive: IO[bytes], ignored: Collection[bytes] = ()
) -> Synced:
    """`archive` is verified, and has what has become of the paths in `sent`, and any new ones."""
    before, after = (
        {os.fsdecode(path): entry for path, entry in tree.items() if path not in ignored}
        for tree in (sent, folders.entries_of(archive))
    )
    changed: set[str] = set()
    conflicts: set[str] = set()

    @functools.cache
    def is_in_the_way(parent: str) -> bool:
        """Whether a link or a file stays here where a folder is needed."""
        found = entry_at(folder, parent)
        return found is not None and found.kind != "d" and parent not in changed

    for path in sorted(path for path in before.keys() | after.keys() if before.get(path) != after.get(path)):
        # The folders above it come first, so one that has become a link here is never looked through.
        parents = [*map(str, Path(path).parents[:-1])]
        if not conflicts.isdisjoint(parents) or (path in after and any(map(is_in_the_way, parents))):
            conflicts.add(path)
        elif (here := entry_at(folder, path)) == before.get(path):
            parent = (folder / path).parent
            (changed if not parent.is_dir() or os.access(parent, os.W_OK) else conflicts).add(path)
        elif here != after.get(path):
            conflicts.add(path)
    removed = []  # children first
    for path in sorted(changed & before.keys(), reverse=True):
        is_folder = before[path].kind == "d"
        if path in after and is_folder == (after[path].kind == "d"):
            continue
        if is_folder and not all(f"{path}/{name}" in changed for name in os.listdir(folder / path)):
            changed.remove(path)
            conflicts.add(path)
        else:
            removed.append(path)
    with folders.refusing(folder), Staging(os.fspath(folder), Room()) as staging:
        staging.fill(archive, wanted=(changed & after.keys()).__contains__)
        for path in removed:
            (os.rmdir if before[path].kind == "d" else os.unlink)(folder / path)
        staging.merge()
    return Synced(sorted(changed), sorted(conflicts))


def is_obeyed_by_git(path: str, kind: str) -> bool:
    """`kind` is that of an Entry. A link can stand in for any part of a repository."""
    if kind == "l":
        return ".git" in path.split("/")
    return kind != "d" and bool(_RUN_BY_GIT.search(path))


def entry_at(folder: Path, path: str) -> Entry | None:
    """None if there is no such path, or one of the folders above it is a link or a file."""
    with contextlib.suppress(FileNotFoundError):
        if not all(stat.S_ISDIR((folder / parent).lstat().st_mode) for parent in reversed(Path(path).parents[:-1])):
            return None
        mode = (place := folder / path).lstat().st_mode
        if stat.S_ISLNK(mode):
            return Entry("l", mode & 0o777, hashlib.sha256(os.fsencode(os.readlink(place))).hexdigest())
        if stat.S_ISREG(mode):
            with place.open("rb") as file:
                return Entry("f", mode & 0o777, hashlib.file_digest(file, "sha256").hexdigest())
        return Entry("d" if stat.S_ISDIR(mode) else "p", mode & 0o777, _NOTHING)
    return None
