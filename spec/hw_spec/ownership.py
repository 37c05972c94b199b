"""Checks that only root can change a path. The supervisor and the cosign check both ask here."""

import errno
import os
import stat
from collections.abc import Iterator
from pathlib import Path

#: The kernel follows no more symbolic links than this in one path.
_MAX_LINKS = 40


def opening(path: Path, *, trusted_uid: int = 0, allow_sticky: bool = False) -> str | None:
    """How someone other than root could change or replace `path`, with the fix. None if nobody could.

    Every folder and link on the way counts, wherever the links lead. A path that does not exist is judged by the
    part of it that does, since that decides who could create the rest.

    What `trusted_uid` owns counts as root's. With `allow_sticky`, the way may pass through a sticky folder of root's,
    such as /tmp, to an entry that exists: nobody else can replace that entry, but anybody could create a missing one.
    """
    try:
        way = list(_walk(path.absolute()))
    except OSError as error:
        return f"{error.filename or path} cannot be examined: {error.strerror}"
    for step, (part, status) in enumerate(way, start=1):
        if allow_sticky and step < len(way) and _is_sticky_and_roots(status):
            continue
        if found := opening_of(part, status, trusted_uid=trusted_uid):
            return found
    return None


def opening_of(path: Path, status: os.stat_result, *, trusted_uid: int = 0) -> str | None:
    """The same question for one file, folder or link, from its `status` and without the way to it."""
    mode = status.st_mode
    # The fix never changes an owner or a mode: others may depend on them, and may have changed the content already.
    fix = "keep it outside that folder" if stat.S_ISDIR(mode) else "use a trusted copy that only root can change"
    if status.st_uid not in (0, trusted_uid):
        return f"{path} belongs to the user {status.st_uid} ({fix})"
    # The kernel ignores the mode of a link.
    if not stat.S_ISLNK(mode) and mode & (stat.S_IWGRP | stat.S_IWOTH):
        return f"{path} can be changed by {'every user' if mode & stat.S_IWOTH else 'its group'} ({fix})"
    return None


def _is_sticky_and_roots(status: os.stat_result) -> bool:
    return stat.S_ISDIR(status.st_mode) and bool(status.st_mode & stat.S_ISVTX) and status.st_uid == 0


def _walk(path: Path) -> Iterator[tuple[Path, os.stat_result]]:
    """Each entry that the kernel visits to open `path`. The last is the file, or the folder that lacks the next."""
    here, names, links = Path("/"), list(path.parts), 0
    while names:
        name = names.pop(0)
        entry = here.parent if name == ".." else here / name
        try:
            status = entry.lstat()
        except (FileNotFoundError, NotADirectoryError):
            yield here, here.lstat()
            return
        yield entry, status
        if not stat.S_ISLNK(status.st_mode):
            here = entry
        elif (links := links + 1) > _MAX_LINKS:
            raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), str(path))
        else:
            names[:0] = entry.readlink().parts or ["."]
