"""Copies a tree that nobody vouches for into the form that an image has. It follows no link."""

import contextlib
import os
import re
import stat
from collections import Counter
from pathlib import Path

from hw_images import budget
from hw_images.budget import Budget
from hw_images.progress import Step
from hw_spec.errors import refuse
from hw_spec.text import quoted

_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_DEPTH_MAX, _PATH_MAX_BYTES, _PIECE_BYTES = 100, 2048, 8 << 20
#: The sandbox has its own of these places, and the rest are the secrets of the machine that built the image.
LEFT_OUT = re.compile(
    r"/(dev|proc|run|runtime|sys|tmp|workspace|var/tmp|etc/g?shadow-?|etc/ssl/private|etc/ssh/ssh_host_[^/]*)"
)


class Copy:
    """Files become readable by all and writable by none, and keep their time and whether they can be executed.

    Owners, set-id bits and extended attributes are dropped, and so are devices, sockets and pipes.
    """

    def __init__(self, name: str, target: Path, max_bytes: int, left_out: re.Pattern[str] | None = None) -> None:
        self._step, self._target, self._left_out = Step(name), target, left_out
        self._linked: dict[tuple[int, int], str] = {}
        self.budget = Budget(max_bytes)
        #: How many entries were dropped or changed, by what they were.
        self.remarks: Counter[str] = Counter()

    def tree(self, source: Path, top: str = "") -> None:
        """Copies the folder `source` to `top` within the target. The folders stay writable."""
        self._folder(os.open(source, _FOLDER), top)

    def file(self, source: Path, name: str) -> None:
        with source.open("rb") as file:
            self._file(file.fileno(), name)

    def _folder(self, fd: int, path: str) -> None:
        try:
            if path.count("/") > _DEPTH_MAX:
                raise refuse("", f"the image's folders are nested more than {_DEPTH_MAX} deep; leave those out")
            os.makedirs(f"{self._target}{path}", exist_ok=True)
            for name in os.listdir(fd):
                self._entry(fd, name, f"{path}/{name}")
        finally:
            os.close(fd)

    def _entry(self, parent: int, name: str, path: str) -> None:
        if len(os.fsencode(path)) > _PATH_MAX_BYTES:
            raise refuse("", f"{quoted(path)} is longer than {_PATH_MAX_BYTES} bytes; leave it out")
        mode = os.lstat(name, dir_fd=parent).st_mode
        if self._left_out and self._left_out.fullmatch(path):
            with contextlib.suppress(OSError):
                self.remarks[f"left out {path}"] += not stat.S_ISDIR(mode) or _has_entries(parent, name)
        elif stat.S_ISDIR(mode):
            self.budget.take(0)
            self._folder(os.open(name, _FOLDER, dir_fd=parent), path)
        elif stat.S_ISLNK(mode):
            self.budget.take(0)
            os.symlink(os.readlink(name, dir_fd=parent), f"{self._target}{path}")
        elif stat.S_ISREG(mode):
            with open(os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=parent), "rb") as file:
                self._file(file.fileno(), path)
        else:
            self.remarks["left out a device, socket or pipe"] += 1

    def _file(self, source: int, path: str) -> None:
        status, target = os.fstat(source), f"{self._target}{path}"
        if first := self._linked.get((status.st_dev, status.st_ino)):
            self.budget.take(0)
            os.link(first, target)
            return
        self.budget.take(status.st_size)
        budget.require_room(self._target, status.st_size)
        self.remarks["dropped a set-id bit"] += bool(status.st_mode & (stat.S_ISUID | stat.S_ISGID))
        with open(target, "xb") as file:
            left = status.st_size
            while left and (sent := os.sendfile(file.fileno(), source, None, min(left, _PIECE_BYTES))):
                left -= sent
                self._step.at(self.budget.size_bytes - left)
            os.fchmod(file.fileno(), 0o555 if status.st_mode & 0o111 else 0o444)
            # Python takes a cached module for stale if its source has another time.
            os.utime(file.fileno(), ns=(status.st_mtime_ns, status.st_mtime_ns))
        if status.st_nlink > 1:
            self._linked[status.st_dev, status.st_ino] = target


def _has_entries(parent: int, name: str) -> bool:
    fd = os.open(name, _FOLDER, dir_fd=parent)
    try:
        return bool(os.listdir(fd))
    finally:
        os.close(fd)
