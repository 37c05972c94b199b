"""The temporary folder of a development stack, and the removal of those that killed stacks have left.

A stack's owner and its daemons each hold a shared lock on the folder's log, which the kernel releases however they
end. So a folder is abandoned once an exclusive lock can be had.
"""

import contextlib
import fcntl
import os
import re
import stat
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

LOG = "log"
_PREFIX = "hw-sandbox-"
#: Says that this folder's users hold the lock. An older release takes none, so its folders are never swept.
_MARKER = "remove-when-unlocked"


class StackFolder:
    """A new temporary folder, which is in use until `remove` is called or this process and its daemons have ended."""

    def __init__(self) -> None:
        self.path = Path(tempfile.mkdtemp(prefix=_PREFIX))
        self.path.chmod(0o711)
        (self.path / LOG).touch(0o600)
        self._lock = self.open_log()
        (self.path / _MARKER).touch(0o600)

    def open_log(self) -> BinaryIO:
        """Opens the log for appending. A process that has this file, or a copy of it, keeps the folder in use."""
        log = (self.path / LOG).open("ab")
        fcntl.flock(log, fcntl.LOCK_SH)
        return log

    def remove(self) -> None:
        with contextlib.suppress(OSError), _opened(self.path) as fd:
            _remove(self.path, fd)
        self._lock.close()


def sweep() -> None:
    """Removes the folders that this user's killed stacks have left in the temporary directory."""
    with contextlib.suppress(OSError):
        for path in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
            with contextlib.suppress(OSError):  # such as BlockingIOError, for a folder that is in use
                _remove_if_abandoned(path)


def _remove_if_abandoned(path: Path) -> None:
    with _opened(path) as fd:
        files = [os.lstat(name, dir_fd=fd) for name in (_MARKER, LOG)]
        if all(stat.S_ISREG(file.st_mode) for file in files) and all(map(_is_private, [os.fstat(fd), *files])):
            with (_path_of(fd) / LOG).open("r+b") as log:
                fcntl.flock(log, fcntl.LOCK_EX | fcntl.LOCK_NB)
                _remove(path, fd)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[int]:
    """Opens a folder that is no link. Everything else goes through this descriptor, in case `path` is swapped."""
    fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        yield fd
    finally:
        os.close(fd)


def _path_of(fd: int) -> Path:
    return Path(f"/proc/self/fd/{fd}")


def _is_private(found: os.stat_result) -> bool:
    """Tells whether only this user can change the file or folder."""
    return found.st_uid == os.geteuid() and not found.st_mode & 0o022


def _remove(path: Path, fd: int) -> None:
    """Removes the marker and the log last, so that a later sweep finishes a removal that is cut short."""
    if _has_mounts(_path_of(fd)):
        return
    # A killed sandbox may have left folders without permissions, or deeper than Python can walk. Neither rm nor find
    # follows a link.
    contents = [f"./{name}" for name in os.listdir(fd) if name not in (_MARKER, LOG)]
    if not _run_in(fd, "rm", "-rf", *contents):
        _run_in(fd, "find", *contents, "-type", "d", "!", "-perm", "-700", "-execdir", "chmod", "u+rwx", "{}", ";")
        if not _run_in(fd, "rm", "-rf", *contents):
            return
    _run_in(fd, "rm", "-f", _MARKER, LOG)
    path.rmdir()


def _run_in(fd: int, *argv: str) -> bool:
    """Runs a program in the open folder, and tells whether it succeeded."""
    environment = {"PATH": "/usr/bin:/bin"}
    return subprocess.run(argv, cwd=_path_of(fd), pass_fds=[fd], env=environment, capture_output=True).returncode == 0


def _has_mounts(folder: Path) -> bool:
    """Tells whether anything is mounted on or below `folder`. What a mount shows is not the stack's to delete."""
    inside = os.fsencode(folder.resolve()) + b"/"
    for line in Path("/proc/self/mountinfo").read_bytes().split(b"\n")[:-1]:
        mount_point = re.sub(rb"\\([0-7]{3})", lambda octal: bytes([int(octal[1], 8)]), line.split(b" ")[4])
        if (mount_point + b"/").startswith(inside):
            return True
    return False
