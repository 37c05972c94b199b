"""Reads and empties a slot's output and logs through the workspace-helper.

The daemon never walks a tree that a sandbox made. It sees bounded records, and counts them again.
"""

import contextlib
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Literal, NamedTuple

from hw_supervisor.policy.caps import Caps, Tree
from hw_supervisor.resources.helper import Helper

EntryType = Literal["file", "executable", "folder", "symlink", "special_file"]

_HEADER = struct.Struct("<cHQ")
_TYPES: dict[bytes, EntryType] = {b"f": "file", b"x": "executable", b"d": "folder", b"l": "symlink"}
_COMPLETE = b"."
_CAPS_PASSED = {b"B": Caps.too_large, b"N": Caps.too_many, b"D": Caps.too_deep}
_PIECE_BYTES = 256 * 1024
#: An export goes at the pace at which the store takes it.
_EXPORT_SECONDS = 900


class Entry(NamedTuple):
    type: EntryType
    path: bytes
    size: int
    #: A file's bytes. They can be read only until the next entry is asked for.
    content: Iterator[bytes]


@dataclass(frozen=True)
class Workspace:
    helper: Helper
    program: Path

    def measure(self, tree: Tree, caps: Caps) -> int:
        """The bytes in the tree. Raises the Ending for a cap that it passes. The sandbox may still be running."""
        with self.helper.run(self._argv("measure", tree, caps)) as stream:
            last, _, size = read_record(stream)
        if last in _CAPS_PASSED:
            raise _CAPS_PASSED[last](caps, tree)
        return size

    @contextlib.contextmanager
    def export(self, tree: Tree, caps: Caps) -> Iterator[Iterator[Entry]]:
        """Only after the last process of the sandbox is gone."""
        with self.helper.run(self._argv("export", tree, caps), seconds=_EXPORT_SECONDS) as stream:
            yield entries(stream, tree, caps)

    def clear(self, tree: Tree) -> None:
        with self.helper.run([str(self.program), "clear", tree]):
            pass

    def _argv(self, action: str, tree: Tree, caps: Caps) -> list[str]:
        limits = caps.max_bytes(tree), caps.workspace.max_entries, caps.workspace.max_depth
        return [str(self.program), action, tree, *map(str, limits)]


def entries(stream: BinaryIO, tree: Tree, caps: Caps) -> Iterator[Entry]:
    """The helper applies the caps too, but it ran with the operation's uid, so they are applied again here."""
    count = total = 0
    while (record := read_record(stream))[0] != _COMPLETE:
        code, path, size = record
        if code in _CAPS_PASSED:
            raise _CAPS_PASSED[code](caps, tree)
        if (count := count + 1) > caps.workspace.max_entries:
            raise caps.too_many(tree)
        if (total := total + size) > caps.max_bytes(tree):
            raise caps.too_large(tree)
        content = (read_exactly(stream, min(_PIECE_BYTES, size - start)) for start in range(0, size, _PIECE_BYTES))
        yield Entry(_TYPES.get(code, "special_file"), path, size, content)
        for _ in content:  # whatever the caller has left unread
            pass


def read_record(stream: BinaryIO) -> tuple[bytes, bytes, int]:
    code, length, size = _HEADER.unpack(read_exactly(stream, _HEADER.size))
    return code, read_exactly(stream, length), size


def read_exactly(stream: BinaryIO, size: int) -> bytes:
    data = stream.read(size)
    if len(data) != size:
        raise EOFError
    return data
