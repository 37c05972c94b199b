"""Writes a folder as a POSIX tar, with modes and exact times, and no owners. No link is followed."""

import os
import stat
import tarfile
from collections.abc import Callable
from decimal import Decimal
from typing import IO

from . import NotAFolder, Refused, Unreadable, shown

_PIECE_BYTES = 1 << 18
_TYPES = {
    stat.S_IFREG: tarfile.REGTYPE,
    stat.S_IFDIR: tarfile.DIRTYPE,
    stat.S_IFLNK: tarfile.SYMTYPE,
    stat.S_IFIFO: tarfile.FIFOTYPE,
}


def pack(top: str, out: IO[bytes], check: Callable[[os.stat_result], None] = lambda _: None) -> None:
    """`check` sees each entry before it is read, and may raise. A socket is left out, and each hard link is a file."""
    try:
        folder = os.open(top, os.O_RDONLY | os.O_DIRECTORY)
    except OSError as error:
        raise NotAFolder(f"{shown(top)} is not a folder that can be read: {error.strerror}.") from None
    try:
        _pack_folder(folder, "", out, check)
    finally:
        os.close(folder)
    out.write(bytes(2 * tarfile.BLOCKSIZE))
    out.flush()


def _pack_folder(folder: int, prefix: str, out: IO[bytes], check: Callable[[os.stat_result], None]) -> None:
    for name in sorted(os.listdir(folder)):
        status = os.lstat(name, dir_fd=folder)
        if stat.S_ISSOCK(status.st_mode):
            continue
        check(status)
        member = _describe(prefix + name, status)
        if member.issym():
            member.linkname = os.readlink(name, dir_fd=folder)
        out.write(member.tobuf(tarfile.PAX_FORMAT, "utf-8", "surrogateescape"))
        if not (member.isdir() or member.isfile()):
            continue
        try:
            fd = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
        except PermissionError:
            raise Unreadable(f"{shown(member.name)} may not be read. Change its mode, or remove it.") from None
        try:
            if member.isdir():
                _pack_folder(fd, f"{member.name}/", out, check)
            else:
                _copy(fd, member, out)
        finally:
            os.close(fd)


def _describe(path: str, status: os.stat_result) -> tarfile.TarInfo:
    member = tarfile.TarInfo(path)
    if (kind := _TYPES.get(stat.S_IFMT(status.st_mode))) is None:
        raise Refused(f"{shown(path)} is a device, which no folder of a run can hold. Move it out.")
    member.type, member.mode = kind, status.st_mode & 0o777
    member.size = status.st_size if member.isfile() else 0
    member.mtime = status.st_mtime_ns // 10**9
    member.pax_headers = {"mtime": f"{Decimal(status.st_mtime_ns).scaleb(-9):f}"}  # make compares fractions too
    return member


def _copy(fd: int, member: tarfile.TarInfo, out: IO[bytes]) -> None:
    left = member.size
    while left:
        if not (piece := os.read(fd, min(left, _PIECE_BYTES))):
            raise Refused(f"{shown(member.name)} shrank while it was being read. Try when nothing is writing to it.")
        out.write(piece)
        left -= len(piece)
    out.write(bytes(-member.size % tarfile.BLOCKSIZE))
