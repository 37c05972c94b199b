"""A store's list of files, and its format on disk."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from hw_spec.hashing import digest
from hw_supervisor.linux import BLOCK_BYTES
from hw_supervisor.store.budget import blocks

VERSION = 1


class Stored(NamedTuple):
    blob: str
    size: int
    sha256: str
    executable: bool


#: Stands under a name that ends in a slash, for a folder with no file in it.
EMPTY_FOLDER = Stored("", 0, "", False)
Files = Mapping[str, Stored]


def parents(path: str) -> Iterator[str]:
    """The folders that hold `path`, innermost first."""
    while path := path.rpartition("/")[0]:
        yield path


def folders(paths: Iterable[str]) -> set[str]:
    found: set[str] = set()
    for path in paths:
        for parent in parents(path):
            if parent in found:
                break
            found.add(parent)
    return found


@dataclass(frozen=True)
class Index:
    """One immutable state of a store."""

    store_id: str
    specialist_id: str | None
    files: Files = field(default_factory=dict)
    closed: bool = False

    @cached_property
    def hash(self) -> str:
        """The `inputHash`. For these values `json.dumps` gives the RFC 8785 form, and far faster."""
        rows = [{"path": p, "sha256": f.sha256, "sizeBytes": f.size} for p, f in sorted(self.files.items()) if f.blob]
        return digest(json.dumps(rows, ensure_ascii=False, separators=(",", ":")).encode())

    @cached_property
    def weight(self) -> int:
        """Roughly how many bytes of memory it takes."""
        return sum(400 + len(path) for path in self.files)

    @cached_property
    def overhead_bytes(self) -> int:
        """Roughly what it takes on the disk beside the files' content: itself, and the folders of one view."""
        names = sum(128 + 2 * len(path.encode()) for path in self.files)
        return blocks(names) + BLOCK_BYTES * (1 + len(folders(self.files)))

    def merged(self, new: Files) -> "Index":
        """The last writer wins, also where a file takes a folder's name or a folder a file's."""
        taken = folders(new)
        kept = {
            path: file
            for path, file in self.files.items()
            if path not in taken and not any(parent in new for parent in parents(path))
        }
        return replace(self, files=kept | dict(new))

    def to_json(self) -> bytes:
        value = {
            "storeVersion": VERSION,
            "storeId": self.store_id,
            "specialistId": self.specialist_id,
            "files": self.files,
            "closed": self.closed,
        }
        return json.dumps(value).encode()

    def save(self, path: Path) -> None:
        draft = path.with_suffix(".draft")
        with draft.open("wb") as file:
            file.write(self.to_json())
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)

    @classmethod
    def load(cls, path: Path) -> "Index":
        """Raises ValueError for a file that is damaged, or from a newer release."""
        try:
            value = json.loads(path.read_bytes())
            if value["storeVersion"] != VERSION:
                raise ValueError(f"its format is version {value['storeVersion']!r}, from a newer release")
            files = {name: Stored(*entry) for name, entry in value["files"].items()}
            return cls(value["storeId"], value["specialistId"], files, value.get("closed", False))
        except (KeyError, TypeError, AttributeError, json.JSONDecodeError):
            raise ValueError("its index is damaged") from None
