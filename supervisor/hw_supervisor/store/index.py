"""A store's list of files, in memory. A change costs the same however many files there are."""

import bisect
import hashlib
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple, TypeVar

from hw_spec.hashing import canonical_plain
from hw_spec.limits import MIB
from hw_supervisor.linux import BLOCK_BYTES
from hw_supervisor.store.budget import blocks

#: A run with more entries than this is large: it gets views, and its changes are appended to its index.
FEW_ENTRIES = 200
_SMALL_BYTES = MIB
_BATCH = 64

T = TypeVar("T")


class Stored(NamedTuple):
    blob: str
    size: int
    sha256: str
    executable: bool


#: Stands under a name that ends in a slash, for a folder with no file in it.
EMPTY_FOLDER = Stored("", 0, "", False)
Files = Mapping[str, Stored]
#: What each path becomes. None removes it.
Change = Mapping[str, Stored | None]


def batches(items: Iterable[T]) -> Iterator[list[T]]:
    """Work on many files takes its org's turn for one of these at a time."""
    rest = iter(items)
    while batch := list(itertools.islice(rest, _BATCH)):
        yield batch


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


class Index:
    """Its run's lock guards it."""

    def __init__(self, store_id: str, specialist_id: str | None, closed: bool = False) -> None:
        self.store_id = store_id
        self.specialist_id = specialist_id
        self.closed = closed
        #: True for a run with a lasting folder, which has no files here.
        self.has_folder = False
        self.files: dict[str, Stored] = {}
        #: Each folder, with the number of entries anywhere below it.
        self.folders: Counter[str] = Counter()
        self.file_count = 0
        self.size_bytes = 0
        self._name_bytes = 0
        self._sorted: list[str] = []
        self._hash: str | None = None

    @property
    def is_small(self) -> bool:
        """Small enough to be loaded, and to have all its bytes hashed, for each operation."""
        return len(self.files) <= FEW_ENTRIES and self.size_bytes <= _SMALL_BYTES

    @property
    def memory_bytes(self) -> int:
        """Roughly what it takes in memory."""
        return 4096 + 800 * len(self.files) + self._name_bytes

    @property
    def overhead_bytes(self) -> int:
        """Roughly what it takes on the disk beside the files' content: itself, and the folders of one view."""
        return blocks(128 * len(self.files) + 2 * self._name_bytes) + BLOCK_BYTES * (1 + len(self.folders))

    @property
    def hash(self) -> str:
        """The `inputHash`: of `[{path, sha256, sizeBytes}]` in RFC 8785 form, taken a batch at a time."""
        if self._hash is None:
            total, separator = hashlib.sha256(b"["), b""
            for batch in batches((path, self.files[path]) for path in self._sorted):
                if rows := [{"path": path, "sha256": f.sha256, "sizeBytes": f.size} for path, f in batch if f.blob]:
                    total.update(separator + canonical_plain(rows)[1:-1])
                    separator = b","
            total.update(b"]")
            self._hash = f"sha256:{total.hexdigest()}"
        return self._hash

    def starting_with(self, prefix: str, after: str = "") -> Iterator[str]:
        """The paths that begin with `prefix` and sort after `after`, in order."""
        first = max(bisect.bisect_left(self._sorted, prefix), bisect.bisect_right(self._sorted, after))
        for position in range(first, len(self._sorted)):
            if not self._sorted[position].startswith(prefix):
                return
            yield self._sorted[position]

    def adding(self, new: Files) -> Change:
        """The change that adds `new`. The last writer wins, also where a file takes a folder's name or the reverse."""
        displaced = [folder for folder in folders(new) if folder in self.files]
        displaced += [path for name in new if name in self.folders for path in self.starting_with(f"{name}/")]
        return {**dict.fromkeys(displaced), **new}

    def apply(self, change: Change) -> Change:
        """Returns the change that undoes it."""
        undo = {path: self.files.get(path) for path in change}
        for path, new in sorted(change.items()):
            if old := self.files.pop(path, None):
                del self._sorted[bisect.bisect_left(self._sorted, path)]
                self._count(path, old, -1)
            if new:
                self.files[path] = new
                bisect.insort(self._sorted, path)
                self._count(path, new, 1)
        self._hash = None
        return undo

    def _count(self, path: str, file: Stored, sign: int) -> None:
        self.file_count += sign * bool(file.blob)
        self.size_bytes += sign * file.size
        self._name_bytes += sign * len(path.encode())
        for parent in parents(path):
            self.folders[parent] += sign
            if not self.folders[parent]:
                del self.folders[parent]
