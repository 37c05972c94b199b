"""Unpacks a tar into a folder, all or nothing. No path is ever made through a link.

The members go into a new folder of our own, each made exclusively below folders that we have made. Only when the
whole archive has been accepted, and nothing stands in its way, are they moved to their places.
"""

import contextlib
import errno
import os
import posixpath
import stat
import sys
from collections.abc import Callable, Iterator
from typing import IO, NamedTuple, Self

from . import NoRoom, Refused, TooMany, shown
from .members import Member, members, normal

_BLOCK_BYTES = 4096
#: About what a name takes in its folder, beside its own length.
_NAME_BYTES = 24
#: A link's target takes no block if it is shorter than this.
_INLINE_TARGET_BYTES = 60
_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


class Room(NamedTuple):
    bytes: int = sys.maxsize
    entries: int = sys.maxsize


class Staging:
    def __init__(self, top: str, room: Room) -> None:
        self._room = room
        self._top = os.open(top, os.O_RDONLY | os.O_DIRECTORY)
        self._name = f".hw-unpack-{os.urandom(8).hex()}"
        try:
            os.mkdir(self._name, 0o700, dir_fd=self._top)
            os.chmod(self._name, 0o700, dir_fd=self._top)  # a default ACL may have narrowed it
        except OSError as error:
            os.close(self._top)
            raise _refusal(error, top) from None
        self._fd = os.open(self._name, _FOLDER, dir_fd=self._top)
        with contextlib.suppress(OSError):  # or it would narrow the folders below too
            os.removexattr(self._fd, "system.posix_acl_default")
        #: Each folder that has been made, with its mode and its time if the archive has given them.
        self._folders: dict[str, tuple[int, int] | None] = {"": None}
        self._used = Room(0, 0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        try:
            _remove(self._name, self._top)
        finally:
            os.close(self._fd)
            os.close(self._top)

    def fill(self, stream: IO[bytes], prefix: str = ".", wanted: Callable[[str], bool] = lambda _: True) -> None:
        """Takes the archive's members, which are to go below `prefix`."""
        self._make_folder(normal(prefix))
        for member in members(stream):
            if wanted(member.path):
                try:
                    self._add(normal(f"{prefix}/{member.path}"), member, prefix)
                except (OSError, ValueError) as error:
                    raise _refusal(error, member.path) from None

    def _add(self, path: str, member: Member, prefix: str) -> None:
        if member.kind == "d":
            self._make_folder(path)
            self._folders[path] = member.mode | 0o500, member.mtime_ns
            return
        self._make_folder(posixpath.dirname(path))
        if member.kind == "h":
            self._add_hard_link(path, normal(f"{prefix}/{member.target}"))
            return
        self._count(path, member.size if len(member.target) < _INLINE_TARGET_BYTES else _BLOCK_BYTES + member.size)
        if member.kind == "l":
            os.symlink(member.target, path, dir_fd=self._fd)
        elif member.kind == "p":
            os.mkfifo(path, dir_fd=self._fd)
            os.chmod(path, member.mode, dir_fd=self._fd)
        else:
            with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=self._fd), "wb") as file:
                file.writelines(member.content)
                os.fchmod(file.fileno(), member.mode)
        os.utime(path, ns=(member.mtime_ns, member.mtime_ns), dir_fd=self._fd, follow_symlinks=False)

    def _add_hard_link(self, path: str, target: str) -> None:
        status = _status(target, self._fd) if posixpath.dirname(target) in self._folders else None
        if not (status and stat.S_ISREG(status.st_mode)):
            raise Refused(f"{shown(path)} is a hard link to something other than an earlier file of the archive.")
        self._count(path, status.st_size)
        os.link(target, path, src_dir_fd=self._fd, dst_dir_fd=self._fd, follow_symlinks=False)

    def _make_folder(self, path: str) -> None:
        if path not in self._folders:
            self._make_folder(posixpath.dirname(path))
            self._count(path, _BLOCK_BYTES)
            try:
                os.mkdir(path, dir_fd=self._fd)
            except FileExistsError:
                raise Refused(f"A path of the archive passes through {shown(path)}, a link or a file.") from None
            self._folders[path] = None

    def _count(self, path: str, size: int) -> None:
        """Before anything is written, so that a bomb is refused at its header."""
        size += -size % _BLOCK_BYTES + _NAME_BYTES + len(posixpath.basename(path))
        used = self._used = Room(self._used.bytes + size, self._used.entries + 1)
        if used.bytes > self._room.bytes or used.entries > self._room.entries:
            room = f"{self._room.bytes} bytes and {self._room.entries} entries"
            kind = TooMany if used.entries > self._room.entries else NoRoom
            raise kind(f"The archive needs more than the {room} that are free, from {shown(path)} on.")

    def remove_the_rest(self) -> None:
        for name in set(os.listdir(self._top)) - {self._name}:
            _remove(name, self._top)

    def merge(self) -> None:
        """A file replaces a file or a link of its name, and a folder joins one."""
        for path in list(self._moves("")):
            os.rename(path, path, src_dir_fd=self._fd, dst_dir_fd=self._top)
        for path, given in sorted(self._folders.items(), reverse=True):
            if path and given:
                os.utime(path, ns=(given[1], given[1]), dir_fd=self._top)
                os.chmod(path, given[0], dir_fd=self._top)

    def _moves(self, folder: str) -> Iterator[str]:
        """What must be moved below `folder`, which is a real folder on both sides."""
        is_writable = os.access(folder or ".", os.W_OK | os.X_OK, dir_fd=self._top)
        for path in (posixpath.join(folder, name) for name in _names(folder or ".", self._fd)):
            there, is_folder = _status(path, self._top), path in self._folders
            if there and stat.S_ISDIR(there.st_mode) != is_folder:
                clash = "a link or a file where the archive has a folder" if is_folder else "a folder already"
                raise Refused(f"{shown(path)} is {clash}. Remove it first.")
            if there and is_folder:
                yield from self._moves(path)
            elif is_writable:
                yield path
            else:
                raise Refused(f"The folder {shown(folder)} may not be written to. Change its mode, or remove it first.")


def _status(path: str, folder: int) -> os.stat_result | None:
    try:
        return os.lstat(path, dir_fd=folder)
    except FileNotFoundError:
        return None


def _names(path: str, folder: int) -> list[str]:
    fd = os.open(path, _FOLDER, dir_fd=folder)
    try:
        return os.listdir(fd)
    finally:
        os.close(fd)


def _remove(name: str, folder: int) -> None:
    """Whatever the modes of the folders in it."""
    if not stat.S_ISDIR(os.lstat(name, dir_fd=folder).st_mode):
        os.unlink(name, dir_fd=folder)
        return
    os.chmod(name, 0o700, dir_fd=folder)
    inner = os.open(name, _FOLDER, dir_fd=folder)
    try:
        for child in os.listdir(inner):
            _remove(child, inner)
    finally:
        os.close(inner)
    os.rmdir(name, dir_fd=folder)


def _refusal(error: OSError | ValueError, path: str) -> Refused:
    if isinstance(error, FileExistsError):
        return Refused(f"The archive has {shown(path)} twice.")
    cause = error.strerror if isinstance(error, OSError) else error
    kind = NoRoom if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT) else Refused
    return kind(f"{shown(path)} cannot be written: {cause}.")
