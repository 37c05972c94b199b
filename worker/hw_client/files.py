"""The local ends of uploads and downloads."""

import contextlib
import hashlib
import io
import os
import secrets
import stat
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from hw_client.settings import Location
from hw_spec.errors import refuse
from hw_spec.limits import MIB

BLOCK_BYTES = MIB


@dataclass(frozen=True)
class Source:
    """Content that has been measured, and that can be read again for each attempt."""

    file: IO[bytes]
    start: int
    size: int
    sha256: str
    name: str

    def block_at(self, offset: int) -> bytes:
        self.file.seek(self.start + offset)
        block = self.file.read(min(BLOCK_BYTES, self.size - offset))
        if offset < self.size and not block:
            raise refuse("", "shrank while it was being sent; send it when nothing is writing to it", self.name)
        return block


def measure(
    content: Location | IO[bytes],
    max_bytes: int,
    resources: contextlib.ExitStack,
    limit_name: str = "workspaceOutputMaxBytes",
) -> Source:
    """Reads the content once for its size and hash, which are sent ahead of it.

    What cannot be read twice, such as a pipe, is copied to a temporary file that lasts as long as `resources`.
    """
    name = os.fspath(content) if isinstance(content, str | os.PathLike) else "the content"
    if isinstance(content, io.TextIOBase):
        raise refuse("", "is open as text; open it with 'rb'", name)
    too_large = refuse("", f"is larger than the limit of {max_bytes} bytes ({limit_name})", name)
    try:
        file = resources.enter_context(_open(content))
        kept = file if file.seekable() else resources.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        start, size, total = kept.tell(), 0, hashlib.sha256()
        if isinstance(file, io.BufferedReader) and _stated_size(file) - start > max_bytes:
            raise too_large
        while block := file.read(BLOCK_BYTES):
            if (size := size + len(block)) > max_bytes:
                raise too_large
            total.update(block)
            if kept is not file:
                kept.write(block)
    except OSError as error:
        raise refuse("", f"cannot be read: {error.strerror or error}", name) from None
    return Source(kept, start, size, f"sha256:{total.hexdigest()}", name)


def is_executable(content: Location | IO[bytes]) -> bool | None:
    """None for content that is not a file of its own, and so has no mode."""
    with contextlib.suppress(OSError, AttributeError):
        mode = os.stat(content if isinstance(content, str | os.PathLike) else content.fileno()).st_mode
        if stat.S_ISREG(mode):
            return bool(mode & stat.S_IXUSR)
    return None


def _open(content: Location | IO[bytes]) -> contextlib.AbstractContextManager[IO[bytes]]:
    return open(content, "rb") if isinstance(content, str | os.PathLike) else contextlib.nullcontext(content)


def _stated_size(file: IO[bytes]) -> int:
    """Returns the size that the file system states, or 0 where only reading can tell."""
    try:
        return os.fstat(file.fileno()).st_size
    except (OSError, AttributeError):
        return 0


@contextlib.contextmanager
def replacing(path: Location, dir_fd: int | None = None) -> Iterator[IO[bytes]]:
    """Gives a new file that replaces `path` only if the block ends well. It keeps the old file's permissions."""
    mode = 0o666
    with contextlib.suppress(FileNotFoundError):
        if not stat.S_ISREG(mode := os.stat(path, dir_fd=dir_fd).st_mode):
            raise refuse("", "is not a regular file, so it is not replaced; name a file", os.fspath(path))
    draft = Path(path).parent / f".hw-{secrets.token_hex(8)}"
    try:
        fd = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode & 0o666, dir_fd=dir_fd)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    try:
        with open(fd, "wb") as file:
            yield file
        os.rename(draft, path, src_dir_fd=dir_fd, dst_dir_fd=dir_fd)
    except BaseException:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(draft, dir_fd=dir_fd)
        raise
