"""How much an image may hold, and how full it may make the disk."""

import os
from dataclasses import dataclass
from pathlib import Path

from hw_spec.errors import refuse
from hw_spec.limits import MIB

DEFAULT_MAX_MIB = 8192
MAX_ENTRIES = 500_000
#: Left for the runs on the same disk, or a tenth of a small one.
_KEPT_FREE_BYTES, _KEPT_FREE_INODES = 256 * MIB, 1000


@dataclass
class Budget:
    """Counts one pass over an image. A sparse file counts at its full length."""

    max_bytes: int
    size_bytes: int = 0
    entries: int = 0

    def take(self, size_bytes: int) -> None:
        self.size_bytes += size_bytes
        self.entries += 1
        if self.size_bytes > self.max_bytes:
            raise refuse("", f"the image holds more than {self.max_bytes // MIB} MiB; if it should, raise --max-mib")
        if self.entries > MAX_ENTRIES:
            raise refuse("", f"the image has more than {MAX_ENTRIES} files, folders and links; leave some out")


def free_bytes(folder: Path) -> int:
    disk = os.statvfs(folder)
    return disk.f_bavail * disk.f_frsize


def require_room(folder: Path, size_bytes: int = 0) -> None:
    disk = os.statvfs(folder)
    kept = min(_KEPT_FREE_BYTES, disk.f_blocks * disk.f_frsize // 10)
    lacks_inodes = disk.f_files and disk.f_favail < min(_KEPT_FREE_INODES, disk.f_files // 10)
    if disk.f_bavail * disk.f_frsize - size_bytes < kept or lacks_inodes:
        advice = "it needs room for the source and for twice the unpacked image; free some space"
        raise refuse("", f"the disk of {folder.parent} is too full: {advice}")
