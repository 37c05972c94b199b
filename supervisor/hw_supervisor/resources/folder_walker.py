"""Hashes, lists, measures and empties a lasting folder through the workspace-helper, which has the folder's uid.

The daemon never walks that tree. It reads the helper's bounded answers, which native/folder_scan.zig describes.
"""

import struct
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Literal

from hw_spec.tree import Change
from hw_supervisor import linux
from hw_supervisor.policy.folder import Fault, Scan, Size
from hw_supervisor.resources.helper import Helper, HelperFailed
from hw_supervisor.resources.workspace import read_exactly, read_record

#: The lasting folder itself, in the folder that the helper starts in.
TOP = "run"

_SUMMARY, _CHANGE, _FILE = struct.Struct("<4Q32s32sHc5x"), struct.Struct("<cH"), struct.Struct("<Q32sH")
_FAULTS: dict[bytes, Fault] = {b"B": "too_large", b"N": "too_many", b"D": "too_deep", b"U": "unreadable"}
_KINDS: dict[bytes, Literal["added", "modified", "deleted"]] = {b"a": "added", b"m": "modified", b"r": "deleted"}
_CHANGES_LISTED, _DEEPEST = 1000, 128
#: For reading or deleting all of a full folder on a slow disk.
_WALK_SECONDS = 600


@dataclass(frozen=True)
class FolderWalker:
    helper: Helper
    program: Path

    def scan(self, index: int, most: Size) -> Scan:
        """Only while no process of the run is alive. `index` is the file in which the last scan left its hashes."""
        argv = [str(self.program), "scan", _boot_id(), TOP, *map(str, most)]
        scan = None
        with self.helper.run(argv, index, _WALK_SECONDS, may_be_silent=True) as stream:
            scan = _read_scan(stream)
        if scan is None:
            raise HelperFailed("a scan ended without its answer")
        return scan

    def files(self, index: int, tree_hash: str, prefix: str, after: str, limit: int) -> dict[str, tuple[int, str]]:
        """A page of the files that the scan with this hash found, each with its size and its hash."""
        files, listed_hash = {}, None
        with self.helper.run([str(self.program), "list", _boot_id(), prefix, after, str(limit)], index) as stream:
            listed_hash = _digest(read_exactly(stream, 32))
            for _ in range(limit):
                size, digest, length = _FILE.unpack(read_exactly(stream, _FILE.size))
                files[read_exactly(stream, length).decode()] = size, f"sha256:{digest.hex()}"
        if listed_hash != tree_hash:
            raise HelperFailed("the disk did not keep the folder's index")
        return files

    def measure(self, most: Size) -> Size:
        """Stops as soon as it has passed `most`, and otherwise counts only bytes. The sandbox may still be running."""
        with self.helper.run([str(self.program), "measure", TOP, *map(str, (*most, _DEEPEST))]) as stream:
            last, _, size = read_record(stream)
        return Size(size, most.entries + 1 if _FAULTS.get(last) == "too_many" else 0)

    def clear(self) -> None:
        with self.helper.run([str(self.program), "clear", TOP], seconds=_WALK_SECONDS):
            pass


def _read_scan(stream: BinaryIO) -> Scan:
    summary = _SUMMARY.unpack(read_exactly(stream, _SUMMARY.size))
    length, allocated, entries, change_count, tree_hash, previous_hash, subject_length, fault = summary
    subject = _text(read_exactly(stream, subject_length))
    changes: list[Change] = []
    while len(changes) < _CHANGES_LISTED and (head := stream.read(_CHANGE.size)):
        kind, path_length = _CHANGE.unpack(head)
        changes.append(Change(path=_text(read_exactly(stream, path_length)), kind=_KINDS[kind]))
    size, hashes = Size(allocated, entries), (_digest(tree_hash), _digest(previous_hash))
    return Scan(size, length, hashes[0], _FAULTS.get(fault), subject, hashes[1], tuple(changes), change_count)


def _digest(raw: bytes) -> str | None:
    return f"sha256:{raw.hex()}" if any(raw) else None


def _text(path: bytes) -> str:
    return path.decode(errors="backslashreplace")


def _boot_id() -> str:
    return linux.read_text("/proc/sys/kernel/random/boot_id").strip()
