"""Reads a tar that may be hostile: once, from start to end, in constant memory."""

import tarfile
from collections.abc import Iterator
from decimal import Decimal
from typing import IO, Literal, NamedTuple, cast

from . import Refused, shown

MAX_DEPTH, MAX_PATH_BYTES = 128, 4000
_PIECE_BYTES = 1 << 18
#: For all the headers of one member. tarfile would read one of any length into memory.
_HEADERS_MAX_BYTES = 64 * 1024
_GLOBAL_HEADERS_MAX = 16
_LATEST_SECONDS = Decimal(1 << 33)

#: A file, a folder, a symbolic link, a named pipe, or a hard link to an earlier file.
Kind = Literal["f", "d", "l", "p", "h"]
_KINDS: dict[bytes, Kind] = {
    tarfile.REGTYPE: "f",
    tarfile.AREGTYPE: "f",
    tarfile.DIRTYPE: "d",
    tarfile.SYMTYPE: "l",
    tarfile.FIFOTYPE: "p",
    tarfile.LNKTYPE: "h",
}


class Member(NamedTuple):
    #: Relative, with no empty part, `.` or `..`. The top itself has the empty path.
    path: str
    kind: Kind
    mode: int
    mtime_ns: int
    size: int
    target: str
    #: A file's bytes. They can be read only until the next member is asked for.
    content: Iterator[bytes]


class _Input:
    """A stream as tarfile wants it. It may seek forwards, and read only as much as it has been allowed."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        self._position = 0
        self.allowed = _HEADERS_MAX_BYTES
        self.last = b""

    def tell(self) -> int:
        return self._position

    def seek(self, position: int) -> None:
        if position < self._position:
            raise Refused("The archive has a member of negative length.")
        self.read(position - self._position)

    def read(self, size: int) -> bytes:
        if not 0 <= size <= self.allowed:
            raise Refused(f"The archive has a member with more than {_HEADERS_MAX_BYTES} bytes of headers.")
        self.allowed -= size
        self.last = self.take(size)
        return self.last

    def take(self, size: int) -> bytes:
        data = self._stream.read(size)
        self._position += len(data)
        return data

    def content(self, size: int) -> Iterator[bytes]:
        while size:
            if not (piece := self.take(min(size, _PIECE_BYTES))):
                raise Refused("The archive ends in the middle of a file. Copy it again.")
            size -= len(piece)
            yield piece


def members(stream: IO[bytes]) -> Iterator[Member]:
    """Raises Refused for anything but a whole, plain tar of files, folders, links and pipes below its top."""
    source = _Input(stream)
    try:
        archive = tarfile.TarFile(fileobj=cast(IO[bytes], source), encoding="utf-8")
        while info := archive.next():
            if len(archive.pax_headers) > _GLOBAL_HEADERS_MAX:
                raise Refused(f"The archive has more than {_GLOBAL_HEADERS_MAX} global headers.")
            yield (member := _checked(info, source))
            for _ in member.content:  # whatever the caller has left unread
                pass
            vars(archive)["members"].clear()
            source.allowed = _HEADERS_MAX_BYTES
    except (tarfile.TarError, ValueError, ArithmeticError, IndexError, RecursionError):
        raise Refused("This is not a plain tar, or it is damaged. If it is compressed, decompress it first.") from None
    if source.last != bytes(tarfile.BLOCKSIZE):  # tarfile takes a header that is cut or damaged for the end
        raise Refused("The archive is damaged, or its end is missing. Copy it again.")


def _checked(info: tarfile.TarInfo, source: _Input) -> Member:
    if info.sparse is not None:
        raise Refused(f"{shown(info.name)} is a sparse member. Make the archive without --sparse.")
    if (kind := _KINDS.get(info.type)) is None:
        raise Refused(f"{shown(info.name)} is a device, or of another kind that no folder of a run can hold.")
    if info.size < 0:
        raise Refused("The archive has a member of negative length.")
    seconds = Decimal(info.pax_headers.get("mtime", info.mtime))
    mtime_ns = int(max(-_LATEST_SECONDS, min(seconds, _LATEST_SECONDS)) * 10**9)
    size, target = info.size if kind == "f" else 0, normal(info.linkname) if kind == "h" else info.linkname
    return Member(normal(info.name), kind, info.mode & 0o777, mtime_ns, size, target, source.content(size))


def normal(name: str) -> str:
    parts = [part for part in name.split("/") if part not in ("", ".")]
    if name.startswith("/") or ".." in parts:
        raise Refused(f"{shown(name)} is absolute or climbs with '..'. Every path must stay below the archive's top.")
    if len(parts) > MAX_DEPTH or len(name.encode(errors="surrogateescape")) >= MAX_PATH_BYTES:
        raise Refused(f"{shown(name)} has more than {MAX_DEPTH} levels or {MAX_PATH_BYTES} bytes.")
    return "/".join(parts)
