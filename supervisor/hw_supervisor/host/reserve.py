"""Room that is kept free on the sandbox root's disk. Closing a run is how room is made, and closing needs a little."""

import contextlib
import os
import threading
from collections.abc import Iterator
from pathlib import Path

from hw_supervisor import linux
from hw_supervisor.policy.findings import EVERY_MODE, Finding

DISK_FULL = "disk_full"

#: Files, so that there are inodes to give back too. Together they are less than what `linux.disk_is_full` asks to
#: be free, so the disk still counts as full while they are lent, and nothing else is admitted to use them up.
_FILES, _FILE_BYTES = 64, 48 * 1024
_BORROWERS = 4


def check(sandbox_root: Path) -> Iterator[Finding]:
    yield Finding(
        DISK_FULL,
        EVERY_MODE,
        "the disk of the sandbox root has room",
        f"the disk of {sandbox_root} is full" if sandbox_root.exists() and linux.disk_is_full(sandbox_root) else None,
        "close runs that are done, which works on a full disk, or free some space",
    )


class Reserve:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._mutex = threading.Lock()
        self._turns = threading.Semaphore(_BORROWERS)
        self._borrowers = 0
        self._held = 0

    @property
    def is_low(self) -> bool:
        """Whether less than half of it could be taken back after it was last lent."""
        return self._held < _FILES // 2

    def lend_if_full(self) -> contextlib.AbstractContextManager[None]:
        return self.lend() if linux.disk_is_full(self._folder.parent) else contextlib.nullcontext()

    @contextlib.contextmanager
    def lend(self) -> Iterator[None]:
        """Frees the room, and afterwards takes back as much of it as there is."""
        with self._turns:
            with self._mutex:
                self._borrowers += 1
                for number in range(_FILES):
                    with contextlib.suppress(OSError):
                        os.truncate(self._folder / str(number), 0)  # XFS frees an unlinked file only later
                        os.unlink(self._folder / str(number))
            try:
                yield
            finally:
                with self._mutex:
                    self._borrowers -= 1
                self.refill()

    def refill(self) -> None:
        with self._mutex:
            if not self._borrowers:
                self._held = self._take()

    def _take(self) -> int:
        """Makes as many of the files as there is room for, and returns their number."""
        made = 0
        with contextlib.suppress(OSError):
            self._folder.mkdir(0o700, exist_ok=True)
            for number in range(_FILES):
                with open(self._folder / str(number), "ab") as file:
                    if file.tell() < _FILE_BYTES:
                        os.posix_fallocate(file.fileno(), 0, _FILE_BYTES)
                made += 1
        return made

    def refill_if_short(self) -> None:
        if self._held < _FILES:
            self.refill()
