"""What a store remembers of its run's lasting folder, out of every sandbox's reach. Losing it loses no file.

files/tree          the index that the folder's scans keep, so that an unchanged file is not read again
files/folder.json   the folder's weight in the budget, and the name of a tree that cannot be hashed
"""

import contextlib
import os
from pathlib import Path

from hw_spec.egress import Count
from hw_spec.errors import InputError
from hw_spec.tree import TreeHash
from hw_spec.wire import Version1, WireModel


class Notes(WireModel):
    folder_version: Version1 = 1
    weight_bytes: Count = 0
    unhashed_name: TreeHash | None = None


class FolderNotes:
    def __init__(self, files: Path) -> None:
        self._files = files
        self._path = files / "folder.json"

    def open_index(self) -> int:
        self._files.mkdir(exist_ok=True)
        return os.open(self._files / "tree", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)

    def load(self) -> Notes:
        with contextlib.suppress(FileNotFoundError, InputError):
            return Notes.from_json(self._path.read_bytes())
        return Notes()

    def save(self, notes: Notes) -> None:
        """A name that has been withdrawn must not come back after a power cut, when it may stand for another tree."""
        if notes != (before := self.load()):
            with open(os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
                file.write(notes.to_json().ljust(256))  # in place, which needs no new room on the disk
                file.flush()
                if before.unhashed_name:
                    os.fsync(file.fileno())
