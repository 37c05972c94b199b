"""Reads and empties workspaces through the workspace-helper, which has the operation's uid.

The daemon never walks a tree that a sandbox made. It sees bounded records, and checks them again.
"""

import contextlib
import os
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Literal, NamedTuple

from hw_spec.limits import Limits
from hw_spec.manifest import WorkspacePolicy
from hw_spec.reasons import Reason
from hw_supervisor import linux
from hw_supervisor.endings import Ending, over_limit
from hw_supervisor.launcher import Launcher

Tree = Literal["output", "logs"]
TREES: tuple[Tree, ...] = ("output", "logs")

_HEADER = struct.Struct("<cHQ")
FILE, EXECUTABLE, FOLDER, LINK, SPECIAL = b"f", b"x", b"d", b"l", b"s"
COMPLETE, TOO_LARGE, TOO_MANY, TOO_DEEP = b".", b"B", b"N", b"D"


class Record(NamedTuple):
    kind: bytes
    path: bytes
    size: int


@dataclass(frozen=True)
class Caps:
    limits: Limits
    policy: WorkspacePolicy

    def max_bytes(self, tree: Tree) -> int:
        return self.limits.workspace_output_max_bytes if tree == "output" else self.limits.workspace_logs_max_bytes

    def passed(self, tree: Tree, kind: bytes) -> Ending:
        if kind == TOO_LARGE:
            reason = Reason.WORKSPACE_OUTPUT_LIMIT if tree == "output" else Reason.WORKSPACE_LOGS_LIMIT
            return over_limit(reason, self.limits)
        reason, excess = {
            TOO_MANY: (
                Reason.WORKSPACE_TOO_MANY_FILES,
                f"holds more than {self.policy.max_entries} files and folders",
            ),
            TOO_DEEP: (Reason.WORKSPACE_TOO_DEEP, f"is more than {self.policy.max_depth} levels deep"),
        }[kind]
        return Ending(reason, f"/workspace/{tree} {excess}: work in /tmp, and leave an archive instead.")


@dataclass(frozen=True)
class WorkspaceHelper:
    launcher: Launcher
    path: Path

    @contextlib.contextmanager
    def _run(self, slot: int, uid: int | None, *arguments: object) -> Iterator[BinaryIO]:
        read, write = os.pipe()
        with open(read, "rb") as stream, open(linux.memfd("errors"), "r+b", buffering=0) as errors:
            try:
                fds = (errors.fileno(), write, errors.fileno())
                child = self.launcher.start([str(self.path), *map(str, arguments)], fds, slot, uid)
            finally:
                os.close(write)
            try:
                yield stream
            except EOFError:
                pass
            except BaseException:
                child.stop()
                raise
            finally:
                stream.close()
                child.wait()
            if child.exit is None or child.exit.code != 0:
                said = os.pread(errors.fileno(), 500, 0).decode(errors="replace").strip()
                raise OSError(said or "the workspace-helper was killed")

    @contextlib.contextmanager
    def walk(
        self, action: Literal["measure", "export"], slot: int, uid: int | None, tree: Tree, caps: Caps
    ) -> Iterator[BinaryIO]:
        limits = caps.max_bytes(tree), caps.policy.max_entries, caps.policy.max_depth
        with self._run(slot, uid, action, tree, *limits) as stream:
            yield stream

    def clear(self, slot: int, uid: int | None, tree: Tree) -> None:
        with self._run(slot, uid, "clear", tree):
            pass


def read_exactly(stream: BinaryIO, size: int) -> bytes:
    data = stream.read(size)
    if len(data) != size:
        raise EOFError
    return data


def read_record(stream: BinaryIO) -> Record:
    kind, length, size = _HEADER.unpack(read_exactly(stream, _HEADER.size))
    return Record(kind, read_exactly(stream, length), size)
